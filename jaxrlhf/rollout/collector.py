"""Gathers an online step's episodes: admits prompts, has them played, and has them scored."""

import contextlib
import time
from collections.abc import Callable, Iterator, Sequence
from typing import Any

from jaxrlhf import config
from jaxrlhf.batching.lengths import Lengths
from jaxrlhf.batching.shapes import BatchShape
from jaxrlhf.config.sources import Task
from jaxrlhf.data.dataset import Dataset
from jaxrlhf.data.episode import Episode
from jaxrlhf.data.examples import Prompt
from jaxrlhf.data.order import Stream
from jaxrlhf.data.stage_data import StageData
from jaxrlhf.engines.making import make_engine
from jaxrlhf.engines.vllm.probes import PROBE_PROMPTS
from jaxrlhf.hf.pretrained import Pretrained
from jaxrlhf.rewards.combined import CombinedRewards, ScoredTask
from jaxrlhf.rewards.keywords import TrainerState
from jaxrlhf.rollout.admission import Admission
from jaxrlhf.rollout.batch import EpisodeBatch
from jaxrlhf.rollout.environments import Environments
from jaxrlhf.rollout.group import Group, episodes_of, groups_of
from jaxrlhf.rollout.player import Player
from jaxrlhf.rollout.queue import GroupQueue
from jaxrlhf.rollout.tasks import once_for_equal
from jaxrlhf.runtime.context import Context

_EVALUATION = 2  # Keeps these seeds apart from training's.


class Collector:
    def __init__(
        self,
        settings: config.Online,
        actor: Pretrained,
        stop_ids: Sequence[int],
        data: StageData,
        lengths: Lengths,
        shape: BatchShape,
        environments: Sequence[Environments | None],
        context: Context,
    ) -> None:
        """`environments` has an item for each of the stage's tasks."""
        self._settings = settings
        self._shape = shape
        self._meter = context.meter
        self._environments = list(dict.fromkeys(filter(None, environments)))
        rollout = settings.widest_rollout
        folder = actor.folder
        self._rows = sum(map(len, data.train))
        folder.tokenizer.check_ids(list(stop_ids), folder.vocab_size)
        for each in self._environments:
            own = (rows for _, rows in data.whole[: len(environments)] if environments[rows.task] is each)
            each.require_columns([column for rows in own for column in rows.column_names])
        for (_, rows), own_environments in zip(data.whole, environments, strict=False):
            if own_environments and own_environments.agent:  # Unlike a dict of environments, it plays every row.
                own_environments.agent.require_columns(rows.column_names)

        def make_player(parts: tuple[config.Rollout, Environments | None]) -> Player:
            task_rollout, task_environments = parts
            return Player(task_rollout, folder, stop_ids, lengths.longest, task_environments)

        rollouts = [task.rollout for task in settings.tasks]
        self._players = once_for_equal(list(zip(rollouts, environments, strict=True)), make_player)
        trained = self._players[: len(settings.data)]
        self.stop_ids = list(dict.fromkeys(token for player in trained for token in player.stop_ids))
        self.stream = Stream(settings.data, data.train, seed=settings.seed, mixing=settings.mixing)
        parts = zip(settings.tasks, data.whole, environments, strict=False)
        scored = [_scored_task(task, rows, own, lengths.longest) for task, (_, rows), own in parts]
        self.rewards = CombinedRewards(scored, context, rollout.samples_per_prompt, is_legacy=data.is_legacy)
        samples = rollout.prompts_per_step * rollout.samples_per_prompt
        probes = [prompt.ids for prompt in self.stream.take(0, PROBE_PROMPTS)] if rollout.uses_vllm else []
        # The engine gets the stop tokens that all tasks share. A request brings the rest, such as a call's end.
        common_stops = [token for token in self.stop_ids if all(token in player.stop_ids for player in self._players)]
        self.engine = make_engine(
            actor, rollout, common_stops, context, samples=samples, prompts=lengths, probe_prompts=probes
        )
        self._admission: Admission | None = None
        self._idle_before_step = 0.0

    @contextlib.contextmanager
    def running(self) -> Iterator[None]:
        with self.engine.running(), self.rewards.running(), contextlib.ExitStack() as stack:
            for each in self._environments:
                stack.enter_context(each.running())
            try:
                yield
            finally:
                self._give_up_backlog()

    def collect(self, step: int, counters: dict[str, Any]) -> tuple[EpisodeBatch, EpisodeBatch]:
        """The episodes to train on, and all that were drawn for them. Functions and services may still be scoring.

        It moves the data's position in `counters` on.
        """
        settings = self._settings
        rollout = settings.rollout
        version = step - 1
        if not self.engine.works_in_background:
            self.engine.take_metrics()  # Drops an evaluation's counts, which a resumed run would not have.
        self._idle_before_step = self._sampler_idle()
        admission = self._admission_at(counters, version)
        rounds = 1 + settings.resample_rounds if isinstance(settings, config.GRPO) else 1
        episodes: list[Episode] = []
        for number in range(rounds):
            new, wait = self._scored(admission.take(version), rollout.prompts_per_step, self._state(step, version))
            episodes = episodes + new
            drawn = self._batch(episodes, rollout.samples_per_prompt, wait)
            with self._meter.phase("reward"):
                if number + 1 == rounds or drawn.has_signal().sum() >= rollout.prompts_per_step:
                    break
        counters |= admission.counters()
        has_resampled = number > 0
        trained = drawn.with_most_signal(rollout.prompts_per_step) if has_resampled else drawn
        return trained, drawn

    def rest_solved(self, drawn: EpisodeBatch, counters: dict[str, Any]) -> dict[str, float]:
        """Rests the prompts that the last `collect` has solved, and gives the metrics. It waits for the rewards."""
        assert self._admission
        return self._admission.rest_solved(drawn, counters)

    def held_out(self, prompts: list[Prompt], part: int, first: int, version: int) -> EpisodeBatch:
        """Plays and scores prompts with the same seeds at every evaluation. The groups are numbered from `first`."""
        settings = self._settings
        seeds = (settings.seed, _EVALUATION, part)
        groups = groups_of(prompts, settings.eval_samples, settings.held_out_temperature, seeds, first)
        with contextlib.closing(GroupQueue(self.engine, self._players)) as queue:
            waves = queue.take(len(groups), groups, version)
            episodes, wait = self._scored(waves, len(groups), self._state(version, version))
        return self._batch(episodes, settings.eval_samples, wait)

    def take_metrics(self) -> dict[str, float]:
        """The engine's metrics, and how long the trainer and the sampler were idle. Call it at a step's end."""
        waiting = sum(self._meter.seconds.get(phase, 0.0) for phase in ("generate", "reward"))
        idle = {"perf/trainer_idle": waiting, "perf/sampler_idle": self._sampler_idle() - self._idle_before_step}
        return self.engine.take_metrics() | idle

    def _sampler_idle(self) -> float:
        return time.perf_counter() - self.engine.busy_seconds

    def _admission_at(self, counters: dict[str, Any], steps: int) -> Admission:
        """The groups under way go on, unless the counters are of another position, as after a resume."""
        if not self._admission or self._admission.taken != counters["prompts"]:
            self._give_up_backlog()
            queue = GroupQueue(self.engine, self._players)
            self._admission = Admission(self._settings, self.stream, queue, self.stop_ids, counters, steps)
        return self._admission

    def _give_up_backlog(self) -> None:
        if self._admission:
            self._admission.close()
        self._admission = None

    def _scored(
        self, waves: Iterator[list[Group]], count: int, state: TrainerState
    ) -> tuple[list[Episode], Callable[[], None]]:
        """The episodes of the `count` groups in the waves, and a function that waits for the last wave's rewards."""
        groups: list[Group] = []
        with self._meter.phase("generate"):
            for wave in waves:
                groups += wave
                wait = self.rewards.start(episodes_of(wave), len(wave[0].episodes), state)
                if len(groups) < count:
                    with self._meter.phase("reward"):  # The servers go on meanwhile.
                        wait()
        episodes = episodes_of(groups)
        for episode in episodes:
            episode.step = state.step
        branches = (branch for episode in episodes for branch in episode.all_branches)
        self._meter.tokens += sum(len(branch["prompt_ids"]) + len(branch["completion_ids"]) for branch in branches)
        return episodes, wait

    def _batch(self, episodes: list[Episode], group_size: int, wait: Callable[[], None]) -> EpisodeBatch:
        return EpisodeBatch(episodes, group_size, self._shape, wait)

    def _state(self, step: int, done: int) -> TrainerState:
        epoch = done * self._settings.rollout.prompts_per_step / self._rows
        return TrainerState(step, done, self._settings.total_steps, epoch)


def _scored_task(task: Task, rows: Dataset, environments: Environments | None, longest_prompt: int) -> ScoredTask:
    if not (environments and environments.open_episodes):  # Otherwise its prompts may grow as long as any.
        longest_prompt = int(rows.lengths.max())
    return ScoredTask(
        task.rewards,
        columns=task.reward_columns(rows.column_names),
        prompt_tokens=longest_prompt + len(task.source.reward_prompt or "") // 2,
        completion_tokens=task.rollout.episode_tokens,
        reward_name=environments.reward_name if environments else None,
    )
