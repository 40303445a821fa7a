"""All the rewards of a run. Each scores the episodes of its own tasks, and an episode's are summed by weight."""

import concurrent.futures
import contextlib
import functools
import itertools
import math
import operator
from collections.abc import Callable, Collection, Iterator, Sequence
from typing import Any, NamedTuple

import jax

from jaxrlhf import config
from jaxrlhf.data.episode import Episode
from jaxrlhf.errors import Interrupted, UserError
from jaxrlhf.rewards.classifier import ClassifierScorer
from jaxrlhf.rewards.functions import FunctionScorer
from jaxrlhf.rewards.judge import JudgeScorer
from jaxrlhf.rewards.keywords import AT_THE_START, TrainerState
from jaxrlhf.rewards.remote import RemoteScorer
from jaxrlhf.rewards.scores import SKIPPED, Score, write_score
from jaxrlhf.rewards.sharing import SharedReward, shared_rewards
from jaxrlhf.rewards.similarity import SimilarityScorer
from jaxrlhf.runtime import hosts, runner, signals
from jaxrlhf.runtime.children import watch_for_children
from jaxrlhf.runtime.context import Context
from jaxrlhf.threads import in_background

_SECONDS_TO_WAIT_AFTER_SIGNAL = 10  # A preempted machine may have only 30 in which to save.
ENVIRONMENT = "environment"  # The name of the reward that an environment gives.
_COUNTS = ("reward/truncated", "skipped_scores", "perf/reward_retries")

_OnDevices = ClassifierScorer | SimilarityScorer
_OnHosts = FunctionScorer | RemoteScorer | JudgeScorer


class ScoredTask(NamedTuple):
    """What rewards need to know of one source."""

    rewards: Sequence[config.Reward]
    columns: Collection[str]
    prompt_tokens: int
    completion_tokens: int
    reward_name: str | None = None  # Of the reward that its environment or agent gives.


class CombinedRewards:
    """Models score on the devices, with all hosts. Functions and services score in threads, on each host's share."""

    def __init__(
        self, tasks: Sequence[ScoredTask], context: Context, group_size: int, *, is_legacy: bool = False
    ) -> None:
        reserved = [task.reward_name for task in tasks if task.reward_name]
        self._shared = {each.title: each for each in shared_rewards([task.rewards for task in tasks], reserved)}
        self.weights: list[dict[str, float]] = []  # For each task, by name.
        for number, task in enumerate(tasks):
            weights = {each.name: each.weights[number] for each in self._shared.values() if number in each.weights}
            if task.reward_name:
                weights[task.reward_name] = 1.0
            self.weights.append(weights)
        self.names = list(dict.fromkeys(itertools.chain(*self.weights)))
        self._on_devices: dict[str, _OnDevices] = {}
        self._on_hosts: dict[str, _OnHosts] = {}
        for title, reward in self._shared.items():
            scorer = _make_scorer(reward, tasks, context, group_size, is_legacy)
            if isinstance(scorer, _OnDevices):
                self._on_devices[title] = scorer
            else:
                self._on_hosts[title] = scorer
        self._retries_counted = 0
        self._counts = dict.fromkeys(_COUNTS, 0)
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
        by_host = _groups_by_host(episodes, group_size)
        sound = [episode for groups in by_host for group in groups for episode in group]
        has_had_children = watch_for_children()

        def score_own(title: str) -> list[Score]:
            groups = [self._scored_by(title, group) for group in by_host[jax.process_index()]]
            scores: list[Score] = []
            # Failed episodes leave some groups smaller, and a scorer takes groups of one size at a time.
            for size, adjacent in itertools.groupby(filter(None, groups), len):
                scores += self._on_hosts[title].score(list(itertools.chain(*adjacent)), size, state)
            return scores

        calls = {title: in_background(functools.partial(score_own, title)) for title in self._on_hosts}

        @functools.cache
        def finish() -> None:
            found: dict[str, list[Score]] = {title: [] for title in self._shared}
            for title, scorer in self._on_devices.items():
                own = self._scored_by(title, sound)
                if own:
                    found[title] = scorer.score(own).tolist()
                    if isinstance(scorer, ClassifierScorer):
                        self._counts["reward/truncated"] += scorer.truncated
            shares = hosts.gather_results(lambda: self._wait_for(calls, has_had_children))
            for title in calls:
                found[title] = [score for share, _ in shares for score in share[title]]
            self._counts["skipped_scores"] += sum(scores.count(SKIPPED) for scores in found.values())
            self._counts["perf/reward_retries"] += sum(retries for _, retries in shares)
            # Each reward has a score for each episode of its own tasks, in the order of `sound`.
            unread = [(self._shared[title], iter(scores)) for title, scores in found.items()]
            for episode in sound:
                self._write(episode, {each.name: next(rest) for each, rest in unread if episode.task in each.weights})

        if not (episodes and self.names):
            return lambda: None
        return finish

    def take_metrics(self) -> dict[str, float]:
        """Counts since the last call."""
        counts, self._counts = self._counts, dict.fromkeys(_COUNTS, 0)
        return dict(counts)

    def _scored_by(self, title: str, episodes: list[Episode]) -> list[Episode]:
        return [episode for episode in episodes if episode.task in self._shared[title].weights]

    def _write(self, episode: Episode, scores: dict[str, Score]) -> None:
        for name, score in scores.items():
            write_score(episode, name, score)
        # A reward that gives no score adds nothing, but a failure must not pass for a 0.
        weights = self.weights[episode.task]
        counted = {name: weight * episode.rewards.get(name, math.nan) for name, weight in weights.items() if weight}
        terms = [term for term in counted.values() if not math.isnan(term)]
        if terms and not any(scores.get(name) == SKIPPED for name in counted):
            episode.reward = functools.reduce(operator.add, terms)  # `sum` rounds differently from Python 3.12 on.

    def _wait_for(
        self, calls: dict[str, concurrent.futures.Future], has_had_children: Callable[[], bool]
    ) -> tuple[dict[str, Any], int]:
        """This host's scores and its number of retries, unless a request to stop may have spoilt them."""
        pending = set(calls.values())
        has_failed = False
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
        all_retries = sum(scorer.retries for scorer in self._on_hosts.values())
        new_retries = all_retries - self._retries_counted
        self._retries_counted = all_retries
        return results, new_retries


def _groups_by_host(episodes: Sequence[Episode], group_size: int) -> list[list[list[Episode]]]:
    """For each host, the groups that it scores, without their failed episodes.

    A group stays whole, as a function may compare its completions. If it has environments, it goes to their host.
    """
    by_host: list[list[list[Episode]]] = [[] for _ in range(hosts.count())]
    for start in range(0, len(episodes), group_size):
        host = episodes[start].host
        if host is None:
            host = start * hosts.count() // len(episodes)
        group = episodes[start : start + group_size]
        by_host[host].append([episode for episode in group if episode.stop_reason != "error"])
    return by_host


def _make_scorer(
    reward: SharedReward, tasks: Sequence[ScoredTask], context: Context, group_size: int, is_legacy: bool
) -> _OnDevices | _OnHosts:
    """The reward's scorer, for the columns and the lengths of the tasks that it scores."""
    own = [tasks[number] for number in reward.weights]
    title = reward.title
    options = reward.options
    columns = [column for task in own for column in task.columns]
    if isinstance(options, config.RewardModel):
        tokens = max(task.prompt_tokens + task.completion_tokens for task in own)
        scorer = ClassifierScorer(title, options, context, ClassifierScorer.ample_tokens(tokens), group_size)
        scorer.require_room(tokens)
        return scorer
    if isinstance(options, config.SimilarityReward):
        ample_tokens = 2 * max(task.completion_tokens for task in own) + 32
        return SimilarityScorer(title, options, context, ample_tokens, columns)
    if isinstance(options, config.RewardFunction):
        return FunctionScorer(title, options, columns)
    if isinstance(options, config.RemoteReward):
        return RemoteScorer(title, options)
    if isinstance(options, config.JudgeReward):
        return JudgeScorer(title, options, columns, is_legacy=is_legacy)
    raise UserError("config.Reward is only a base class. Use RewardModel or RewardFunction, for example.")
