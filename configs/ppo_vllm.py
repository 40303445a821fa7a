"""PPO on one machine with eight GPUs: vLLM generates on two of them, while JAX trains on the other six.

Train the reward model first: `--config reward`. Not run at this size: the settings are a starting point.
"""

from jaxrlhf import config

REWARD_MODEL = "runs/reward/export"


def get_config() -> config.PPO:
    return config.PPO(
        run_dir="runs/ppo_vllm",
        steps=500,
        actor=config.Model("HuggingFaceTB/SmolLM2-1.7B-Instruct", optimizer=config.Optimizer(1e-6, warmup_steps=10)),
        critic=config.Critic(REWARD_MODEL, optimizer=config.Optimizer(1e-5)),
        critic_warmup_steps=10,
        rewards=[config.RewardModel(REWARD_MODEL)],
        data=[config.Source("Anthropic/hh-rlhf", data_dir="helpful-base")],
        rollout=config.Rollout(
            prompts_per_step=256,
            max_prompt_tokens=512,
            max_new_tokens=512,
            # Two servers of one GPU each. Add python="/path/to/bin/python" if vLLM has an environment of its own.
            # With max_staleness=1, the next completions are generated while this step trains.
            engine=config.VLLM(gpus=[6, 7], data_parallel=2, max_staleness=1),
        ),
        mesh=config.Mesh(data=3, fsdp=2),  # Six does not divide this model's width, but two does.
        kl=config.KL(coef=0.05),
        normalize_rewards=True,
        unfinished_penalty=1,
    )
