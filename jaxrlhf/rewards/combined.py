"""All the rewards of a run, summed by weight."""

import collections
import concurrent.futures
import contextlib
import dataclasses
import functools
import re
from collections.abc import Callable, Collection, Iterator, Sequence
from dataclasses import dataclass
from typing import Any

import numpy as np

from jaxrlhf import config
from jaxrlhf.batching.packing import consecutive
from jaxrlhf.errors import Interrupted, UserError
from jaxrlhf.rewards.classifier import ClassifierScorer
from jaxrlhf.rewards.functions import FunctionScorer
from jaxrlhf.rewards.remote import RemoteScorer
from jaxrlhf.rewards.samples import Sample
from jaxrlhf.rewards.scores import SKIPPED
from jaxrlhf.rewards.similarity import SimilarityScorer
from jaxrlhf.rewards.watchdog import watchdog
from jaxrlhf.runtime import hosts, signals
from jaxrlhf.runtime.children import watch_for_children
from jaxrlhf.runtime.context import Context
from jaxrlhf.threads import in_background
from jaxrlhf.tracking.names import REWARD_STATISTICS

_SECONDS_TO_WAIT_AFTER_SIGNAL = 10  # A preempted machine may have only 30 in which to save.


@dataclass(frozen=True)
class Scores:
    """Arrays with a value for each sample. NaN stands for no score."""

    total: np.ndarray
    by_name: dict[str, np.ndarray]
    truncated: int = 0  # Inputs that were too long for a reward model.
    skipped: int = 0  # Scores that are missing because a function or a service has failed.
    retries: int = 0

    @classmethod
    def joined(cls, parts: Sequence["Scores"]) -> "Scores":
        by_name = {name: np.concatenate([part.by_name[name] for part in parts]) for name in parts[0].by_name}
        counts = (sum(getattr(part, name) for part in parts) for name in ("truncated", "skipped", "retries"))
        return cls(np.concatenate([part.total for part in parts]), by_name, *counts)

    def select(self, indices: np.ndarray) -> "Scores":
        by_name = {name: values[indices] for name, values in self.by_name.items()}
        return dataclasses.replace(self, total=self.total[indices], by_name=by_name)


class CombinedRewards:
    """Models score on the devices, with all hosts. Functions and services score in threads, on each host's share."""

    def __init__(
        self,
        rewards: Sequence[config.Reward],
        context: Context,
        *,
        columns: Collection[str],
        prompt_tokens: int,
        reply_tokens: int,
        group_size: int,
    ) -> None:
        self._weights = dict(zip(_names(rewards), (reward.weight for reward in rewards), strict=True))
        if not any(self._weights.values()):
            raise UserError("Every reward has weight 0, so there is nothing to learn from.")
        self._on_devices: dict[str, ClassifierScorer | SimilarityScorer] = {}
        self._on_hosts: dict[str, FunctionScorer | RemoteScorer] = {}
        for name, reward in zip(self._weights, rewards, strict=True):
            if isinstance(reward, config.RewardModel):
                ample = ClassifierScorer.ample_tokens(prompt_tokens + reply_tokens)
                self._on_devices[name] = ClassifierScorer(name, reward, context, ample, group_size)
            elif isinstance(reward, config.SimilarityReward):
                self._on_devices[name] = SimilarityScorer(name, reward, context, 2 * reply_tokens + 32, columns)
            elif isinstance(reward, config.RewardFunction):
                self._on_hosts[name] = FunctionScorer(name, reward, columns)
            elif isinstance(reward, config.RemoteReward):
                self._on_hosts[name] = RemoteScorer(name, reward)
            else:
                raise UserError("config.Reward is only a base class. Use RewardModel or RewardFunction, for example.")
        self._retries_counted = 0
        self.models = [scorer.model for scorer in self._on_devices.values()]
        self.programs = [program for scorer in self._on_devices.values() for program in scorer.programs]

    @contextlib.contextmanager
    def running(self) -> Iterator[None]:
        functions = [scorer for scorer in self._on_hosts.values() if isinstance(scorer, FunctionScorer)]
        with contextlib.ExitStack() as stack:
            if not all(scorer.options.isolate for scorer in functions):
                stack.enter_context(watchdog.running())
            for scorer in functions:
                stack.enter_context(scorer.running())
            yield

    def start(self, samples: Sequence[Sample], group_size: int = 1) -> Callable[[], Scores]:
        """Sets the functions and services going. The function that it gives runs the models and waits for the rest."""
        groups = consecutive(len(samples), group_size)  # A function may compare the replies to one prompt.
        own = [samples[index] for group in groups[hosts.own_share(len(groups))] for index in group]
        has_had_children = watch_for_children()
        calls = {
            name: in_background(functools.partial(scorer.score, own, group_size) if own else list)
            for name, scorer in self._on_hosts.items()
        }

        @functools.cache
        def finish() -> Scores:
            found = {name: scorer.score(samples) for name, scorer in self._on_devices.items()}
            shares = hosts.gather_results(lambda: self._wait_for(calls, has_had_children))
            given = {name: [score for share, _ in shares for score in share[name]] for name in calls}
            found |= {name: np.array([None if s == SKIPPED else s for s in given[name]], float) for name in calls}
            # A reward that gives no score adds nothing. A sample that no reward scores has no total.
            weighted = np.array([weight * found[name] for name, weight in self._weights.items() if weight])
            total = np.where(np.isnan(weighted).all(0), np.nan, np.nansum(weighted, 0))
            for name in (name for name in calls if self._weights[name]):  # A failure must not pass for a 0.
                total[[score == SKIPPED for score in given[name]]] = np.nan
            return Scores(
                total,
                {name: found[name] for name in self._weights},
                truncated=sum(s.truncated for s in self._on_devices.values() if isinstance(s, ClassifierScorer)),
                skipped=sum(scores.count(SKIPPED) for scores in given.values()),
                retries=sum(retries for _, retries in shares),
            )

        return finish

    def _wait_for(
        self, calls: dict[str, concurrent.futures.Future], has_had_children: Callable[[], bool]
    ) -> tuple[dict[str, Any], int]:
        """This host's scores and its number of retries, unless a request to stop may have spoilt them."""
        pending, has_failed = set(calls.values()), False
        while pending and not has_failed:
            if signals.seconds_since_signal() > _SECONDS_TO_WAIT_AFTER_SIGNAL and any(not c.done() for c in pending):
                raise Interrupted("The rewards were not waited for.")
            done, pending = concurrent.futures.wait(pending, 0.2, concurrent.futures.FIRST_EXCEPTION)
            has_failed = any(call.exception() for call in done)
        if calls and signals.stop_requested():
            if has_failed or any(SKIPPED in call.result() for call in calls.values()):
                raise Interrupted("A reward failed while the run was stopping.")
            if has_had_children():  # Ctrl-C goes to all of a terminal's processes.
                raise Interrupted("The last scores are not used, as the signal may have ended a reward's subprocess.")
        results = {name: call.result() for name, call in calls.items() if call not in pending}
        retries = sum(scorer.retries for scorer in self._on_hosts.values())
        retries, self._retries_counted = retries - self._retries_counted, retries
        return results, retries


def _names(rewards: Sequence[config.Reward]) -> list[str]:
    given = collections.Counter(reward.name for reward in rewards if reward.name)
    if taken := [name for name, count in given.items() if count > 1 or name in REWARD_STATISTICS]:
        raise UserError(f"The metric reward/{taken[0]} is taken. Give each reward a name of its own.")
    names: list[str] = []
    for reward in rewards:
        name = base = reward.name or _default_name(reward)
        number = 1
        while not reward.name and name in (*names, *given, *REWARD_STATISTICS):
            name = f"{base}_{(number := number + 1)}"
        names.append(name)
    return names


def _default_name(reward: config.Reward) -> str:
    if isinstance(reward, config.RewardFunction):
        fn = reward.fn.func if isinstance(reward.fn, functools.partial) else reward.fn
        name = getattr(fn, "__name__", type(fn).__name__).replace("<lambda>", "function")
        return re.sub(r"(?<=[a-z])(?=[A-Z])", "_", name).lower()
    return type(reward).__name__.replace("Reward", "").lower()
