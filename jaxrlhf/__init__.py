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
    # Deferred, so that importing the package does not start JAX.
    from jaxrlhf.runtime.out_of_memory import FOR_TRAIN, explaining_out_of_memory
    from jaxrlhf.runtime.storage_failures import explaining_storage_failures
    from jaxrlhf.stages.loop import run_stage
    from jaxrlhf.tracking.wandb_run import require_wandb

    if stage.wandb:
        require_wandb()
    with explaining_storage_failures(), explaining_out_of_memory(FOR_TRAIN):
        return run_stage(stage, allow_changes=allow_changes, profile=profile)
