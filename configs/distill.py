"""On-policy distillation: SmolLM2-135M learns to answer maths questions as its 360M sibling does.

It needs no answers and no reward. The student samples, and at each token is moved towards the teacher's distribution.
"""

from jaxrlhf import config

SYSTEM = "Solve the problem."


def get_config() -> config.Distill:
    return config.Distill(
        run_dir="runs/distill",
        steps=20,
        actor=config.Model("HuggingFaceTB/SmolLM2-135M-Instruct", optimizer=config.Optimizer(3e-5, schedule="linear")),
        teacher=config.Model("HuggingFaceTB/SmolLM2-360M-Instruct"),  # Any family or size, with the same vocabulary.
        data=[config.Source("openai/gsm8k", name="main", split="train", system_prompt=SYSTEM)],
        eval_data=[config.Source("openai/gsm8k", name="main", split="test[:64]", system_prompt=SYSTEM)],
        # The beginning of each answer is enough on a laptop. Every token teaches, so nothing needs to finish.
        rollout=config.Rollout(prompts_per_step=8, max_prompt_tokens=160, max_new_tokens=48),
    )
