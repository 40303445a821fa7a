"""What TRL's trainers share: the fastest settings, and the hook that ends a step."""

from pathlib import Path
from typing import Any

import torch
import transformers

from benchmarks.comparison.job import Job
from benchmarks.comparison.recorder import Recorder


def arguments(job: Job) -> dict[str, Any]:
    if job.on_gpu and not torch.cuda.is_available():
        raise RuntimeError("This PyTorch sees no GPU, so its times would not be comparable.")
    return {
        "output_dir": str(Path(job.folder) / "saved"),
        "per_device_train_batch_size": job.microbatch,
        "gradient_accumulation_steps": job.batch_size * job.group_size // job.microbatch,
        "learning_rate": job.rate,
        "lr_scheduler_type": "constant",
        "optim": "adamw_torch_fused",
        "gradient_checkpointing": False,
        "bf16": False,  # No autocast: the weights themselves have the job's precision.
        "use_cpu": not job.on_gpu,
        "save_strategy": "no",
        "logging_strategy": "no",
        "report_to": "none",
        "disable_tqdm": True,
        "seed": 0,
    }


def load(auto_class: Any, path: str, job: Job, **options: Any) -> Any:
    return auto_class.from_pretrained(path, dtype=getattr(torch, job.dtype), attn_implementation="sdpa", **options)


class TargetReached(Exception):
    """The PPO trainer ignores `should_training_stop`."""


class StepEnds(transformers.TrainerCallback):
    def __init__(self, job: Job, recorder: Recorder) -> None:
        self._job, self._recorder = job, recorder
        if job.on_gpu:
            recorder.wait = torch.cuda.synchronize

    def on_train_begin(self, *_: Any, **__: Any) -> None:
        self._recorder.begin()

    def on_step_end(self, args: Any, state: Any, control: Any, **_: Any) -> None:
        job, recorder = self._job, self._recorder
        recorder.end_step(reward=state.log_history[-1].get("objective/scores") if state.log_history else None)
        if recorder.at_target or len(recorder.steps) == job.steps:
            recorder.save(["trl", "torch", "transformers"], torch.cuda.max_memory_allocated() if job.on_gpu else None)
        if recorder.at_target:
            raise TargetReached
