"""Plans runs from their models' published dimensions, so that no gated or absent model is needed.

It needs the extra [cuda-compiler]. The other cases are shipped configs, on eight H100s.
"""

import argparse
import json
import subprocess
import sys
from pathlib import Path
from typing import NamedTuple

from benchmarks.common import GIB, Figures, Trial, add_changes, overrides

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


class Run(NamedTuple):
    config: str
    actor: str
    reward: str | None = None
    changes: str = ""
    machine: str = "h100-8"


# gsm8k_grpo trains LoRA, and qwen3_moe all weights.
_LONG = "rollout.prompts_per_step=8 rollout.max_prompt_tokens=4096"
_64K = f"{_LONG} rollout.max_new_tokens=61440"
_128K = f"{_LONG} rollout.max_new_tokens=126976"
_OFFLOAD = "rollout.max_prompt_tokens=1024 rollout.max_new_tokens=3072 actor.lora=None actor.optimizer.offload=True"
_EXPERT_LORA = "actor.lora=LoRA() actor.quantize=int8 mesh.expert=2"
CASES = {
    "128k": Run("gsm8k_grpo", "8B-128k", changes=f"{_128K} mesh.sequence=4 actor.lora=None"),
    "offload": Run("gsm8k_grpo", "8B", changes=_OFFLOAD, machine="h100-2"),
    "expert_lora": Run("qwen3_moe", "30B-A3B", changes=_EXPERT_LORA, machine="h100-2"),
    "64k_lora": Run("gsm8k_grpo", "8B-128k", changes=f"{_64K} mesh.sequence=1"),
    "64k_lora_split": Run("gsm8k_grpo", "8B-128k", changes=f"{_64K} mesh.sequence=4"),
    "64k_full": Run("gsm8k_grpo", "8B-128k", changes=f"{_64K} mesh.sequence=1 actor.lora=None"),
    "64k_full_split": Run("gsm8k_grpo", "8B-128k", changes=f"{_64K} mesh.sequence=4 actor.lora=None"),
}
MORE_CASES = {name: Run(name, *sizes) for name, sizes in CONFIGS.items()}


def write_model(size: str, folder: Path) -> Path:
    dimensions, others = MODELS[size]
    settings = {"model_type": "llama", "max_position_embeddings": 4096, "tie_word_embeddings": False}
    folder.mkdir()
    (folder / "config.json").write_text(
        json.dumps(settings | dict(zip(FIELDS.split(), dimensions, strict=True)) | others)
    )
    return folder


def add_arguments(parser: argparse.ArgumentParser) -> None:
    parser.add_argument("--machine", action=Trial, help="another machine, such as h100-16")
    add_changes(parser)


def summary(plan: Figures) -> Figures:
    """Of what `plan --json` prints. Sizes are for one card."""
    gradients = [size for name, size in plan["phases"].items() if name.endswith("gradient")]
    others = {name: size for name, size in plan["phases"].items() if not name.endswith("gradient")}
    figures = {"machine": plan["topology"], "fits": plan["fits"], "limit_gib": plan["limit_bytes_per_chip"] / GIB}
    if not gradients:  # The weights alone do not fit, so nothing was compiled.
        return figures
    largest = max(others, key=others.get)
    return figures | {
        "gradient_gib": max(gradients) / GIB,
        "gradient_beyond_resident_gib": (max(gradients) - sum(plan["resident"].values())) / GIB,
        "other_program": largest,
        "other_gib": others[largest] / GIB,
        "on_host_gib": sum(plan["on_host"].values()) / GIB,
        "least_step_seconds": plan["step_seconds_lower_bound"],
    }


def measure(case: str, options: argparse.Namespace, folder: Path) -> Figures:
    run = (CASES | MORE_CASES)[case]
    changes = [f"actor.path={write_model(run.actor, folder / 'actor')}", *run.changes.split()]
    if run.reward:
        reward = write_model(run.reward, folder / "reward")
        changes += [f"critic.path={reward}", f"rewards[0].path={reward}"]
    command = [sys.executable, "-m", "jaxrlhf.plan", "--json", "--topology", options.machine or run.machine]
    command += ["--config", run.config, *overrides(changes + options.set)]
    done = subprocess.run(command, stdout=subprocess.PIPE, text=True)
    if not done.stdout.strip():  # A run that does not fit has a plan too, and a status other than 0.
        raise RuntimeError(f"`plan` ended with status {done.returncode}.")
    return summary(json.loads(done.stdout))
