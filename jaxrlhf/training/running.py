"""A whole run, in order: checks, the run folder, loading, the loop and the export."""

import contextlib
import dataclasses
from collections.abc import Callable, Iterator, Sequence
from pathlib import Path
from typing import Any

from jaxrlhf import config
from jaxrlhf.algorithms.trainer import Trainer
from jaxrlhf.config.stages import not_runnable
from jaxrlhf.errors import DamagedCheckpoint, HostError, Interrupted, RunError, UserError
from jaxrlhf.log import logger
from jaxrlhf.redaction import redact
from jaxrlhf.runtime import hosts
from jaxrlhf.runtime.context import Context
from jaxrlhf.runtime.out_of_memory import FOR_TRAIN, explaining_out_of_memory
from jaxrlhf.runtime.programs import CompilationCounter, compiling_ahead
from jaxrlhf.runtime.signals import noting_stop_requests
from jaxrlhf.runtime.storage_failures import explaining_storage_failures
from jaxrlhf.storage.checkpoints import Checkpoints
from jaxrlhf.storage.record import make_record
from jaxrlhf.storage.run_folder import RunFolder
from jaxrlhf.tracking.wandb_run import require_wandb
from jaxrlhf.tracking.warnings import standing_warnings
from jaxrlhf.training.callbacks import Callbacks
from jaxrlhf.training.effective import as_it_began, as_it_runs
from jaxrlhf.training.exports import export_final, exported_step
from jaxrlhf.training.forking import Fork
from jaxrlhf.training.loop import Loop, last_step, make_trainer_on_all_hosts
from jaxrlhf.training.resuming import permitted_changes, resume
from jaxrlhf.training.starting import holding, record_of_all_hosts, start_devices, tell_of_open_settings


@dataclasses.dataclass(frozen=True)
class _Options:
    allow_changes: bool
    profile: bool
    callbacks: Callbacks
    fork: Fork | None


@contextlib.contextmanager
def on_devices(settings: config.Stage) -> Iterator[Context]:
    """Sets this process up to run a stage's programs."""
    if not isinstance(settings, config.Stage):
        raise not_runnable(settings)
    with explaining_storage_failures(), explaining_out_of_memory(FOR_TRAIN):
        yield start_devices(settings)


def run_stage(
    settings: config.Stage,
    *,
    allow_changes: bool = False,
    profile: bool = False,
    callbacks: Sequence[Callable[..., Any]] = (),
    fork: str | None = None,
    show_result: Callable[[RunFolder], None] | None = None,
) -> Path:
    """The leader calls `show_result` at the end, before the warnings that still hold."""
    if getattr(settings, "wandb", None):
        require_wandb()
    with on_devices(settings) as context:
        folder = hosts.on_each(lambda: RunFolder(settings.run_dir))
        forking = None if fork is None else hosts.on_each(lambda: Fork(fork, folder))
        options = _Options(allow_changes, profile, Callbacks(callbacks), forking)
        hosts.on_leader(folder.require_ours_or_unused)  # Before the slower checks.
        try:
            _run(settings, context, folder, options)
        except (Interrupted, RunError) as error:
            if not isinstance(error, HostError):
                with contextlib.suppress(Exception):  # It must not hide the error.
                    _repeat_warnings(folder)
            raise
        if show_result and hosts.is_leader():
            show_result(folder)
        _repeat_warnings(folder)
    return folder.export if folder.is_remote else Path(folder.export)


def _run(settings: config.Stage, context: Context, folder: RunFolder, options: _Options) -> None:
    earlier = hosts.on_leader(lambda: _record_to_go_on_from(folder, options.fork))
    trainer, record = _prepare_on_all_hosts(settings, earlier, context)
    with holding(folder), contextlib.ExitStack() as stack:
        fork_step = hosts.on_leader(options.fork.step_to_take) if options.fork else None
        changes = hosts.on_leader(lambda: permitted_changes(folder, record, trainer, options.allow_changes))
        hosts.on_leader(lambda: _require_steps_left(folder, trainer.steps))
        if hosts.on_leader(lambda: _is_finished(folder, trainer.steps)):
            if changes:
                logger.warning(
                    f"No step was trained, so the export does not reflect these changes: {'; '.join(changes)}."
                )
            return
        tell_of_open_settings(record)
        checkpoints = Checkpoints(folder.checkpoints, settings.checkpoint.keep, settings.checkpoint.every)
        with trainer.running(), CompilationCounter() as compilations, compiling_ahead(trainer.programs):
            if options.fork and fork_step:
                options.fork.start(fork_step, trainer, settings.seed, checkpoints, record)
                done = fork_step
            else:
                done = resume(trainer, settings.seed, folder, checkpoints, record, changes)
            stack.enter_context(noting_stop_requests())  # Until the last checkpoint and the export are whole.
            loop = Loop(settings, trainer, context, folder, checkpoints, compilations, options.callbacks, done)
            done = loop.train(options.profile)
        try:
            export_final(folder, trainer.train_states["actor"].model, done, loop.save_trained)
        except BaseException as error:
            if hosts.is_raised_on_all(error):
                checkpoints.wait()
            raise


def _require_steps_left(folder: RunFolder, steps: int) -> None:
    done = Checkpoints.latest_step(folder.checkpoints)
    if done > steps:
        raise UserError(
            f"{folder.path} is at step {done}, past the {steps} steps of this config. "
            "Raise `steps`, use another run_dir, or export an earlier checkpoint with `export --step`."
        )


def _is_finished(folder: RunFolder, steps: int) -> bool:
    done = Checkpoints.latest_step(folder.checkpoints)
    if done != exported_step(folder):
        return False
    if done == steps:
        logger.info(f"This run has finished its {steps} steps. Raise `steps` to train further.")
        return True
    with contextlib.suppress(DamagedCheckpoint):  # The resume reports it.
        if done == last_step(steps, Checkpoints(folder.checkpoints).restore_counters(done)):
            logger.info(f"A callback has ended this run after step {done} of {steps}. Raise `steps` to train further.")
            return True
    return False


def _record_to_go_on_from(folder: RunFolder, fork: Fork | None) -> dict[str, Any] | None:
    if Checkpoints.latest_step(folder.checkpoints):
        return folder.read_record()
    return fork.origin.require_record() if fork else None


def _prepare_on_all_hosts(
    given: config.Stage, earlier: dict[str, Any] | None, context: Context
) -> tuple[Trainer, dict[str, Any]]:
    """Makes the stage's trainer and its record."""
    settings = hosts.on_each(lambda: as_it_began(given, earlier))
    trainer = make_trainer_on_all_hosts(settings, context, earlier.get("data_choices", {}) if earlier else None)

    def own_record() -> dict[str, Any]:
        record = make_record(as_it_runs(settings, trainer, context), trainer.fingerprints(), trainer.stop_ids, given)
        return record | {"data_choices": trainer.data.choices, "prompting": redact(trainer.data.prompting)}

    return trainer, record_of_all_hosts(own_record)


def _repeat_warnings(folder: RunFolder) -> None:
    """Logs the warnings that still apply, as they were given only once, perhaps hours ago or before a resume."""
    if hosts.is_leader():
        for warning in standing_warnings(folder.read_metrics()):
            logger.warning(f"This still applies at the last step: {warning}")
