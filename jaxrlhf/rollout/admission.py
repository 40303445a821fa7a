"""Decides which prompts of the stream are under way, and so bounds how stale a trained episode can be.

Groups are numbered by their place in the stream. A step keeps `groups_ahead` more under way than it takes, and every
number is due in a known step, at most `age_limit` after the one that starts it. So none is dropped for being slow.
"""

import json
import weakref
import zlib
from collections.abc import Iterator, Sequence
from typing import Any

from jaxrlhf import config
from jaxrlhf.data.order import Stream
from jaxrlhf.rollout.group import Group, groups_of
from jaxrlhf.rollout.queue import GroupQueue

_TRAINING = 1  # Keeps these seeds apart from evaluation's.

# A group that was drawn from the stream: its "number", and its "batch" as the first number, the size and the ordinal.
# Those fix its row and its seeds, whatever size later steps have. It may also have the "episodes" so far.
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
        self._rollout = rollout = settings.rollout
        self._seed = settings.seed
        self._stream = stream
        self._queue = queue
        self.close = weakref.finalize(self, queue.close)
        self.taken: int = counters["prompts"]
        self._waiting: list[Entry] = json.loads(counters.get("backlog", "[]"))
        self._started: dict[int, Entry] = {}
        self._batches: int = counters["batches"] if "batches" in counters else self._count_batches(steps)
        self._last_batch: list[int] = []
        self._last_groups: list[Group] = []
        # Where a clock takes part, a resume cannot repeat the run anyway, and an environment's state is not saved.
        self._keeps_tokens = bool(rollout.groups_ahead) and not queue.follows_a_clock
        # What was sampled under other settings cannot go on.
        self._settings = [rollout.samples_per_prompt, rollout.max_new_tokens, True, *stop_ids, *rollout.stop]

    def take(self, version: int) -> Iterator[list[Group]]:
        """One step's groups, in waves."""
        size = self._rollout.prompts_per_step
        window = size + self._rollout.groups_ahead
        self._started = {number: self._started[number] for number in self._queue.groups}
        new = [self._start_next() for _ in range(window - len(self._started))]
        first_not_due = self.taken + window - self._rollout.age_limit * size
        due = {number for number in sorted(self._started)[:size] if number < first_not_due}
        self.taken += size
        return self._queue.take(size, new, version, due)

    def counters(self) -> dict[str, Any]:
        """The backlog is text, which costs nothing to copy."""
        under_way = [self._entry(group) for group in self._queue.groups.values()]
        return {"prompts": self.taken, "batches": self._batches, "backlog": json.dumps(under_way + self._waiting)}

    def _count_batches(self, steps: int) -> int:
        """For a new run, or for a checkpoint of 0.2.0, whose backlog had only the groups that had begun."""
        size, begun = self._rollout.prompts_per_step, self.taken + len(self._waiting)
        self._waiting += [{"number": begun + index} for index in range(-len(self._waiting) % size)]
        for entry in self._waiting:
            earlier = entry["number"] // size
            entry["batch"] = [earlier * size, size, earlier + 1]
        return max((self.taken + len(self._waiting)) // size, steps)

    def _start_next(self) -> Group:
        rollout = self._rollout
        if not self._waiting:
            self._batches += 1
            batch = [self.taken + len(self._started), rollout.prompts_per_step, self._batches]
            self._waiting = [{"number": batch[0] + index, "batch": batch} for index in range(rollout.prompts_per_step)]
        entry = self._waiting.pop(0)
        self._started[entry["number"]] = entry
        first, size, ordinal = entry["batch"]
        if entry["batch"] != self._last_batch:
            seeds = (self._seed, _TRAINING, ordinal, 0)
            prompts = self._stream.take(first, size)
            self._last_groups = groups_of(prompts, rollout.samples_per_prompt, rollout.temperature, seeds, first)
            self._last_batch = entry["batch"]
        group = self._last_groups[entry["number"] - first]
        if self._keeps_tokens and entry.get("digest") == self._digest(group):
            _restore(group, entry["episodes"])
        return group

    def _entry(self, group: Group) -> Entry:
        entry = {"number": group.number, "batch": self._started[group.number]["batch"]}
        if not self._keeps_tokens:
            return entry
        episodes = []
        for each in group.episodes:
            each.routing.clear()  # It is not stored, and a resumed run must train as this one does.
            tokens = {"ids": each.completion_ids, "logprobs": each.logprobs, "versions": each.versions}
            episodes.append(tokens | {"stop_reason": each.stop_reason})
        return entry | {"digest": self._digest(group), "episodes": episodes}

    def _digest(self, group: Group) -> int:
        return zlib.crc32(json.dumps([self._settings, group.episodes[0].prompt_ids]).encode())


def _restore(group: Group, episodes: list[dict[str, Any]]) -> None:
    for episode, stored in zip(group.episodes, episodes, strict=True):
        episode.add_sampled(stored["ids"], stored["logprobs"], min(stored["versions"], default=0))
        if len(stored["versions"]) == len(stored["ids"]):  # 0.2.0 kept one for each step, so there the oldest stands.
            episode.versions = stored["versions"]
        episode.stop_reason = stored["stop_reason"]
