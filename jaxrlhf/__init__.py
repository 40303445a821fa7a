"""RLHF for Hugging Face language models in JAX. The public API is `jaxrlhf.config` and what `__all__` lists."""

from pathlib import Path

from jaxrlhf import config, verifiers
from jaxrlhf.errors import Interrupted, RunError, UserError

__all__ = ["Interrupted", "RunError", "UserError", "config", "run", "verifiers"]


def run(stage: config.Stage, *, allow_changes: bool = False, profile: bool = False) -> Path:
    """Runs or resumes the stage that the config's type names, and returns the folder of the exported model.

    With `allow_changes`, a run resumes even though settings, data or models that shape its result have changed.
    With `profile`, a trace of the second step that this call runs is written to `profile/` in the run folder.
    """
    from jaxrlhf.stages.running import run_stage  # Deferred, so that importing the package does not start JAX.

    return run_stage(stage, allow_changes=allow_changes, profile=profile)
