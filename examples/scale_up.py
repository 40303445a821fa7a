"""One task at three sizes. The data, the reward and the algorithm stay the same.

SIZE=laptop jaxrlhf train --config examples/scale_up.py
SIZE=gpus jaxrlhf plan --config examples/scale_up.py --topology h100-8
"""

import os

from jaxrlhf import config, verifiers

SYSTEM = "Solve the problem step by step, and put the final answer in \\boxed{}."

# The model, prompts in a step, the longest completion, and the mesh.
SIZES = {
    "laptop": ("HuggingFaceTB/SmolLM2-135M-Instruct", 2, 128, config.Mesh()),
    # By default, weights, optimiser and batch are split over all devices.
    "gpus": ("Qwen/Qwen3-8B", 64, 1024, config.Mesh()),
    # `tensor` also splits each layer's arithmetic. This one is for 64 chips.
    "pod": ("Qwen/Qwen3-32B", 256, 1024, config.Mesh(fsdp=16, tensor=4)),
}


def get_config() -> config.GRPO:
    size = os.environ.get("SIZE", "laptop")
    model, prompts, tokens, mesh = SIZES[size]
    return config.GRPO(
        run_dir=f"runs/gsm8k_{size}",
        steps=100,
        actor=config.Model(model, optimizer=config.Optimizer(1e-6)),
        data=config.Source("openai/gsm8k", name="main", split="train", system_prompt=SYSTEM),
        rewards=verifiers.FinalAnswer(),
        # The batch is global, so the mesh and the number of hosts do not change the gradient.
        rollout=config.Rollout(prompts, samples_per_prompt=8, max_prompt_tokens=256, max_new_tokens=tokens),
        kl=config.KL(0.0),
        mesh=mesh,
    )
