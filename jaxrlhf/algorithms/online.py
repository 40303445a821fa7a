"""The step of PPO, of the GRPO family and of distillation."""

import contextlib
import dataclasses
import math
from typing import Any

import numpy as np

from jaxrlhf import config
from jaxrlhf.algorithms import online_metrics
from jaxrlhf.algorithms.advantage import GroupAdvantage
from jaxrlhf.algorithms.guards import Guards
from jaxrlhf.algorithms.held_out import evaluate_episodes, require_pass_reward
from jaxrlhf.algorithms.shaping import RewardShaping
from jaxrlhf.algorithms.trainer import DataChoices, Metrics, Outcome, Trainer, open_frozen, open_reference
from jaxrlhf.batching.lengths import Lengths
from jaxrlhf.batching.shapes import BatchShape
from jaxrlhf.core.actor import Actor
from jaxrlhf.core.critic import Critic
from jaxrlhf.core.minibatches import minibatches_of
from jaxrlhf.core.moving_reference import MovingReference
from jaxrlhf.data.stage_data import StageData, is_legacy_run, load_stage_data
from jaxrlhf.errors import UserError
from jaxrlhf.hf.folder import ModelFolder, open_model
from jaxrlhf.hf.pretrained import Pretrained
from jaxrlhf.log import logger
from jaxrlhf.models.passes import ForwardPass
from jaxrlhf.objectives.advantages import whitened_gae
from jaxrlhf.rollout.batch import EpisodeBatch
from jaxrlhf.rollout.collector import Collector
from jaxrlhf.rollout.environments import Environments
from jaxrlhf.runtime.context import Context


class OnlineTrainer(Trainer):
    def __init__(self, settings: config.Online, context: Context, began_with: DataChoices) -> None:
        self._meter, folder = context.meter, open_model(settings.actor)
        is_legacy = is_legacy_run(began_with)
        environments = Environments(settings.rollout, is_legacy=is_legacy) if settings.rollout.has_turns else None
        _require_signal(settings, environments)
        schemas = environments.schemas if environments else None
        self.data = load_stage_data(settings, folder.tokenizer, folder.vocab_size, schemas, began_with)
        self.steps = _steps(settings, self.data)
        prompts = Lengths.of([*self.data.train, *self.data.held_out])
        rollout, prompts = _fitted(settings.rollout, prompts, folder, bool(environments and environments.open_episodes))
        corrects = settings.corrects_for_sampler(settings.actor.dtype or context.platform.dtype)
        settings = dataclasses.replace(settings, steps=self.steps, rollout=rollout, importance_correction=corrects)
        self._settings = settings
        needed = prompts.longest + rollout.episode_tokens
        self.shape = shape = batch_shape(settings, prompts, context)

        model = Pretrained("actor", folder, settings.actor, context, trained=True, longest=needed)
        self.critic = self.teacher = None
        self.reference: Pretrained | MovingReference | None = None
        if isinstance(settings, config.Distill):
            self.teacher = open_frozen("teacher", settings.teacher, model, context, needed)
        self.actor = Actor(settings, model, self.teacher, shape, self.data.pretrain, context)
        self.train_states = {"actor": self.actor.train_state}
        self.programs = list(self.actor.programs)
        if isinstance(settings, config.PPO):
            self.critic = Critic(settings, model, shape, needed, context)
            self.train_states["critic"] = self.critic.train_state
            self.programs += self.critic.programs
        if settings.kl.coef or self.actor.reads_reference:
            self.reference = self.actor.train_state.reference or open_reference(
                settings.reference, model, context, needed
            )
            network, read = self.reference.network, self.actor.read_logprobs
            self._read_reference = ForwardPass("reference", network, shape, read, self._meter)
            self.programs += self._read_reference.programs
        if self._needs_old_logprobs(1) or (self.reference and self.data.held_out):
            self.programs += self.actor.read.programs
        self.programs += self.actor.compare.programs if self.teacher and self.data.held_out else []
        for each in filter(None, (model, self.critic.model if self.critic else None, self.reference, self.teacher)):
            self.shape = shape = each.network.suited(shape)  # They take the same batches.
        stop_ids = _stop_ids(rollout, folder, self.teacher)
        # Last, as it takes the memory that is left.
        self.collector = Collector(settings, model, stop_ids, self.data, prompts, shape, environments, context)
        self.programs[:0] = [*self.collector.engine.programs, *self.collector.rewards.programs]
        require_pass_reward(settings, list(self.collector.rewards.weights))
        if isinstance(settings, config.GRPO):
            self.group_advantage = GroupAdvantage(settings, self.collector.rewards.weights)
        frozen = [each for each in (self.reference, self.teacher) if isinstance(each, Pretrained)]
        self.frozen_models = [*self.collector.rewards.models, *frozen]
        self.stop_ids, self.counters = self.collector.stop_ids, {"prompts": 0, "pretrain_rows": 0}
        self.sampling = rollout
        self.shaping = RewardShaping(settings, self.counters)
        self._guards = Guards(settings, self.data, self.collector.rewards.weights, self.counters)

    def step(self, step: int) -> Outcome:
        settings = self._settings
        batch, drawn = self.collector.collect(step, self.counters)  # Functions and services go on scoring.
        self._guards.require_working_environments(step, drawn)
        self._read_frozen_logprobs(step, batch)
        metrics = self._wait_for_scores(step, batch, drawn)

        shaped = self.shaping(batch)
        rewards, scored = shaped.rewards, shaped.scored
        minibatches = minibatches_of(settings, step, batch, scored)
        if self.critic and isinstance(settings, config.PPO):
            values, learned = self.critic.values_and_update(step, batch, minibatches, rewards)
            found = whitened_gae(rewards, values, scored, batch.is_last, settings.gamma, settings.gae_lambda)
            advantages, estimates = map(np.asarray, found)
            metrics |= learned | (online_metrics.of_values(values, estimates, scored) if learned else {})
        else:
            advantages = self.group_advantage(step, batch, rewards, scored)
        metrics |= self.actor.update(step, batch, minibatches, advantages, self.shaping.kl_coef, self.counters)

        metrics |= shaped.metrics | online_metrics.of_logprobs(settings, step, batch, self.shaping.kl_coef)
        if not any(train_state.skipped_updates for train_state in self.train_states.values()):
            self.shaping.adapt(shaped, metrics)
        return Outcome(metrics | self.collector.take_metrics(), online_metrics.lines_of(batch, advantages, scored))

    def chosen_settings(self) -> dict[str, Any]:
        settings, rollout = self._settings, self._settings.rollout
        chosen = {
            "importance_correction": settings.importance_correction,
            "truncation_correction": settings.trains_truncated,
            "kl.placement": settings.kl_placement,
            "kl.estimator": settings.kl_estimator,
            "rollout.max_episode_tokens": rollout.max_episode_tokens,
            "rollout.max_age": rollout.age_limit if rollout.extra_prompts else rollout.max_age,
        }
        return super().chosen_settings() | chosen

    def require_able_to_stop(self) -> None:
        """Any one stop token will do for a reward, but a teacher insists on its own."""
        model, needed = self.actor.model, list(self.stop_ids)
        if self.teacher:
            needed = [token for token in self.teacher.folder.tokenizer.turn_end_ids() if token in needed] or needed
        if needed and not self._settings.rollout.stop and all(map(model.cannot_learn, needed)):
            model.refuse_untrained_stop(needed[0])

    def running(self) -> contextlib.AbstractContextManager[None]:
        return self.collector.running()

    def evaluate(self, step: int) -> Outcome:
        def measure(batch: EpisodeBatch) -> dict[str, np.ndarray]:
            found = {"kl": (self.actor.logprobs(batch) - self._reference_logprobs(batch))} if self.reference else {}
            return found | ({"teacher/kl": self.actor.teacher_kl(batch)} if self.teacher else {})

        outcome = evaluate_episodes(self._settings, self.data.held_out, self.collector, step, measure)
        return Outcome(outcome.metrics | self.data.overlap_metrics, outcome.samples)

    def _read_frozen_logprobs(self, step: int, batch: EpisodeBatch) -> None:
        with self._meter.phase("logprobs"):
            batch.reference_logprobs = self._reference_logprobs(batch) if self.reference else None
            batch.old_logprobs = self.actor.logprobs(batch) if self._needs_old_logprobs(step) else None

    def _needs_old_logprobs(self, step: int) -> bool:
        """A single update finds them itself. KL in the reward needs them sooner, unless the sampler's will do."""
        settings = self._settings
        is_single_update = settings.updates_once and self.actor.trains_at(step)
        return not is_single_update or (settings.kl_in_reward and not settings.sampler_matches_trainer)

    def _reference_logprobs(self, batch: EpisodeBatch) -> np.ndarray:
        assert self.reference
        return self._read_reference(self.reference.weights, batch.packed)["logprobs"]

    def _wait_for_scores(self, step: int, batch: EpisodeBatch, drawn: EpisodeBatch) -> Metrics:
        """Gives the metrics of all that was drawn, so that resampling does not bias them."""
        with self._meter.phase("reward"):
            drawn.wait_for_rewards()
        counts = self.collector.rewards.take_metrics()
        self._guards.require_progress(step, batch, has_failed=counts["skipped_scores"] > 0)
        if self._settings.learns_from_rewards and not (self.teacher or self.data.is_legacy):
            self._guards.require_scored_sources(step, drawn)
        metrics = online_metrics.of_episodes(self._settings, drawn) | (counts if self._settings.rewards else {})
        return metrics


def _require_signal(settings: config.Online, environments: Environments | None) -> None:
    if any(reward.weight for reward in settings.rewards) or isinstance(settings, config.Distill):
        return
    if not (environments and environments.give_rewards):
        cause = (
            "Every reward has weight 0"
            if settings.rewards
            else "The environment has no `get_reward`, and `rewards` is empty"
        )
        raise UserError(f"{cause}, so there is nothing to learn from.")


def _stop_ids(rollout: config.Rollout, folder: ModelFolder, teacher: Pretrained | None) -> list[int]:
    """A student learns to end its turns as its teacher does."""
    if rollout.stop_token_ids is not None:
        return list(rollout.stop_token_ids)
    taught = [token for token in teacher.folder.stop_ids() if token < folder.vocab_size] if teacher else []
    return list(dict.fromkeys([*folder.stop_ids(), *taught]))


def _fitted(
    rollout: config.Rollout, prompts: Lengths, folder: ModelFolder, prompts_grow: bool
) -> tuple[config.Rollout, Lengths]:
    """With the limits that the config leaves open set to what the model's positions allow."""
    positions, setting = folder.architecture.max_positions, "max_new_tokens"
    if prompts_grow:
        longest = min(rollout.max_prompt_tokens, positions - (rollout.max_episode_tokens or positions // 2))
        prompts = dataclasses.replace(
            prompts, longest=(longest := max(longest, prompts.longest)), longest_example=longest
        )
    if rollout.has_turns:
        room = min(rollout.episode_tokens, max(positions - prompts.longest, rollout.max_new_tokens))
        rollout = dataclasses.replace(rollout, max_episode_tokens=rollout.max_episode_tokens or room)
        setting = "max_episode_tokens"
    prompt, completion = prompts.longest, rollout.episode_tokens
    folder.require_positions(
        prompt + completion, f"The longest prompt ({prompt}) plus rollout.{setting} ({completion})"
    )
    return rollout, prompts


def _steps(settings: config.Online, data: StageData) -> int:
    if settings.epochs is None:
        return settings.total_steps
    if settings.steps is not None:
        logger.warning(f"`epochs` is not used, as `steps` is set to {settings.steps}.")
        return settings.steps
    # A source is empty if all its prompts are held out.
    sources = [(source, rows) for source, rows in zip(settings.data, data.train, strict=True) if len(rows)]
    prompts = settings.epochs * sum(map(len, data.train))
    total = sum(source.weight for source, _ in sources)
    steps = math.ceil(prompts / settings.rollout.prompts_per_step)
    passes = (f"{prompts * source.weight / total / len(rows):.2g} over {rows.label}" for source, rows in sources)
    logger.info(f"`epochs` makes it {steps} steps. Passes, by the sources' weights: {', '.join(passes)}.")
    return steps


def batch_shape(settings: config.Online, prompts: Lengths, context: Context) -> BatchShape:
    """Sized for one minibatch of full-length completions."""
    rollout = settings.rollout
    completion = rollout.episode_tokens - 1  # Its last token is a target, and never an input.
    groups = prompts.followed_by(rollout.samples_per_prompt * completion)
    count = math.ceil(rollout.prompts_per_step / settings.minibatches)
    return context.batch_shape(prompts.longest + completion, groups, count)
