"""Plans a shipped config from its models' published dimensions, so that no gated or absent model is needed.

python benchmarks/plans.py gsm8k_grpo h100-1 [--config.mesh.tensor=4 ...]

A size, such as 8B, stands for ppo_llama2_7b with four Llamas of that size. REACHES names further runs.
"""

import json
import subprocess
import sys
import tempfile
from pathlib import Path

FIELDS = "hidden_size intermediate_size num_hidden_layers num_attention_heads num_key_value_heads vocab_size"
TIED = {"tie_word_embeddings": True}
MODELS = {
    "135M": ((576, 1536, 30, 9, 3, 49152), TIED),  # SmolLM2
    "0.5B": ((896, 4864, 24, 14, 2, 151936), TIED | {"model_type": "qwen2"}),  # Qwen2.5
    "1B": ((2048, 8192, 16, 32, 8, 128256), TIED),  # Llama 3.2
    "1.5B": ((1536, 8960, 28, 12, 2, 151936), TIED | {"model_type": "qwen2", "max_position_embeddings": 32768}),
    "1.7B": ((2048, 8192, 24, 32, 32, 49152), TIED),  # SmolLM2
    "1.8B": ((2048, 8192, 24, 16, 8, 92544), {"model_type": "internlm2", "bias": False}),
    "7B": ((4096, 11008, 32, 32, 32, 32000), {}),  # Llama 2
    "8B": ((4096, 14336, 32, 32, 8, 128256), {}),  # Llama 3
    "8B-128k": ((4096, 14336, 32, 32, 8, 128256), {"max_position_embeddings": 131072}),  # Llama 3.1
    "9B": ((4096, 12288, 32, 16, 4, 248320), {"model_type": "qwen3_5_text"}),  # Qwen3.5. The rest are its defaults.
    "30B-A3B": ((2048, 6144, 48, 32, 4, 151936), {"model_type": "qwen3_moe", "head_dim": 128, "norm_topk_prob": True}),
    "70B": ((8192, 28672, 80, 64, 8, 128256), {}),  # Llama 3
}
# Each config's actor, and the model that its critic and its reward start from.
CONFIGS = {
    "gsm8k_grpo": ("0.5B", None),
    "gsm8k_ppo": ("0.5B", None),
    "ppo_chat": ("135M", "135M"),
    "ppo_vllm": ("1.7B", "135M"),
    "ppo_internlm2": ("1.8B", "1.8B"),
    "ppo_llama2_7b": ("7B", "7B"),
    "qwen3_5": ("9B", None),
    "qwen3_moe": ("30B-A3B", None),
}
_LONG = "rollout.prompts_per_step=8 rollout.max_prompt_tokens=4096 mesh.sequence=4"
# A shipped GRPO config, with this actor and these changes. gsm8k_grpo trains LoRA, and qwen3_moe all weights.
REACHES = {
    # Compare with --config.mesh.sequence=1.
    "grpo_64k": ("gsm8k_grpo", "8B-128k", f"{_LONG} rollout.max_new_tokens=61440"),
    "grpo_128k": ("gsm8k_grpo", "8B-128k", f"{_LONG} rollout.max_new_tokens=126976 actor.lora=None"),
    "grpo_expert_lora": ("qwen3_moe", "30B-A3B", "actor.lora=LoRA() actor.quantize=int8 mesh.expert=2"),
    "grpo_offload": (
        "gsm8k_grpo",
        "8B",
        "rollout.max_prompt_tokens=1024 rollout.max_new_tokens=3072 actor.lora=None actor.optimizer.offload=True",
    ),
}


def write_model(size: str, folder: Path) -> Path:
    dimensions, others = MODELS[size]
    settings = {"model_type": "llama", "max_position_embeddings": 4096, "tie_word_embeddings": False}
    folder.mkdir()
    (folder / "config.json").write_text(
        json.dumps(settings | dict(zip(FIELDS.split(), dimensions, strict=True)) | others)
    )
    return folder


def main(name: str, topology: str, *overrides: str) -> int:
    actor_size, reward_size = CONFIGS.get(name, (name, name))
    if name in REACHES:
        name, actor_size, changes = REACHES[name]
        reward_size = None
        overrides = (*(f"--config.{change}" for change in changes.split()), *overrides)
    with tempfile.TemporaryDirectory() as scratch:
        options = ["--config", name if name in CONFIGS else "ppo_llama2_7b", "--topology", topology]
        options.append(f"--config.actor.path={write_model(actor_size, Path(scratch, 'actor'))}")
        if reward_size:
            reward = write_model(reward_size, Path(scratch, "reward"))
            options += [f"--config.critic.path={reward}", f"--config.rewards[0].path={reward}"]
        return subprocess.run([sys.executable, "-m", "jaxrlhf.plan", *options, *overrides]).returncode


if __name__ == "__main__":
    sys.exit(main(*sys.argv[1:]))
