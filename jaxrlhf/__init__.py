"""RLHF for Hugging Face language models in JAX. docs/reference/python.md lists the public API."""

import importlib
import logging
import os
from collections.abc import Callable, Sequence
from pathlib import Path
from typing import TYPE_CHECKING, Any

from jaxrlhf import config, verifiers
from jaxrlhf.errors import Interrupted, RunError, UserError
from jaxrlhf.objectives.loss_inputs import LossInputs
from jaxrlhf.rollout.step import Step

if TYPE_CHECKING:
    from jaxrlhf.data.episode import Episode
    from jaxrlhf.training.own_loop.policy import Policy

__all__ = [
    "Episode",
    "Interrupted",
    "LossInputs",
    "Policy",
    "RunError",
    "Step",
    "UserError",
    "config",
    "read_metrics",
    "run",
    "verifiers",
]
# Imported at their first use, so that importing the package does not start JAX.
_DEFERRED = {"Episode": "jaxrlhf.data.episode", "Policy": "jaxrlhf.training.own_loop.policy"}

# Transformers says at its import that "models won't be available" without PyTorch. Ours are.
logging.getLogger("transformers").addFilter(lambda record: not str(record.msg).startswith("PyTorch was not found"))


def __getattr__(name: str) -> Any:
    if name not in _DEFERRED:
        raise AttributeError(f"module 'jaxrlhf' has no attribute {name!r}")
    return getattr(importlib.import_module(_DEFERRED[name]), name)


def run(
    stage: config.Stage,
    *,
    allow_changes: bool = False,
    profile: bool = False,
    callbacks: Sequence[Callable[..., Any]] = (),
    fork: str | os.PathLike[str] | None = None,
) -> Path:
    """Runs or resumes the stage that the config's type names, and returns the folder of the exported model.

    With `allow_changes`, a run resumes even though settings, data or models that shape its result have changed.
    With `profile`, a trace of the second step that this call runs is written to `profile/` in the run folder.
    Each of `callbacks` gets `step` and `metrics` after each step. By returning True it ends the run as finished.
    `fork` is "RUN_DIR" or "RUN_DIR:STEP": another run, from whose whole state this one starts.
    """
    from jaxrlhf.training.running import run_stage  # Deferred, so that importing the package does not start JAX.

    origin = None if fork is None else os.fspath(fork)
    return run_stage(stage, allow_changes=allow_changes, profile=profile, callbacks=callbacks, fork=origin)


def read_metrics(run_dir: str | os.PathLike[str]) -> list[dict[str, Any]]:
    """A dict for each step that a run has logged so far. A value that was not finite is None."""
    from jaxrlhf.storage.run_folder import RunFolder

    folder = RunFolder(os.fspath(run_dir))
    folder.require_record()
    return folder.read_metrics()
