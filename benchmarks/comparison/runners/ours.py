"""jaxrlhf, through `jaxrlhf.run`. A thread follows the run folder, as a user would, and ends the run."""

import json
import os
import signal
import sys
import threading
import time
import traceback
from pathlib import Path
from typing import Any

import jax

import jaxrlhf
from benchmarks.comparison.job import Job
from benchmarks.comparison.recorder import Recorder
from benchmarks.comparison.settings import to_config
from jaxrlhf import export

_POLL_SECONDS = 0.01
_SPARE_STEPS = 1000  # The last step saves and exports, which no peer does in a timed step.


def run(job: Job, recorder: Recorder) -> None:
    # As in a plain install. Where the tests have put PyTorch, Transformers would import it for nothing.
    sys.modules.setdefault("torch", None)  # type: ignore[arg-type]
    settings = to_config(job, job.steps + (_SPARE_STEPS if job.target is None else 0))
    follower = threading.Thread(target=_follow_or_fail, args=(job, recorder, Path(settings.run_dir)), daemon=True)
    follower.start()
    try:
        jaxrlhf.run(settings)
    except jaxrlhf.Interrupted:
        if not recorder.at_target:
            raise
        export.main(["--run", settings.run_dir, "--out", str(Path(job.folder) / "saved")])
    follower.join()


def _follow_or_fail(job: Job, recorder: Recorder, folder: Path) -> None:
    try:
        _follow(job, recorder, folder)
    except Exception:
        traceback.print_exc()
        os._exit(1)


def _follow(job: Job, recorder: Recorder, folder: Path) -> None:
    while len(recorder.steps) < job.steps and not recorder.at_target:
        step = len(recorder.steps) + 1
        line = _await_lines(folder / "metrics.jsonl", step)[step - 1]
        if job.new_tokens:
            samples = _await_lines(folder / f"rollouts/step_{step:06}.jsonl", job.batch_size * job.group_size)
            recorder.samples = [(sample["prompt_ids"], len(sample["completion_ids"])) for sample in samples]
        phases = {key.removeprefix("time/"): value for key, value in line.items() if key.startswith("time/")}
        own_time = phases.pop("step")  # A floor, in case this thread saw the step before late.
        recorder.phases.update(phases)
        recorder.end_step(own_time, compilations=line["perf/compilations"], reward=line.get("reward/mean"))
    device_peak = jax.local_devices()[0].memory_stats()["peak_bytes_in_use"] if job.on_gpu else None
    recorder.save(["jaxrlhf", "jax", "flax"], device_peak)
    if job.target is None:
        os._exit(0)
    if len(recorder.steps) < job.steps:
        os.kill(os.getpid(), signal.SIGTERM)  # The run ends the step that it has begun, and saves.


def _await_lines(file: Path, count: int) -> list[dict[str, Any]]:
    while True:
        lines = file.read_bytes().split(b"\n")[:-1] if file.exists() else []
        if len(lines) >= count:
            return [json.loads(line) for line in lines]
        time.sleep(_POLL_SECONDS)
