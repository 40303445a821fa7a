"""Gathers an online step's experience: takes prompts, samples replies and has them scored."""

import functools
from collections.abc import Callable, Sequence
from dataclasses import dataclass
from typing import Any

import numpy as np

from jaxrlhf import config
from jaxrlhf.data.examples import Prompt
from jaxrlhf.data.order import Stream
from jaxrlhf.data.packing import BatchShape, Packed, Query, consecutive, pack
from jaxrlhf.data.stage_data import StageData
from jaxrlhf.hf.pretrained import Pretrained
from jaxrlhf.rewards.panel import Panel, Scores
from jaxrlhf.rewards.samples import Sample
from jaxrlhf.rollout.replies import Reply, sample_seeds
from jaxrlhf.rollout.sampler import Sampler
from jaxrlhf.runtime.context import Context

_TRAINING, _EVALUATION = 1, 2  # Keeps their seeds apart.


@dataclass(frozen=True)
class Rollouts:
    """Replies, those to one prompt in a row. Arrays are [samples, max_new_tokens] grids, or [samples]."""

    samples: list[Sample]
    replies: list[Reply]
    group_size: int
    max_new_tokens: int
    scores: Callable[[], Scores]  # Waits until the scores are in.

    @functools.cached_property
    def lengths(self) -> np.ndarray:
        return np.array([len(reply.ids) for reply in self.replies])

    @functools.cached_property
    def finished(self) -> np.ndarray:
        return np.array([reply.finished for reply in self.replies])

    @functools.cached_property
    def mask(self) -> np.ndarray:
        return np.arange(self.max_new_tokens) < self.lengths[:, None]

    @functools.cached_property
    def is_last(self) -> np.ndarray:
        return np.arange(self.max_new_tokens) == self.lengths[:, None] - 1

    @functools.cached_property
    def sampler_logprobs(self) -> np.ndarray:
        grid = np.zeros(self.mask.shape, np.float32)
        grid[self.mask] = np.concatenate([reply.logprobs for reply in self.replies])
        return grid

    def pack(self, shape: BatchShape, chosen: np.ndarray | None = None) -> Packed:
        """All samples, or the chosen ones. A group's share their prompt."""
        groups: Sequence[Any] = consecutive(len(self.samples), self.group_size)
        if chosen is not None:
            groups = [kept for group in groups if (kept := [index for index in group if chosen[index]])]
        return pack(self._queries, groups, shape, width=self.max_new_tokens)

    @functools.cached_property
    def _queries(self) -> list[Query]:
        """Made from the ids as they were sampled: text never turns back into the tokens that are trained on."""
        return [
            Query(np.array(prompt + reply[:-1]), np.arange(len(reply)) + len(prompt) - 1, np.array(reply))
            for prompt, reply in ((sample.prompt.ids, sample.completion_ids) for sample in self.samples)
        ]

    def has_signal(self) -> np.ndarray:
        """For each group, whether its rewards differ."""
        groups = self.scores().total.reshape(-1, self.group_size)
        return np.fmax.reduce(groups, axis=1) > np.fmin.reduce(groups, axis=1)


class Experience:
    def __init__(self, settings: config.Online, actor: Pretrained, data: StageData, context: Context) -> None:
        self._settings, self._actor, self._meter = settings, actor, context.meter
        rollout, folder = settings.rollout, actor.folder
        self.stop_ids = folder.stop_ids() if rollout.stop_token_ids is None else list(rollout.stop_token_ids)
        folder.tokenizer.check_ids(self.stop_ids, folder.vocab_size)
        weights, names = zip(*((source.weight, source.path) for source in settings.data), strict=True)
        self._stream = Stream(data.train, weights, seed=settings.seed, mixing=settings.mixing, names=names)
        datasets = [*data.train, *data.held_out]
        lengths = context.lengths(datasets, rollout.max_prompt_tokens)
        reward_prompts = [source.reward_prompt or "" for source in (*settings.data, *settings.eval_data)]
        self.panel = Panel(
            settings.rewards,
            context,
            columns=[column for dataset in datasets for column in dataset.column_names],
            prompt_tokens=lengths.longest + max(map(len, reward_prompts)) // 2,
            reply_tokens=rollout.max_new_tokens,
            group_size=rollout.samples_per_prompt,
        )
        samples = rollout.prompts_per_step * rollout.samples_per_prompt
        self.sampler = Sampler(actor.network, rollout, self.stop_ids, context, samples=samples, prompts=lengths)

    def collect(self, step: int, counters: dict[str, Any]) -> tuple[Rollouts, list[Rollouts]]:
        """The rollouts to train on, and every round that was drawn for them."""
        rollout = self._settings.rollout
        limit = 1 + self._settings.resample_rounds if isinstance(self._settings, config.GRPO) else 1
        rounds: list[Rollouts] = []
        while True:
            prompts = self._stream.take(counters["prompts"], rollout.prompts_per_step)
            counters["prompts"] += len(prompts)
            rounds.append(self._sample(prompts, rollout.samples_per_prompt, (_TRAINING, step, len(rounds))))
            if len(rounds) == limit:
                break
            with self._meter.phase("reward"):
                if sum(drawn.has_signal().sum() for drawn in rounds) >= rollout.prompts_per_step:
                    break
        return rounds[0] if len(rounds) == 1 else _with_most_signal(rounds), rounds

    def held_out(self, prompts: list[Prompt], part: int) -> Rollouts:
        """One reply to each prompt, with the same seeds at every evaluation."""
        return self._sample(prompts, 1, (_EVALUATION, part), greedy=self._settings.eval_greedy)

    def _sample(self, prompts: list[Prompt], each: int, purpose: tuple[int, ...], greedy: bool = False) -> Rollouts:
        repeated = [prompt for prompt in prompts for _ in range(each)]
        seeds = sample_seeds(len(repeated), self._settings.seed, *purpose)
        with self._meter.phase("generate"):
            replies = self.sampler.generate(self._actor.weights, [p.ids for p in repeated], seeds, greedy=greedy)
        tokenizer = self._actor.folder.tokenizer
        samples = [
            Sample.of(prompt, reply.ids, reply.finished, tokenizer)
            for prompt, reply in zip(repeated, replies, strict=True)
        ]
        self._meter.tokens += sum(len(sample.prompt.ids) + len(sample.completion_ids) for sample in samples)
        return Rollouts(samples, replies, each, self._settings.rollout.max_new_tokens, self.panel.start(samples, each))

    def describe(self, rollouts: Rollouts) -> list[dict[str, Any]]:
        """A line for each sample, as the run folder keeps it."""
        scores = rollouts.scores()
        return [
            {
                "prompt": sample.prompt.content,
                "completion": sample.completion,
                "prompt_ids": sample.prompt.ids,
                "completion_ids": reply.ids,
                "logprobs": reply.logprobs,
                "reward": scores.total[index],
                "rewards": {name: values[index] for name, values in scores.by_name.items()},
                "finished": reply.finished,
            }
            for index, (sample, reply) in enumerate(zip(rollouts.samples, rollouts.replies, strict=True))
        ]


def _with_most_signal(rounds: list[Rollouts]) -> Rollouts:
    """One round's worth of groups: the first whose rewards differ, and others only if those are too few."""
    first = rounds[0]
    groups = np.argsort(~np.concatenate([drawn.has_signal() for drawn in rounds]), kind="stable")
    chosen = (groups[:, None] * first.group_size + np.arange(first.group_size)).ravel()[: len(first.samples)]
    samples = [sample for drawn in rounds for sample in drawn.samples]
    replies = [reply for drawn in rounds for reply in drawn.replies]
    scores = Scores.joined([drawn.scores() for drawn in rounds]).select(chosen)
    return Rollouts(
        [samples[i] for i in chosen],
        [replies[i] for i in chosen],
        first.group_size,
        first.max_new_tokens,
        lambda: scores,
    )
