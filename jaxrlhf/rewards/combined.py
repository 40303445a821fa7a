"""All the rewards of a run, summed by weight."""

import collections
import concurrent.futures
import contextlib
import functools
import itertools
import math
import operator
import re
from collections.abc import Callable, Collection, Iterator, Sequence
from typing import Any

import jax

from jaxrlhf import config
from jaxrlhf.data.episode import Episode
from jaxrlhf.errors import Interrupted, UserError
from jaxrlhf.rewards.classifier import ClassifierScorer
from jaxrlhf.rewards.functions import FunctionScorer
from jaxrlhf.rewards.judge import JudgeScorer
from jaxrlhf.rewards.keywords import AT_THE_START, TrainerState
from jaxrlhf.rewards.remote import RemoteScorer
from jaxrlhf.rewards.scores import SKIPPED, Score, in_detail
from jaxrlhf.rewards.similarity import SimilarityScorer
from jaxrlhf.runtime import hosts, runner, signals
from jaxrlhf.runtime.children import watch_for_children
from jaxrlhf.runtime.context import Context
from jaxrlhf.threads import in_background
from jaxrlhf.tracking.names import REWARD_STATISTICS
from jaxrlhf.user_code import function_name

_SECONDS_TO_WAIT_AFTER_SIGNAL = 10  # A preempted machine may have only 30 in which to save.
ENVIRONMENT = "environment"  # The name of the reward that an episode brings along.
_COUNTS = ("reward/truncated", "skipped_scores", "perf/reward_retries")


class CombinedRewards:
    """Models score on the devices, with all hosts. Functions and services score in threads, on each host's share."""

    def __init__(
        self,
        rewards: Sequence[config.Reward],
        context: Context,
        *,
        columns: Collection[str],
        prompt_tokens: int,
        completion_tokens: int,
        group_size: int,
        from_environment: bool = False,
        is_legacy: bool = False,
    ) -> None:
        self._names = _names(rewards, [*REWARD_STATISTICS, *[ENVIRONMENT] * from_environment])
        self.weights = dict(zip(self._names, (reward.weight for reward in rewards), strict=True))
        self.weights |= {ENVIRONMENT: 1.0} if from_environment else {}
        self._on_devices: dict[str, ClassifierScorer | SimilarityScorer] = {}
        self._on_hosts: dict[str, FunctionScorer | RemoteScorer | JudgeScorer] = {}
        for name, reward in zip(self._names, rewards, strict=True):
            if isinstance(reward, config.RewardModel):
                ample = ClassifierScorer.ample_tokens(prompt_tokens + completion_tokens)
                scorer = ClassifierScorer(name, reward, context, ample, group_size)
                scorer.require_room(prompt_tokens + completion_tokens)
                self._on_devices[name] = scorer
            elif isinstance(reward, config.SimilarityReward):
                self._on_devices[name] = SimilarityScorer(name, reward, context, 2 * completion_tokens + 32, columns)
            elif isinstance(reward, config.RewardFunction):
                self._on_hosts[name] = FunctionScorer(name, reward, columns)
            elif isinstance(reward, config.RemoteReward):
                self._on_hosts[name] = RemoteScorer(name, reward)
            elif isinstance(reward, config.JudgeReward):
                self._on_hosts[name] = JudgeScorer(name, reward, columns, is_legacy=is_legacy)
            else:
                raise UserError("config.Reward is only a base class. Use RewardModel or RewardFunction, for example.")
        self._retries_counted, self._counts = 0, dict.fromkeys(_COUNTS, 0)
        self.models = [scorer.model for scorer in self._on_devices.values()]
        self.programs = [program for scorer in self._on_devices.values() for program in scorer.programs]

    @contextlib.contextmanager
    def running(self) -> Iterator[None]:
        functions = [scorer for scorer in self._on_hosts.values() if isinstance(scorer, FunctionScorer)]
        with contextlib.ExitStack() as stack:
            for scorer in functions:
                stack.enter_context(scorer.running())
            yield

    def start(
        self, episodes: Sequence[Episode], group_size: int = 1, state: TrainerState = AT_THE_START
    ) -> Callable[[], None]:
        """Sets the functions and services going.

        The function that it gives runs the models, waits for the rest, and writes the rewards into the episodes.
        """
        # A function may compare the completions of one prompt. It runs where their environments are.
        by_host: list[list[list[Episode]]] = [[] for _ in range(hosts.count())]
        for start in range(0, len(episodes), group_size):
            host = episodes[start].host
            group = [episode for episode in episodes[start : start + group_size] if episode.stop_reason != "error"]
            by_host[start * hosts.count() // len(episodes) if host is None else host].append(group)
        sound = [episode for groups in by_host for group in groups for episode in group]
        has_had_children = watch_for_children()

        def score_own(scorer: FunctionScorer | RemoteScorer | JudgeScorer) -> list[Score]:
            own = by_host[jax.process_index()]
            runs = ((size, list(itertools.chain(*run))) for size, run in itertools.groupby(own, len))
            return [score for size, run in runs if size for score in scorer.score(run, size, state)]

        calls = {name: in_background(functools.partial(score_own, scorer)) for name, scorer in self._on_hosts.items()}

        @functools.cache
        def finish() -> None:
            found: dict[str, list[Score]] = {}
            for name, scorer in self._on_devices.items() if sound else ():
                found[name] = scorer.score(sound).tolist()
                self._counts["reward/truncated"] += scorer.truncated if isinstance(scorer, ClassifierScorer) else 0
            shares = hosts.gather_results(lambda: self._wait_for(calls, has_had_children))
            found |= {name: [score for share, _ in shares for score in share[name]] for name in calls}
            self._counts["skipped_scores"] += sum(scores.count(SKIPPED) for scores in found.values())
            self._counts["perf/reward_retries"] += sum(retries for _, retries in shares)
            for index, episode in enumerate(sound):
                self._write(episode, {name: found[name][index] for name in self._names})

        return finish if episodes and self.weights else lambda: None

    def take_metrics(self) -> dict[str, float]:
        """Counts since the last call."""
        counts, self._counts = self._counts, dict.fromkeys(_COUNTS, 0)
        return dict(counts)

    def _write(self, episode: Episode, scores: dict[str, Score]) -> None:
        for name, score in scores.items():
            found = in_detail(score)
            named = {name: found["value"]} | {f"{name}/{part}": value for part, value in found["parts"].items()}
            episode.rewards |= {key: math.nan if value is None else value for key, value in named.items()}
            episode.extra |= {f"{name}/{key}": value for key, value in found["extra"].items()}
        # A reward that gives no score adds nothing, but a failure must not pass for a 0.
        counted = {
            name: weight * episode.rewards.get(name, math.nan) for name, weight in self.weights.items() if weight
        }
        terms = [term for term in counted.values() if not math.isnan(term)]
        if terms and not any(scores.get(name) == SKIPPED for name in counted):
            episode.reward = functools.reduce(operator.add, terms)  # `sum` rounds otherwise from Python 3.12 on.

    def _wait_for(
        self, calls: dict[str, concurrent.futures.Future], has_had_children: Callable[[], bool]
    ) -> tuple[dict[str, Any], int]:
        """This host's scores and its number of retries, unless a request to stop may have spoilt them."""
        pending, has_failed = set(calls.values()), False
        while pending and not has_failed:
            if signals.seconds_since_signal() > _SECONDS_TO_WAIT_AFTER_SIGNAL and any(not c.done() for c in pending):
                raise Interrupted("The rewards were not waited for.")
            done, pending = runner.wait(pending, until=concurrent.futures.FIRST_EXCEPTION)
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


def _names(rewards: Sequence[config.Reward], reserved: Sequence[str]) -> list[str]:
    given = collections.Counter(reward.name for reward in rewards if reward.name)
    if taken := [name for name, count in given.items() if count > 1 or name in reserved]:
        raise UserError(f"The metric reward/{taken[0]} is taken. Give each reward a name of its own.")
    names: list[str] = []
    for reward in rewards:
        name = base = reward.name or _default_name(reward)
        number = 1
        while not reward.name and name in (*names, *given, *reserved):
            name = f"{base}_{(number := number + 1)}"
        names.append(name)
    return names


def _default_name(reward: config.Reward) -> str:
    if isinstance(reward, config.RewardFunction):
        name = function_name(reward.fn).replace("<lambda>", "function")
        return re.sub(r"(?<=[a-z])(?=[A-Z])", "_", name).lower()
    return type(reward).__name__.replace("Reward", "").lower()
