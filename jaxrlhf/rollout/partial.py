"""Partial rollouts (`extra_prompts`): a step takes the groups that end first, and the others go on in the next.

"First" is counted in tokens, as if all completions gained one at a time. Whatever the sampler drew past the step's end
is dropped, so the result does not depend on its slots or pages.
"""

import json
import math
import zlib
from collections.abc import Callable, Sequence
from dataclasses import dataclass, replace
from typing import Any

from jaxrlhf import config
from jaxrlhf.data.episode import Episode
from jaxrlhf.data.examples import Prompt
from jaxrlhf.engines.engine import Engine, Request, Result
from jaxrlhf.engines.jax.sampler import Sampler

BACKLOG = "backlog"  # Its name among the counters.
_STORED = ("completion_ids", "logprobs", "versions", "stop_reason")

# From the number of a step's worth of prompts in the stream, to those prompts and their samples' first requests.
Draw = Callable[[int], tuple[list[Prompt], list[Request]]]


@dataclass
class _Group:
    number: int  # Its place in the stream.
    episodes: list[Episode]
    requests: list[Request]  # Each episode's, for what it still lacks.

    def end(self, results: dict[Request, Result]) -> float:
        """The tokens that its slowest episode needs in this step, if that is known."""
        found = [results.get(r) for e, r in zip(self.episodes, self.requests, strict=True) if not e.stop_reason]
        return max((len(result.ids) if result and result.stop_reason else math.inf for result in found), default=0)


class PartialRollouts:
    def __init__(self, rollout: config.Rollout, stop_ids: Sequence[int], engine: Engine, draw: Draw) -> None:
        self._rollout, self._engine, self._draw = rollout, engine, draw
        self._drawn: dict[int, tuple[list[Prompt], list[Request]]] = {}  # The stream is slow to go back.
        # What was sampled under other settings cannot go on.
        self._settings: list[Any] = [rollout.samples_per_prompt, rollout.max_new_tokens, rollout.extra_prompts > 0]
        self._settings += [*stop_ids, *rollout.stop]

    def take(self, counters: dict[str, Any], version: int) -> list[Episode]:
        """One step's groups, each episode with its stop reason. The others are left in the counters."""
        rollout, stored = self._rollout, json.loads(counters.get(BACKLOG, "[]"))
        size, wanted = rollout.prompts_per_step, rollout.prompts_per_step + rollout.extra_prompts
        started = counters["prompts"] + len(stored)
        groups = self._open([*stored[:wanted], *({"number": started + n} for n in range(wanted - len(stored)))])
        overdue = counters["prompts"] + wanted - rollout.age_limit * size  # All before this began too long ago to wait.
        results: dict[Request, Result] = {}

        def first_to_end() -> tuple[list[_Group], float]:
            ends = {group.number: group.end(results) for group in groups}
            ranked = sorted(groups, key=lambda group: (group.number >= overdue, ends[group.number], group.number))
            return ranked[:size], max(ends[group.number] for group in ranked[:size])

        running = {
            r: e for group in groups for e, r in zip(group.episodes, group.requests, strict=True) if not e.stop_reason
        }
        running = running if first_to_end()[1] else {}  # Enough may have ended in earlier steps.
        if running:
            self._engine.submit(list(running), version)
        while math.isinf(tokens := first_to_end()[1]):
            results |= self._engine.poll(version)
        if isinstance(self._engine, Sampler):  # Those that lag may yet end sooner, so they catch up.
            self._engine.cut(int(tokens))
        while len(results) < len(running):
            results |= self._engine.poll(version)
        self._engine.release()

        chosen, tokens = first_to_end()
        for request, episode in running.items():
            result, kept = results[request], int(tokens)
            episode.add_sampled(result.ids[:kept], result.logprobs[:kept], version, result.routing)
            episode.stop_reason = result.stop_reason if len(result.ids) <= kept else None
        numbers = {group.number for group in chosen}
        left = [self._stored(group) for group in groups if group.number not in numbers] + stored[wanted:]
        counters[BACKLOG] = json.dumps(left)  # As text, which costs nothing to copy.
        return [episode for group in groups if group.number in numbers for episode in group.episodes]

    def _open(self, stored: list[dict[str, Any]]) -> list[_Group]:
        size, each, groups = self._rollout.prompts_per_step, self._rollout.samples_per_prompt, []
        blocks = sorted({entry["number"] // size for entry in stored})
        self._drawn = drawn = {block: self._drawn.get(block) or self._draw(block) for block in blocks}
        for entry in stored:
            (prompts, requests), index = drawn[entry["number"] // size], entry["number"] % size
            goes_on = entry.get("digest") == self._digest(prompts[index])
            episodes = [
                Episode(prompts[index], completion_mask=[True] * len(fields.get("completion_ids", ())), **fields)
                for fields in (entry["episodes"] if goes_on else [{}] * each)
            ]
            own = zip(requests[index * each :], episodes, strict=False)
            groups.append(
                _Group(entry["number"], episodes, [replace(r, sampled=tuple(e.completion_ids)) for r, e in own])
            )
        return groups

    def _stored(self, group: _Group) -> dict[str, Any]:
        episodes = [{name: getattr(episode, name) for name in _STORED} for episode in group.episodes]
        return {"number": group.number, "digest": self._digest(group.episodes[0].problem), "episodes": episodes}

    def _digest(self, prompt: Prompt) -> int:
        return zlib.crc32(json.dumps([self._settings, prompt.ids]).encode())


def has_backlog(counters: dict[str, Any]) -> bool:
    return counters.get(BACKLOG, "[]") != "[]"
