"""The work of `clean`. It needs no JAX."""

import contextlib
import re
from collections.abc import Iterator, Sequence
from typing import NamedTuple

from etils import epath
from rich.filesize import decimal

from jaxrlhf.config.checks import Count, checked
from jaxrlhf.errors import DamagedCheckpoint, RunError
from jaxrlhf.storage.checkpoint_folder import CheckpointFolder
from jaxrlhf.storage.run_folder import RunFolder, bytes_in, is_link


class Item(NamedTuple):
    path: epath.Path
    reason: str
    size: int = 0


class Plan(NamedTuple):
    going: list[Item]
    staying: list[Item]


class Cleaning:
    def __init__(self, run_dir: str, keep: int, keep_rollouts: int | None) -> None:
        self._keep = checked(keep, Count, "--keep")
        self._keep_rollouts = checked(keep_rollouts, Count | None, "--keep-rollouts")
        self._run = RunFolder(run_dir)
        self._run.require_record()
        self._checkpoints = CheckpointFolder(self._run.checkpoints)
        self._is_live = self._run.is_in_use()

    def plan(self) -> Plan:
        plan = Plan([], [])
        steps = self._checkpoints.steps()
        protected = self._protected(steps)
        for step in steps:
            path = self._run.checkpoints / str(step)
            if step in protected:
                plan.staying.append(Item(path, protected[step]))
            else:
                self._add_checkpoint(plan, path, "an older checkpoint")
        for path in self._damaged_up_to(max(steps, default=0)):
            self._add_checkpoint(plan, path, "a damaged checkpoint that the run has got past")
        if not self._is_live:  # A live run may still be writing them.
            for path in self._checkpoints.unfinished():
                self._add_checkpoint(plan, path, "an unfinished checkpoint")
            draft = self._run.export_draft
            if draft.exists() and not is_link(draft):
                plan.going.append(Item(draft, "an unfinished export", bytes_in(draft)))
        if self._keep_rollouts:
            files = self._run.sample_files("rollouts")
            older = list(files)[: -self._keep_rollouts]
            plan.going.extend(Item(files[step], "older episodes", bytes_in(files[step])) for step in older if step > 1)
        return plan

    def delete(self, listed: Plan) -> list[Item]:
        """Deletes what was listed and may still go. The run may have moved on while the user read the list."""
        with contextlib.nullcontext() if self._is_live else self._run.locked():
            paths = {item.path for item in listed.going}
            going = [item for item in self.plan().going if item.path in paths]
            for item in going:
                if item.path.parent == self._run.checkpoints:
                    self._checkpoints.remove(item.path)
                elif item.path.is_dir():
                    item.path.rmtree()
                else:
                    item.path.unlink(missing_ok=True)
        return going

    def _protected(self, steps: list[int]) -> dict[int, str]:
        """The steps that stay, with the reasons. A live run's next best step can only be the latest or a later one."""
        if not steps:
            return {}
        try:
            best = self._checkpoints.restore_counters(steps[-1]).get("best_step")
        except DamagedCheckpoint as error:
            raise RunError(f"{error} Nothing is deleted, as a resume would need an older one.") from error
        protected = dict.fromkeys(steps[-self._keep :], f"among the latest {self._keep}")
        protected[steps[-1]] = "the latest"
        if best in steps:
            protected[best] = "the latest and the best" if best == steps[-1] else "the best"
        return protected

    def _add_checkpoint(self, plan: Plan, path: epath.Path, reason: str) -> None:
        with contextlib.suppress(FileNotFoundError):  # The run has just deleted it.
            if is_link(path):
                plan.staying.append(Item(path, "a link, which no run makes"))
                return
            foreign = self._checkpoints.foreign_names(path)
            if foreign:
                plan.staying.append(Item(path, f"it holds {foreign[0]!r}, which the run did not write"))
            else:
                plan.going.append(Item(path, reason, bytes_in(path)))

    def _damaged_up_to(self, latest: int) -> Iterator[epath.Path]:
        """The damaged checkpoints up to this step. A later one may be all that is left of its steps."""
        if not self._run.damaged.is_dir():
            return
        for entry in sorted(self._run.damaged.iterdir()):
            named = re.fullmatch(r"([1-9][0-9]*)(\.[0-9]+)?", entry.name)
            if named and int(named[1]) <= latest and entry.is_dir():
                yield entry


def total_size(items: Sequence[Item]) -> str:
    return decimal(sum(item.size for item in items))


def listing(plan: Plan) -> Iterator[str]:
    for item in plan.staying:
        yield f"Keep    {item.path} ({item.reason})"
    for item in plan.going:
        yield f"Delete  {item.path} ({item.reason}, {decimal(item.size)})"
    yield f"That frees {total_size(plan.going)}." if plan.going else "There is nothing to delete."
