"""Short runs of each stage in bfloat16. A small random model must learn a made-up task, the same on a GPU and a CPU."""

import dataclasses
import gc
import json
import shutil
from pathlib import Path
from typing import Any

import jax
import numpy as np
import safetensors.numpy

import jaxrlhf
from benchmarks import models
from benchmarks.common import Figures
from benchmarks.gpu.outcomes import require
from jaxrlhf import config, export

_SHAPE = models.Shape(hidden=128, mlp=256, layers=2, heads=2, kv_heads=1, vocabulary=64)
_GOOD, _BAD = list("abcdefghijklm"), list("nopqrstuvwxyz")  # Each letter is a word, and a token.
STEPS = 16


def sft(folder: Path, toy: bool) -> Figures:
    rows = [{"text": _text(np.roll(_GOOD + _BAD, shift))} for shift in range(26)]
    lines = _train(config.SFT(**_common(folder / "sft", "model", rows), batch_size=8))
    return _moved(lines, "loss", below=lines[0]["loss"] / 2)


def reward(folder: Path, toy: bool) -> Figures:
    lines = _train(config.RewardTraining(**_common(folder / "reward", "model", _pairs()), batch_size=8))
    return _moved(lines, "loss", below=0.3)  # From log 2.


def dpo(folder: Path, toy: bool) -> Figures:
    lines = _train(config.DPO(**_common(folder / "dpo", "model", _pairs()), batch_size=8))
    return _moved(lines, "loss", below=0.3)


def grpo(folder: Path, toy: bool) -> Figures:
    """With LoRA, which the others leave out. At temperature 1, frozen embeddings would allow no more than 0.66."""
    settings = config.GRPO(**_online(folder / "grpo", prompts=8, samples_per_prompt=8, temperature=0.4))
    actor = dataclasses.replace(settings.actor, lora=config.LoRA(8), optimizer=config.Optimizer(3e-2))
    return _moved(_train(dataclasses.replace(settings, actor=actor)), "reward/mean", above=0.65)  # From 0.5.


def experts(folder: Path, toy: bool) -> Figures:
    others = {"num_local_experts": 8, "num_experts_per_tok": 2, "attention_multiplier": 1 / 8}
    return full_grpo(folder / "experts", dataclasses.replace(_SHAPE, model_type="granitemoe", others=others))


def hybrid(folder: Path, toy: bool) -> Figures:
    others = {"layer_types": ["linear_attention", "full_attention"], "head_dim": 64}
    others |= {"linear_num_key_heads": 2, "linear_num_value_heads": 2}
    return full_grpo(folder / "hybrid", dataclasses.replace(_SHAPE, model_type="qwen3_5_text", others=others))


def full_grpo(folder: Path, shape: models.Shape = _SHAPE, **rollout: Any) -> Figures:
    lines = _train(config.GRPO(**_online(folder, prompts=8, shape=shape, samples_per_prompt=8, **rollout)))
    figures = _moved(lines, "reward/mean", above=0.65)
    figures["logprob_gap"] = gap = lines[0]["sampler/logprob_gap"]
    return require(gap < 0.05, "The sampler and the trainer disagree.", figures)


def distill(folder: Path, toy: bool) -> Figures:
    """From a wider random teacher, with top-k samples that the trainer follows."""
    options = _online(folder / "distill", prompts=32, top_k=16) | {"rewards": [], "truncation_correction": True}
    teacher = models.random_model(dataclasses.replace(_SHAPE, hidden=256, heads=4), folder / "distill")
    lines = _train(config.Distill(**options, teacher=config.Model(teacher, dtype="bfloat16")))
    return _moved(lines, "teacher/kl", below=0.7 * lines[0]["teacher/kl"])


def ppo_and_resume(folder: Path, toy: bool) -> Figures:
    """A GPU adds gradients in no fixed order, so a resumed step's samples must be equal, and its update only close."""
    critic = config.Critic(dtype="bfloat16", optimizer=config.Optimizer(1e-3))
    checkpoint = config.Checkpoint(STEPS - 1, keep=2)
    settings = config.PPO(**_online(folder / "ppo", prompts=64), critic=critic, checkpoint=checkpoint)
    figures = _moved(_train(settings), "reward/mean", above=0.65)

    unbroken, resumed, before = Path(settings.run_dir), folder / "ppo/resumed", folder / "ppo/before"
    shutil.copytree(unbroken, resumed, ignore=shutil.ignore_patterns("export", str(STEPS)))
    export.main(["--run", str(resumed), "--out", str(before)])
    _train(dataclasses.replace(settings, run_dir=str(resumed)))
    samples = [(run / f"rollouts/step_{STEPS:06}.jsonl").read_text() for run in (unbroken, resumed)]
    start, one, other = map(_weights, (before, unbroken / "export", resumed / "export"))
    difference = float(np.linalg.norm(one - other) / np.linalg.norm(one - start))
    figures |= {"same_samples": samples[0] == samples[1], "difference_over_update": difference}
    return require(samples[0] == samples[1] and difference < 0.01, "The resumed step is another one.", figures)


def offloading(folder: Path, toy: bool) -> Figures:
    """The run that offloads comes first, as the card's peak never falls. Adam's state is half of the other's arrays."""
    shape = _SHAPE if toy else dataclasses.replace(_SHAPE, hidden=1024, mlp=4096, layers=12, heads=8)
    rows = [{"text": _text(np.roll(_GOOD + _BAD, shift))} for shift in range(26)]
    settings = config.SFT(**_common(folder / "offloading", "model", rows, shape), batch_size=8)
    losses, peaks = [], []
    for offload in (True, False):
        optimizer = config.Optimizer(1e-4, offload=offload)
        model = dataclasses.replace(settings.model, optimizer=optimizer, remat="offload" if offload else True)
        own = dataclasses.replace(settings, run_dir=f"{settings.run_dir}_{offload}", model=model)
        _train(dataclasses.replace(own, steps=2))
        losses.append([line["loss"] for line in _train(dataclasses.replace(own, steps=4))])
        peaks.append((jax.local_devices()[0].memory_stats() or {}).get("peak_bytes_in_use"))
        gc.collect()
    figures = {"losses": losses, "peak_bytes": peaks}
    require(np.allclose(*losses, rtol=0.02), "Offloading changes the losses.", figures)
    return require(toy or peaks[0] < 0.8 * peaks[1], "Offloading saves too little of the card's memory.", figures)


def even_share(completion_ids: list[list[int]]) -> list[float]:
    return [float(np.mean(np.array(ids) % 2 == 0)) for ids in completion_ids]


def _text(words: Any) -> str:
    return "".join(f" {word}" for word in words)


def _pairs() -> list[dict[str, str]]:
    random = np.random.default_rng(0)
    words = {"prompt": _GOOD + _BAD, "chosen": _GOOD, "rejected": _BAD}
    return [{name: _text(random.choice(some, 6)) for name, some in words.items()} for _ in range(160)]


def _common(folder: Path, role: str, rows: list[dict[str, str]], shape: models.Shape = _SHAPE) -> dict[str, Any]:
    folder.mkdir()
    (folder / "rows.jsonl").write_text("".join(json.dumps(row) + "\n" for row in rows))
    model = config.Model(models.random_model(shape, folder), dtype="bfloat16", optimizer=config.Optimizer(2e-3))
    data = [config.Source(str(folder / "rows.jsonl"), chat=False)]
    return {"run_dir": str(folder / "run"), "steps": STEPS, role: model, "data": data}


def _online(folder: Path, prompts: int, shape: models.Shape = _SHAPE, **rollout: Any) -> dict[str, Any]:
    return _common(folder, "actor", [{"text": pair["prompt"]} for pair in _pairs()], shape) | {
        "rollout": config.Rollout(prompts, max_prompt_tokens=8, max_new_tokens=8, **rollout),
        "rewards": [config.RewardFunction(even_share)],
        "kl": config.KL(0.001),
    }


def _train(settings: config.Stage) -> list[dict[str, Any]]:
    jaxrlhf.run(settings)
    return jaxrlhf.read_metrics(settings.run_dir)


def _moved(lines: list[dict[str, Any]], metric: str, *, above: float = -np.inf, below: float = np.inf) -> Figures:
    end = float(np.mean([line[metric] for line in lines[-3:]]))
    figures = {"metric": metric, "first_step": lines[0][metric], "last_three_steps": end}
    for name in ("skipped_updates", "perf/compilations"):
        figures[f"later {name}"] = count = sum(line[name] for line in lines[1:])
        require(count == 0, f"{name} is not 0 after the first step.", figures)
    return require(above < end < below, f"{metric} should end between {above} and {below}.", figures)


def _weights(model: Path) -> np.ndarray:
    tensors = safetensors.numpy.load_file(model / "model.safetensors")
    return np.concatenate([tensors[name].ravel() for name in sorted(tensors)])
