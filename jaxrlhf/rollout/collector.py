"""Gathers an online step's collector: takes prompts, samples replies and has them scored."""

import functools
from collections.abc import Callable
from dataclasses import dataclass
from typing import Any

import numpy as np

from jaxrlhf import config
from jaxrlhf.batching.lengths import Lengths
from jaxrlhf.data.examples import Prompt
from jaxrlhf.data.order import Stream
from jaxrlhf.data.stage_data import StageData
from jaxrlhf.hf.pretrained import Pretrained
from jaxrlhf.rewards.combined import CombinedRewards, Scores
from jaxrlhf.rewards.samples import Sample
from jaxrlhf.rollout.engine import Engine, Order, Reply, Waves, sample_seeds
from jaxrlhf.rollout.jax.sampler import JaxEngine, Sampler
from jaxrlhf.rollout.vllm.engine import VLLMEngine
from jaxrlhf.rollout.vllm.probes import PROBE_PROMPTS
from jaxrlhf.runtime.context import Context
from jaxrlhf.stages.rollouts import Rollouts, with_most_signal

_TRAINING, _EVALUATION = 1, 2  # Keeps their seeds apart.


@dataclass(frozen=True)
class _Started:
    prompts: list[Prompt]  # One for each sample.
    each: int
    waves: Callable[[int], Waves]


class Collector:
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
        self.rewards = CombinedRewards(
            settings.rewards,
            context,
            columns=[column for dataset in datasets for column in dataset.column_names],
            prompt_tokens=lengths.longest + max(map(len, reward_prompts)) // 2,
            reply_tokens=rollout.max_new_tokens,
            group_size=rollout.samples_per_prompt,
        )
        self.engine: Engine
        if isinstance(rollout.engine, config.VLLM):
            prompts = [prompt.ids for prompt in self._stream.take(0, PROBE_PROMPTS)]
            self.engine = VLLMEngine(
                actor,
                rollout,
                self.stop_ids,
                context,
                longest_prompt=Lengths.of(datasets).longest,
                probe_prompts=prompts,
            )
        else:
            samples = rollout.prompts_per_step * rollout.samples_per_prompt
            sampler = Sampler(actor.network, rollout, self.stop_ids, context, samples=samples, prompts=lengths)
            self.engine = JaxEngine(actor, sampler)
        self._ahead: _Started | None = None

    def collect(self, step: int, counters: dict[str, Any]) -> tuple[Rollouts, list[Rollouts]]:
        """The rollouts to train on, and every round that was drawn for them."""
        settings, rollout, version = self._settings, self._settings.rollout, step - 1
        limit = 1 + settings.resample_rounds if isinstance(settings, config.GRPO) else 1

        def start(step: int, number: int) -> _Started:
            prompts = self._stream.take(counters["prompts"], rollout.prompts_per_step)
            return self._start(prompts, rollout.samples_per_prompt, (_TRAINING, step, number), version)

        rounds: list[Rollouts] = []
        while True:
            started, self._ahead = self._ahead or start(step, len(rounds)), None
            rounds.append(self._finish(started, version))
            counters["prompts"] += rollout.prompts_per_step
            if len(rounds) == limit:
                break
            with self._meter.phase("reward"):
                if sum(drawn.has_signal().sum() for drawn in rounds) >= rollout.prompts_per_step:
                    break
        # Its prompts are counted only once they are used, so a resumed run asks for this batch again.
        if rollout.max_staleness and step < settings.steps:
            self._ahead = start(step + 1, 0)
        return rounds[0] if len(rounds) == 1 else with_most_signal(rounds), rounds

    def held_out(self, prompts: list[Prompt], part: int, version: int) -> Rollouts:
        """One reply to each prompt, with the same seeds at every evaluation."""
        return self._finish(self._start(prompts, 1, (_EVALUATION, part), version, self._settings.eval_greedy), version)

    def _start(
        self, prompts: list[Prompt], each: int, purpose: tuple[int, ...], version: int, greedy: bool = False
    ) -> _Started:
        repeated = [prompt for prompt in prompts for _ in range(each)]
        seeds = sample_seeds(len(repeated), self._settings.seed, *purpose)
        order = Order([prompt.ids for prompt in repeated], seeds, each, greedy)
        return _Started(repeated, each, self.engine.start(order, version))

    def _finish(self, started: _Started, version: int) -> Rollouts:
        """Scores each wave of replies while the next is generated. The last one's scores are left running."""
        tokenizer = self._actor.folder.tokenizer
        replies: dict[int, Reply] = {}
        samples: dict[int, Sample] = {}
        scorings = []
        with self._meter.phase("generate"):
            for wave in started.waves(version):
                replies |= wave
                samples |= {i: Sample.of(started.prompts[i], r.ids, r.finished, tokenizer) for i, r in wave.items()}
                scorings.append(self.rewards.start([samples[index] for index in wave], started.each))
                if len(replies) < len(started.prompts):
                    with self._meter.phase("reward"):
                        scorings[-1]()
        self._meter.tokens += sum(len(sample.prompt.ids) + len(sample.completion_ids) for sample in samples.values())
        places, arrivals = sorted(replies), np.argsort(list(replies))
        return Rollouts(
            [samples[index] for index in places],
            [replies[index] for index in places],
            started.each,
            self._settings.rollout.max_new_tokens,
            functools.cache(lambda: Scores.joined([scoring() for scoring in scorings]).select(arrivals)),
        )
