"""Decides which prompts of the stream are under way, and so bounds how stale a trained episode can be.

Groups are numbered by their place in the stream. A step keeps `groups_ahead` more under way than it takes, and every
number is due in a known step, at most `age_limit` after the one that starts it. So none is dropped for being slow.
"""

import dataclasses
import json
import weakref
import zlib
from collections.abc import Iterator, Sequence
from typing import Any

import numpy as np

from jaxrlhf import config
from jaxrlhf.data.curriculum import Resting
from jaxrlhf.data.order import Position, Stream
from jaxrlhf.rollout.batch import EpisodeBatch
from jaxrlhf.rollout.group import Group, seeds_of
from jaxrlhf.rollout.queue import GroupQueue
from jaxrlhf.runtime import hosts

_TRAINING = 1  # Keeps these seeds apart from evaluation's.
_ROUNDING = 1e-9  # Rewards of 0.7, 0.2 and 0.1 must count as 1.

# A group that was drawn from the stream: its "number", its "row", and its "batch" as the first number, the size and the
# ordinal. The batch fixes its seeds, whatever size later steps have. It may also have the "episodes" so far.
Entry = dict[str, Any]


class Admission:
    """`counters` are those of a checkpoint after so many `steps`."""

    def __init__(
        self,
        settings: config.Online,
        stream: Stream,
        queue: GroupQueue,
        stop_ids: Sequence[int],
        counters: dict[str, Any],
        steps: int,
    ) -> None:
        rollout = settings.rollout
        self._rollout = rollout
        self._seed = settings.seed
        self._stream = stream
        self._queue = queue
        self.close = weakref.finalize(self, queue.close)
        self.taken: int = counters["prompts"]
        self._waiting: list[Entry] = json.loads(counters.get("backlog", "[]"))
        self._started: dict[int, Entry] = {}  # Those under way, and those that this step has taken.
        self._batches: int = counters["batches"] if "batches" in counters else self._count_batches(steps)
        self._position = stream.restored(counters.get("stream")) or self._replay(steps + 1)
        self._step = steps
        self._last_batch: list[int] = []
        self._last_seeds: list[list[int]] = []
        self._curriculum = settings.curriculum if isinstance(settings, config.GRPO) else None
        self._resting = None
        if self._curriculum:
            self._resting = Resting(self._curriculum.rest, stream.fingerprints, counters.get("resting", "{}"), steps)
        # Whether a checkpoint stores the tokens of the groups under way. Where timing decides what a step gets, a
        # resume cannot repeat the run anyway, and an environment's state is not saved.
        self._keeps_tokens = bool(rollout.groups_ahead) and not queue.follows_a_clock
        # What was sampled under other settings cannot go on.
        limits = [task.rollout.max_new_tokens for task in settings.trained_tasks]
        self._settings = [[rollout.samples_per_prompt, limit, True, *stop_ids, *rollout.stop] for limit in limits]

    def take(self, version: int) -> Iterator[list[Group]]:
        """One step's groups, in waves."""
        size = self._rollout.prompts_per_step
        window = size + self._rollout.groups_ahead
        if self._step != version + 1:
            self._step = version + 1
            self._started = {number: self._started[number] for number in self._queue.groups}
        new = [self._start_next() for _ in range(window - len(self._queue.groups))]
        under_way = sorted([*self._queue.groups, *(group.number for group in new)])
        first_not_due = self.taken + window - self._rollout.age_limit * size
        due = {number for number in under_way[:size] if number < first_not_due}
        self.taken += size
        return self._queue.take(size, new, version, due)

    def counters(self) -> dict[str, Any]:
        """What a checkpoint stores. The backlog is JSON text, which costs nothing to copy."""
        under_way = [self._entry(group) for group in self._queue.groups.values()]
        return {
            "prompts": self.taken,
            "batches": self._batches,
            "backlog": json.dumps(under_way + self._waiting),
            "stream": dataclasses.asdict(self._position),
        }

    def rest_solved(self, drawn: EpisodeBatch, counters: dict[str, Any]) -> dict[str, float]:
        """With a curriculum, rests the prompts that this step's groups have solved. Gives its metrics."""
        if not (self._curriculum and self._resting):
            return {}
        is_right = (drawn.scores >= self._curriculum.solved_at - _ROUNDING) & ~drawn.failed  # NaN is never right.
        numbers = drawn.by_group(np.array([episode.group for episode in drawn.episodes]))[:, 0]
        solved = numbers[drawn.by_group(is_right).all(axis=1)]
        self._resting.end_step(self._step, [self._started[number]["row"] for number in solved])
        counters["resting"] = self._resting.as_text()
        return {"curriculum/resting": self._resting.count}

    def _count_batches(self, steps: int) -> int:
        """The batches drawn so far, for a new run or a checkpoint of 0.2.0.

        That version's backlog had only the groups that had begun, so this adds the rest of their last batch.
        """
        size = self._rollout.prompts_per_step
        begun = self.taken + len(self._waiting)
        self._waiting += [{"number": begun + index} for index in range(-len(self._waiting) % size)]
        for entry in self._waiting:
            earlier = entry["number"] // size
            entry["batch"] = [earlier * size, size, earlier + 1]
        return max((self.taken + len(self._waiting)) // size, steps)

    def _replay(self, step: int) -> Position:
        """Finds the stream's position and the backlog's rows from the groups' numbers, if no position is stored."""
        stream = self._stream
        shares = self._shares(step)
        for first, size in {tuple(entry["batch"][:2]) for entry in self._waiting}:
            rows = stream.draw(stream.position_after(first, size, shares), size, shares)
            for entry in self._waiting:
                if entry["batch"][0] == first:
                    entry["row"] = rows[entry["number"] - first]
        return stream.position_after(self.taken + len(self._waiting), self._rollout.prompts_per_step, shares)

    def _shares(self, step: int) -> list[float]:
        return hosts.on_leader(lambda: self._stream.shares(step))

    def _draw_batch(self) -> list[Entry]:
        size = self._rollout.prompts_per_step
        first = sum(self._position.given)
        rows = self._stream.draw(self._position, size, self._shares(self._step), self._resting)
        self._batches += 1
        batch = [first, size, self._batches]
        return [{"number": first + index, "row": row, "batch": batch} for index, row in enumerate(rows)]

    def _start_next(self) -> Group:
        rollout = self._rollout
        if not self._waiting:
            self._waiting = self._draw_batch()
        entry = self._waiting.pop(0)
        number = entry["number"]
        self._started[number] = entry
        first, size, ordinal = entry["batch"]
        if entry["batch"] != self._last_batch:
            self._last_seeds = seeds_of(size, rollout.samples_per_prompt, (self._seed, _TRAINING, ordinal, 0))
            self._last_batch = entry["batch"]
        group = Group(number, self._stream[entry["row"]], self._last_seeds[number - first], rollout.temperature)
        if self._keeps_tokens and entry.get("digest") == self._digest(group):
            _restore(group, entry["episodes"])
        return group

    def _entry(self, group: Group) -> Entry:
        entry = {name: self._started[group.number][name] for name in ("number", "row", "batch")}
        if not self._keeps_tokens:
            return entry
        episodes = []
        for each in group.episodes:
            each.routing.clear()  # It is not stored, and a resumed run must train as this one does.
            tokens = {"ids": each.completion_ids, "logprobs": each.logprobs, "versions": each.versions}
            episodes.append(tokens | {"stop_reason": each.stop_reason})
        return entry | {"digest": self._digest(group), "episodes": episodes}

    def _digest(self, group: Group) -> int:
        first = group.episodes[0]
        return zlib.crc32(json.dumps([self._settings[first.task], first.prompt_ids]).encode())


def _restore(group: Group, episodes: list[dict[str, Any]]) -> None:
    for episode, stored in zip(group.episodes, episodes, strict=True):
        episode.add_sampled(stored["ids"], stored["logprobs"], min(stored["versions"], default=0))
        # 0.2.0 stored a version for each step and not for each token. Its tokens keep the oldest.
        if len(stored["versions"]) == len(stored["ids"]):
            episode.versions = stored["versions"]
        episode.stop_reason = stored["stop_reason"]
