"""Decides whether a run folder is this run's, and restores its newest undamaged checkpoint."""

from typing import Any

from jaxrlhf.errors import DamagedCheckpoint, RunError, UserError
from jaxrlhf.hf.description import is_weight_file
from jaxrlhf.log import logger
from jaxrlhf.redaction import redact
from jaxrlhf.runtime import hosts
from jaxrlhf.storage.checkpoints import Checkpoints
from jaxrlhf.storage.record import changes_between, doubtful_changes, require_same_state
from jaxrlhf.storage.run_folder import RunFolder
from jaxrlhf.training.exports import exported_step, write_record
from jaxrlhf.training.state import RunState


def permitted_changes(folder: RunFolder, record: dict[str, Any], state: RunState, allow_changes: bool) -> list[str]:
    """How this run differs from the folder's. Raises if it may not use that folder, and writes nothing."""
    folder.require_ours_or_unused()
    done = Checkpoints.latest_step(folder.checkpoints)
    old = folder.read_record()
    if not (done and old):
        if exported_step(folder):
            raise UserError(
                f"{folder.path} holds a finished run without checkpoints, which would be lost. Use another run_dir."
            )
        for place in map(folder.description, state.train_states):
            if place.is_dir() and any(is_weight_file(file.name) for file in place.iterdir()):
                raise UserError(f"{place} holds a model, whose config a run would replace. Move it elsewhere.")
        return []
    require_same_state(old, record)
    changes = changes_between(old, record)
    if changes and not allow_changes:
        raise UserError(
            f"{folder.path} holds another run, at step {done}: {'; '.join(changes)}. "
            "Use another run_dir, or pass --allow-changes (allow_changes=True) to go on from its checkpoint all the "
            "same."
        )
    return changes + doubtful_changes(old, record)


def resume(
    state: RunState, seed: int, folder: RunFolder, checkpoints: Checkpoints, record: dict[str, Any], changes: list[str]
) -> int:
    """Loads the models, and gives the number of steps that are done. The folder changes only once that is known."""
    done, arrays, damage = _restore(state, checkpoints)

    def take_over() -> None:
        checkpoints.remove_unfinished()
        for step, error in damage.items():
            logger.warning(f"{error} It is kept as {checkpoints.set_aside(step, folder.damaged)}.")
        old = folder.require_record() if done else {}
        # After a damaged checkpoint, a change holds from an earlier step than it did.
        history = [entry | {"step": min(entry["step"], done)} for entry in redact(old.get("changes", []))]
        history += [{"step": done, "change": change} for change in changes]
        new = record | {"changes": history}
        if "fork" in old:
            new["fork"] = old["fork"]
        write_record(folder, new, state)
        folder.rewind(done, is_logged=done > 0 and "unlogged" not in state.counters)

    hosts.on_leader(take_over)
    if done:
        logger.info(f"Resuming after step {done}.")
    if changes:
        logger.warning(f"From step {done + 1} on, the run differs: {'; '.join(changes)}.")
    load_models(state, seed, arrays)
    if not done:
        state.require_able_to_stop()
    return done


def load_models(state: RunState, seed: int, arrays: dict[str, Any]) -> None:
    for role, train_state in state.train_states.items():
        train_state.load(seed, arrays.get(role))
    for model in state.frozen_models:
        model.load()


def _restore(state: RunState, checkpoints: Checkpoints) -> tuple[int, dict[str, Any], dict[int, str]]:
    """The newest sound step, its train states, and what is wrong with each newer one."""
    shapes = {role: train_state.shapes for role, train_state in state.train_states.items()}
    damage: dict[int, str] = {}
    for step in reversed(hosts.on_leader(checkpoints.steps)):
        try:
            arrays, counters = checkpoints.restore(step, shapes)
        except DamagedCheckpoint as error:
            damage[step] = str(error)
        else:
            state.counters |= counters
            return step, arrays, damage
    if damage:
        raise RunError(
            f"{' '.join(damage.values())} There is no earlier one, and nothing has been changed. Put back a sound "
            "copy, or start again in another run_dir."
        )
    return 0, {}, {}
