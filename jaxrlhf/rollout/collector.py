"""Gathers an online step's episodes: takes prompts, has an engine complete them, and has them scored."""

import contextlib
import time
from collections.abc import Callable, Iterator, Sequence
from typing import Any

from jaxrlhf import config
from jaxrlhf.batching.lengths import Lengths
from jaxrlhf.batching.packing import consecutive
from jaxrlhf.batching.shapes import BatchShape
from jaxrlhf.data.episode import Episode
from jaxrlhf.data.examples import Prompt
from jaxrlhf.data.order import Stream
from jaxrlhf.data.stage_data import StageData
from jaxrlhf.engines.engine import Engine, Request, seeded_requests
from jaxrlhf.engines.jax.sampler import Sampler
from jaxrlhf.engines.vllm.engine import VLLMEngine
from jaxrlhf.engines.vllm.probes import PROBE_PROMPTS
from jaxrlhf.hf.pretrained import Pretrained
from jaxrlhf.rewards.combined import CombinedRewards
from jaxrlhf.rewards.keywords import TrainerState
from jaxrlhf.rollout.batch import EpisodeBatch
from jaxrlhf.rollout.conversations import Conversations, SingleTurn
from jaxrlhf.rollout.environments import Environments
from jaxrlhf.rollout.partial import PartialRollouts, has_backlog
from jaxrlhf.runtime.context import Context

_TRAINING, _EVALUATION = 1, 2  # Keeps their seeds apart.
_PATIENCE = 0.05  # Of a poll's time. Quick tools are waited for so long, or their episodes would miss the next call.


class Collector:
    def __init__(
        self,
        settings: config.Online,
        actor: Pretrained,
        stop_ids: Sequence[int],
        data: StageData,
        lengths: Lengths,
        shape: BatchShape,
        environments: Environments | None,
        context: Context,
    ) -> None:
        self._settings, self._shape, self._meter, self._environments = settings, shape, context.meter, environments
        rollout, folder = settings.rollout, actor.folder
        self._tokenizer, self._rows = folder.tokenizer, sum(map(len, data.train))
        self.stop_ids = list(stop_ids)
        folder.tokenizer.check_ids(self.stop_ids, folder.vocab_size)
        columns = [column for dataset in (*data.train, *data.held_out) for column in dataset.column_names]
        self._answers: SingleTurn | Conversations = SingleTurn(folder.tokenizer, self.stop_ids)
        if environments:
            environments.require_columns(columns)
            self._answers = Conversations(rollout, environments, folder, self.stop_ids, lengths.longest)
            self.stop_ids = self._answers.stop_ids
        self.stream = Stream.of(settings.data, data.train, seed=settings.seed, mixing=settings.mixing)
        reward_prompts = [source.reward_prompt or "" for source in (*settings.data, *settings.eval_data)]
        self.rewards = CombinedRewards(
            settings.rewards,
            context,
            columns=columns + ["environments"] * rollout.has_environment,
            prompt_tokens=lengths.longest + max(map(len, reward_prompts)) // 2,
            completion_tokens=rollout.episode_tokens,
            group_size=rollout.samples_per_prompt,
            from_environment=bool(environments and environments.give_rewards),
            is_legacy=data.is_legacy,
        )
        self.engine: Engine
        if isinstance(rollout.engine, config.VLLM):
            probes = [prompt.ids for prompt in self.stream.take(0, PROBE_PROMPTS)]
            self.engine = VLLMEngine(
                actor, rollout, self.stop_ids, context, longest_prompt=lengths.longest, probe_prompts=probes
            )
        else:
            samples = rollout.prompts_per_step * rollout.samples_per_prompt
            self.engine = Sampler(actor, rollout, self.stop_ids, context, samples=samples, prompts=lengths)
        self._running: dict[Request, Episode] = {}
        self._ahead: list[Episode] = []
        self._partial = PartialRollouts(rollout, self.stop_ids, self.engine, self._draw)

    @contextlib.contextmanager
    def running(self) -> Iterator[None]:
        environments = self._environments.running() if self._environments else contextlib.nullcontext()
        with self.engine.running(), self.rewards.running(), environments:
            yield

    def collect(self, step: int, counters: dict[str, Any]) -> tuple[EpisodeBatch, EpisodeBatch]:
        """The episodes to train on, and all that were drawn for them. Functions and services may still be scoring."""
        settings, rollout, version = self._settings, self._settings.rollout, step - 1
        size = rollout.prompts_per_step
        rounds = 1 + settings.resample_rounds if isinstance(settings, config.GRPO) else 1

        def start(step: int, number: int) -> list[Episode]:
            prompts = self.stream.take(counters["prompts"], size)
            purpose = (_TRAINING, step, number)
            return self._start(prompts, rollout.samples_per_prompt, rollout.temperature, purpose, version)

        earlier: list[Episode] = []
        if isinstance(self.engine, Sampler):
            self.engine.take_metrics()  # Those of an evaluation, which a resumed run would not have.
        for number in range(rounds):
            if rollout.extra_prompts or has_backlog(counters):
                with self._meter.phase("generate"):
                    episodes = self._partial.take(counters, version)
                    for episode in episodes:
                        episode.end(episode.stop_reason, self._tokenizer, self.stop_ids)
            else:
                episodes, self._ahead = self._ahead or start(step, number), []
            wait = self._finish(episodes, rollout.samples_per_prompt, self._state(step, version))
            drawn = self._batch(earlier := earlier + episodes, rollout.samples_per_prompt, wait)
            counters["prompts"] += size
            with self._meter.phase("reward"):
                if number + 1 == rounds or drawn.has_signal().sum() >= size:
                    break
        # Its prompts are counted only once they are used, so a resumed run asks for this batch again.
        if rollout.max_staleness and step < settings.total_steps and not has_backlog(counters):
            self._ahead = start(step + 1, 0)
        return drawn.with_most_signal(size) if number else drawn, drawn

    def held_out(self, prompts: list[Prompt], part: int, version: int) -> EpisodeBatch:
        """With the same seeds at every evaluation."""
        samples, temperature = self._settings.eval_samples, self._settings.held_out_temperature
        episodes = self._start(prompts, samples, temperature, (_EVALUATION, part), version)
        return self._batch(episodes, samples, self._finish(episodes, samples, self._state(version, version)))

    def _draw(self, block: int) -> tuple[list[Prompt], list[Request]]:
        """What the step after `block` others would start without `extra_prompts`."""
        rollout = self._settings.rollout
        prompts = self.stream.take(block * rollout.prompts_per_step, rollout.prompts_per_step)
        ids = [prompt.ids for prompt in prompts for _ in range(rollout.samples_per_prompt)]
        return prompts, seeded_requests(ids, rollout.temperature, self._settings.seed, _TRAINING, block + 1, 0)

    def _start(
        self, prompts: list[Prompt], group_size: int, temperature: float, purpose: tuple[int, ...], version: int
    ) -> list[Episode]:
        episodes = [Episode(prompt) for prompt in prompts for _ in range(group_size)]
        requests = seeded_requests([e.prompt_ids for e in episodes], temperature, self._settings.seed, *purpose)
        with self._meter.phase("generate"):
            first_turns = self._answers.begin(episodes, requests, group_size)
        self._submit(first_turns, version)
        return episodes

    def _submit(self, requests: dict[Request, Episode], version: int) -> None:
        self._running |= requests
        if requests:
            self.engine.submit(list(requests), version)

    def _finish(self, episodes: list[Episode], group_size: int, state: TrainerState) -> Callable[[], None]:
        """Runs the episodes to their ends, and gives a function that waits for the last ones' rewards."""
        groups = [episodes[group.start : group.stop] for group in consecutive(len(episodes), group_size)]
        waiting = [episode for episode in episodes if not episode.stop_reason]
        with self._meter.phase("generate"):
            while True:
                if waiting:
                    self._advance(state.global_step)
                if (waiting := [e for e in waiting if not e.stop_reason]) and not self.engine.works_between_polls:
                    continue
                self.engine.release()  # A reward model needs the memory.
                running = [group for group in groups if not _has_ended(group)]
                ended = [episode for group in groups if _has_ended(group) for episode in group]
                wait, groups = self.rewards.start(ended, group_size, state), running
                if not running:
                    break
                with self._meter.phase("reward"):  # The servers go on meanwhile.
                    wait()
        self._meter.tokens += sum(len(episode.prompt_ids) + len(episode.completion_ids) for episode in episodes)
        return wait

    def _advance(self, version: int) -> None:
        """Takes in the turns that have ended, and starts those whose answers have come."""
        start = time.monotonic()
        for request, result in (self.engine.poll(version) if self._running else {}).items():
            self._answers.add(self._running.pop(request), request, result)
        next_turns = self._answers.go_on(_PATIENCE * (time.monotonic() - start) if self._running else None)
        self._submit(next_turns, version)

    def _batch(self, episodes: list[Episode], group_size: int, wait: Callable[[], None]) -> EpisodeBatch:
        return EpisodeBatch(episodes, group_size, self._settings.rollout.sampled_tokens, self._shape, wait)

    def _state(self, step: int, done: int) -> TrainerState:
        epoch = done * self._settings.rollout.prompts_per_step / self._rows
        return TrainerState(step, done, self._settings.total_steps, epoch)


def _has_ended(group: list[Episode]) -> bool:
    return all(episode.stop_reason for episode in group)
