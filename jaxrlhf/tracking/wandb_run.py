"""Sends a run's metrics to Weights & Biases."""

import importlib.util
import uuid
from typing import Any

from jaxrlhf import config
from jaxrlhf.errors import UserError
from jaxrlhf.log import logger
from jaxrlhf.redaction import redact
from jaxrlhf.storage.run_folder import RunFolder
from jaxrlhf.tracking.failures import FailureGuard

_SECONDS_TO_FINISH = 60  # By default wandb waits for the network for ever, and the export would wait with it.
# Settings that hold what a model is told, or an address of the user's.
_NOT_SENT = {"system_prompt", "reward_prompt", "rubric", "chat_template", "chat_template_kwargs", "request_options"}
_NOT_SENT |= {"url", "urls", "arguments"}


def require_wandb() -> None:
    # wandb leaves a folder of its name where it runs, which Python would take for a package without an origin.
    if not getattr(importlib.util.find_spec("wandb"), "origin", None):
        raise UserError("The config sets `wandb`, which needs the package wandb: pip install 'jaxrlhf[wandb]'")


class WandBRun:
    """Never raises: after a failure it warns once, and sends no more."""

    def __init__(self, folder: RunFolder, first_step: int, options: config.WandB) -> None:
        self._guard = FailureGuard("Weights & Biases")
        self._run: Any = None
        with self._guard.catching():
            import wandb

            self._run = wandb.init(
                project=options.project,
                entity=options.entity,
                name=options.name or folder.path.name,
                mode=options.mode,
                id=_run_id(folder, resuming=first_step > 1),
                resume="allow",
                dir=None if folder.is_remote else str(folder.path),
                config=redact(_without_prompts(folder.require_record()["config"])),
                allow_val_change=True,
                reinit="create_new",  # The calling program may have a run of its own.
                settings=wandb.Settings(
                    console="off",  # Capturing it would break the progress bar.
                    silent=True,
                    finish_timeout=_SECONDS_TO_FINISH,
                    # The command line, the program's code and its git diff can all hold keys and prompts.
                    x_disable_meta=True,
                    save_code=False,
                    disable_git=True,
                ),
            )
            self._first_new_step = self._run.step
            place = f"offline, in {self._run.settings.sync_dir}" if self._run.offline else self._run.url
            logger.info(f"Weights & Biases: {place}")

    def add(self, step: int, values: dict[str, float]) -> None:
        # W&B cannot rewind, so a step that is run again keeps its first values.
        if not self._guard.has_failed and step >= self._first_new_step:
            with self._guard.catching():
                self._run.log(values, step=step, commit=True)

    def close(self, *, failed: bool = False) -> None:
        if self._run is not None:
            with self._guard.catching():
                self._run.finish(exit_code=int(failed))


def _without_prompts(value: Any) -> Any:
    if isinstance(value, dict):
        return {name: _without_prompts(item) for name, item in value.items() if name not in _NOT_SENT}
    return [_without_prompts(item) for item in value] if isinstance(value, list) else value


def _run_id(folder: RunFolder, *, resuming: bool) -> str:
    """A start from step 1 may have other settings than the folder's last one, so it is a new run."""
    file = folder.path / "wandb_id"
    if not (resuming and file.exists()):
        folder.write(file, uuid.uuid4().hex[:12])
    return file.read_text().strip()
