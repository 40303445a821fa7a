"""A run's checkpoint as a Hugging Face folder, so that all that reads models can read it."""

import atexit
import json
import os
import re
import shutil
import subprocess
import sys
import tempfile
from typing import NamedTuple

from jaxrlhf.cache import cache_folder
from jaxrlhf.errors import RunError, UserError
from jaxrlhf.log import logger
from jaxrlhf.storage.checkpoint_folder import CheckpointFolder
from jaxrlhf.storage.run_folder import RunFolder, open_folder, split_step

_UNDER_WAY = "JAXRLHF_EXPORTING"  # The checkpoints that wait for this process. A LoRA run's base may be another's.

_exports: dict[tuple[str, int], str] = {}  # This process's, by a checkpoint's address and its checksums.


class RunModel(NamedTuple):
    run: RunFolder
    folder: str
    address: str  # It outlasts this process, and stays the same step while the run goes on.


def run_model(path: str, *, with_code: bool) -> RunModel | None:
    """The main model of "RUN_DIR", "RUN_DIR:STEP" or "RUN_DIR:best". None if the path names no run."""
    run_dir, wanted = split_step(path)
    run = RunFolder(run_dir)
    if not run.description("actor").is_dir():
        if wanted is not None and not run.is_remote:
            raise UserError(f"{path} names a step of a run, but {run.path} is not a run folder.")
        _refuse_near_miss(path)
        return None
    run.require_record()
    checkpoints = CheckpointFolder(run.checkpoints)
    step = checkpoints.choose_step(wanted)
    if run.export_mark().get("step") == step:
        return RunModel(run, str(run.export), str(run.export))
    address = f"{run.path}:{step}"
    key = address, checkpoints.digest(step)
    if key not in _exports:
        _exports[key] = _export(run, step, address, with_code)
    return RunModel(run, _exports[key], address)


def _refuse_near_miss(path: str) -> None:
    """Refuses a path that almost names a run's checkpoint, such as "RUN_DIR/checkpoints/8" or "RUN_DIR:latest"."""
    named = re.fullmatch(r"(.+)(/checkpoints(/[0-9]+)?/?|:\w+)", path)
    if named and RunFolder(named[1]).description("actor").is_dir() and not (open_folder(path) / "config.json").exists():
        run_dir = named[1]
        raise UserError(
            f"{path} is not a model. Name the run's checkpoint as {run_dir}, {run_dir}:STEP or {run_dir}:best."
        )


def _export(run: RunFolder, step: int, address: str, with_code: bool) -> str:
    """Exports to a temporary folder, in a new process that uses no accelerator and waits for no other host."""
    under_way = json.loads(os.environ.get(_UNDER_WAY, "[]"))
    if address in under_way:
        raise UserError(f"{address} is recorded as its own base model.")
    out = tempfile.mkdtemp(prefix="checkpoint-", dir=cache_folder("models"))
    atexit.register(shutil.rmtree, out, ignore_errors=True)
    logger.info(f"Exporting step {step} of {run.path} to {out}, which is deleted when this process ends.")
    command = [sys.executable, "-P", "-m", "jaxrlhf.export", "--run", str(run.path), "--step", str(step), "--out", out]
    if with_code:
        command.append("--trust-remote-code")
    variables = {
        "JAX_PLATFORMS": "cpu",
        "PYTHONPATH": os.pathsep.join(map(str, sys.path)),
        _UNDER_WAY: json.dumps([*under_way, address]),
    }
    result = subprocess.run(command, capture_output=True, text=True, env=os.environ | variables, check=False)
    if result.returncode:
        cause = result.stderr.rpartition("Error: ")[2].strip() or f"It ended with status {result.returncode}."
        kind = UserError if result.returncode == 2 else RunError
        raise kind(f"Cannot export {address}: {cause} To choose its options or its folder, run `jaxrlhf export` first.")
    return out
