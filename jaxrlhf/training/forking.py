"""Starts a run folder from a checkpoint of another."""

from typing import Any

from jaxrlhf.algorithms.trainer import Trainer
from jaxrlhf.errors import UserError
from jaxrlhf.log import logger
from jaxrlhf.redaction import redact
from jaxrlhf.runtime import hosts
from jaxrlhf.storage.checkpoints import Checkpoints
from jaxrlhf.storage.record import changes_between, doubtful_changes, require_same_state
from jaxrlhf.storage.run_folder import RunFolder, split_step
from jaxrlhf.training.exports import write_record
from jaxrlhf.training.resuming import load_models


class Fork:
    """The origin is "RUN_DIR", "RUN_DIR:STEP" or "RUN_DIR:best". That run is only read."""

    def __init__(self, origin: str, folder: RunFolder) -> None:
        run_dir, self._wanted = split_step(origin)
        self.origin = RunFolder(run_dir)
        self._folder = folder
        if self.origin.path == folder.path:
            raise UserError(f"A fork needs a folder of its own, not {folder.path}. Set another run_dir.")

    def step_to_take(self) -> int | None:
        """The origin's step to start from. None if the folder is this fork already, and so resumes as any run does."""
        if not Checkpoints.latest_step(self._folder.checkpoints):
            self.origin.require_record()
            return Checkpoints(self.origin.checkpoints).choose_step(self._wanted)
        made_from = self._folder.require_record().get("fork", {})
        if made_from.get("run") != str(self.origin.path) or self._wanted not in (None, "best", made_from["step"]):
            raise UserError(
                f"{self._folder.path} holds a run that is not this fork. Use another run_dir, or leave out --fork "
                "to resume it."
            )
        return None

    def start(self, step: int, trainer: Trainer, seed: int, checkpoints: Checkpoints, record: dict[str, Any]) -> None:
        """Loads the models, and gives the folder the other's history and a checkpoint of its own."""
        origin = self.origin
        folder = self._folder
        if step >= trainer.steps:
            raise UserError(f"The fork begins after step {step}, and this config has {trainer.steps}. Raise `steps`.")
        old = hosts.on_leader(origin.require_record)
        require_same_state(old, record)
        shapes = {role: train_state.shapes for role, train_state in trainer.train_states.items()}
        states, counters = Checkpoints(origin.checkpoints).restore(step, shapes)
        counters.pop("ended_early", None)
        if counters.get("best_step") != step:  # The best checkpoint is not copied.
            counters = {name: value for name, value in counters.items() if not name.startswith("best_")}
        old_kl = old["config"].get("kl")
        new_kl = record["config"].get("kl")
        # A coefficient that has changed, or no longer adapts, is used as it is given.
        if old_kl and new_kl and (old_kl["coef"] != new_kl["coef"] or not new_kl["target"]):
            counters.pop("kl_factor", None)
        trainer.counters |= counters

        def take_history() -> None:
            changes = changes_between(old, record) + doubtful_changes(old, record)
            logger.info(f"Forking {origin.path} after step {step}: {'; '.join(changes) or 'nothing has changed'}.")
            history = [entry for entry in redact(old.get("changes", [])) if entry["step"] < step]
            history += [{"step": step, "change": change} for change in (f"forked from {origin.path}", *changes)]
            made_from = {"run": str(origin.path), "step": step}
            write_record(folder, record | {"changes": history, "fork": made_from}, trainer)
            folder.copy_history(origin, step, is_logged="unlogged" not in counters)

        hosts.on_leader(take_history)
        load_models(trainer, seed, states)
        arrays = {role: train_state.arrays for role, train_state in trainer.train_states.items()}
        checkpoints.save(step, arrays, trainer.counters)
