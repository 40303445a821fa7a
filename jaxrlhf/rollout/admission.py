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


class Admission:
    """`counters` are those of a checkpoint: the number of prompts taken, and the backlog of those begun."""

    def __init__(
        self,
        settings: config.Online,
        stream: Stream,
        queue: GroupQueue,
        stop_ids: Sequence[int],
        counters: dict[str, Any],
    ) -> None:
        self._rollout = rollout = settings.rollout
        self._seed = settings.seed
        self._stream = stream
        self._queue = queue
        self.close = weakref.finalize(self, queue.close)
        self.taken: int = counters["prompts"]
        self._stored: list[dict[str, Any]] = json.loads(counters.get("backlog", "[]"))  # Not yet under way again.
        self._block: dict[int, Group] = {}  # What is left of the last batch from the stream.
        # Where a clock takes part, a resume cannot repeat the run anyway, and an environment's state is not saved.
        self._keeps_tokens = bool(rollout.groups_ahead) and not queue.follows_a_clock
        # What was sampled under other settings cannot go on.
        self._settings = [rollout.samples_per_prompt, rollout.max_new_tokens, True, *stop_ids, *rollout.stop]

    def take(self, version: int) -> Iterator[list[Group]]:
        """One step's groups, in waves."""
        size = self._rollout.prompts_per_step
        window = size + self._rollout.groups_ahead
        new: list[Group] = []
        for under_way in range(len(self._queue.groups), window):
            new.append(self._group(self._stored.pop(0) if self._stored else {"number": self.taken + under_way}))
        first_not_due = self.taken + window - self._rollout.age_limit * size
        numbers = sorted([*self._queue.groups, *(group.number for group in new)])
        due = {number for number in numbers[:size] if number < first_not_due}
        self.taken += size
        return self._queue.take(size, new, version, due)

    def counters(self) -> dict[str, Any]:
        backlog = [self._entry(group) for group in self._queue.groups.values()] + self._stored
        return {"prompts": self.taken, "backlog": json.dumps(backlog)}  # As text, which costs nothing to copy.

    def _group(self, entry: dict[str, Any]) -> Group:
        rollout, number = self._rollout, entry["number"]
        if number not in self._block:
            size = rollout.prompts_per_step
            first = max(number - (number - self.taken) % size, 0)
            seeds = (self._seed, _TRAINING, first // size + 1, 0)
            prompts = self._stream.take(first, size)
            groups = groups_of(prompts, rollout.samples_per_prompt, rollout.temperature, seeds, first)
            self._block = {group.number: group for group in groups}
        group = self._block.pop(number)
        if self._keeps_tokens and entry.get("digest") == self._digest(group):
            for episode, stored in zip(group.episodes, entry["episodes"], strict=True):
                episode.add_sampled(stored["ids"], stored["logprobs"], stored["versions"][0] if stored["ids"] else 0)
                if len(stored["versions"]) == len(stored["ids"]):  # 0.2.0 kept one for each step, so the oldest stands.
                    episode.versions = stored["versions"]
                episode.stop_reason = stored["stop_reason"]
        return group

    def _entry(self, group: Group) -> dict[str, Any]:
        if not self._keeps_tokens:
            return {"number": group.number}
        episodes = []
        for each in group.episodes:
            each.routing.clear()  # It is not stored, and a resumed run must train as this one does.
            tokens = {"ids": each.completion_ids, "logprobs": each.logprobs, "versions": each.versions}
            episodes.append(tokens | {"stop_reason": each.stop_reason})
        return {"number": group.number, "digest": self._digest(group), "episodes": episodes}

    def _digest(self, group: Group) -> int:
        return zlib.crc32(json.dumps([self._settings, group.episodes[0].prompt_ids]).encode())
