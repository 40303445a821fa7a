"""What the online stages share: their set-up, collecting a step's episodes, and the actor's updates."""

import contextlib
import dataclasses
import math
from collections.abc import Sequence
from typing import Any, NamedTuple

import numpy as np

from jaxrlhf import config
from jaxrlhf.algorithms import online_metrics
from jaxrlhf.algorithms.guards import Guards
from jaxrlhf.algorithms.held_out import evaluate_episodes, require_pass_reward
from jaxrlhf.algorithms.minibatches import Minibatch
from jaxrlhf.algorithms.pretraining import Pretraining
from jaxrlhf.algorithms.shaping import RewardShaping, Shaped
from jaxrlhf.algorithms.trainer import DataChoices, Metrics, Outcome, Trainer, averaged
from jaxrlhf.batching.lengths import Lengths
from jaxrlhf.batching.shapes import BatchShape
from jaxrlhf.core.actor import Actor
from jaxrlhf.core.frozen import Frozen, open_reference
from jaxrlhf.core.policy_loss import Objective
from jaxrlhf.data.shares import mean_shares, steps_of
from jaxrlhf.data.stage_data import StageData, is_legacy_run, load_stage_data
from jaxrlhf.errors import UserError
from jaxrlhf.hf.folder import ModelFolder, open_model
from jaxrlhf.hf.pretrained import Pretrained
from jaxrlhf.log import logger
from jaxrlhf.rollout.batch import EpisodeBatch
from jaxrlhf.rollout.collector import Collector
from jaxrlhf.rollout.environments import Environments
from jaxrlhf.rollout.tasks import open_environments
from jaxrlhf.runtime.context import Context

_NO_REWARD = "The environment has no `get_reward`, and `rewards` is empty"


class Experience(NamedTuple):
    """A step's episodes, and what is known of them before any update."""

    batch: EpisodeBatch
    old_logprobs: np.ndarray | None  # The actor's. None if the step's only update computes them in its own pass.
    reference_logprobs: np.ndarray | None
    shaped: Shaped
    metrics: Metrics


class OnlineTrainer(Trainer):
    """A subclass's `step` calls `collect`, computes advantages, and calls `update_actor`.

    The actor is not updated in the first `warmup_steps`.
    """

    def __init__(
        self, settings: config.Online, context: Context, began_with: DataChoices, warmup_steps: int = 0
    ) -> None:
        self._meter = context.meter
        self.warmup_steps = warmup_steps
        folder = open_model(settings.actor)
        is_legacy = is_legacy_run(began_with)
        environments = open_environments(settings.tasks, is_legacy=is_legacy)
        _require_signal(settings, environments)
        schemas = [each.schemas if each else None for each in environments]
        self.data = load_stage_data(settings, folder.tokenizer, folder.vocab_size, schemas, began_with)
        self.steps = _steps(settings, self.data)
        prompts = Lengths.of([*self.data.train, *self.data.held_out])
        prompts_grow = any(each and each.open_episodes for each in environments)
        settings, prompts = _fitted(settings, prompts, folder, prompts_grow)
        corrects = settings.corrects_for_sampler(settings.actor.dtype or context.platform.dtype)
        settings = dataclasses.replace(settings, steps=self.steps, importance_correction=corrects)
        self._settings = settings
        rollout = settings.widest_rollout
        self.sampling = rollout
        self.shape = batch_shape(settings, prompts, context)
        self._describe_models(folder, prompts.longest + rollout.episode_tokens, context)

        stop_ids = rollout.stop_token_ids
        if stop_ids is None:
            stop_ids = list(dict.fromkeys(self._usual_stop_ids()))
        # The collector is made last, because its sampler takes the memory that is left.
        self.collector = Collector(
            settings, self.actor.model, stop_ids, self.data, prompts, self.shape, environments, context
        )
        rewards = self.collector.rewards
        require_pass_reward(settings, rewards.names)
        self.programs = [*self.collector.engine.programs, *rewards.programs, *self.programs]
        self.frozen_models = [*rewards.models, *self.frozen_models]
        self.stop_ids = self.collector.stop_ids
        self.counters = {"prompts": 0, "pretrain_rows": 0}
        self.shaping = RewardShaping(settings, self.counters)
        self._guards = Guards(settings, self.data, rewards.weights, self.counters)

    def collect(self, step: int) -> Experience:
        """Samples and scores the step's episodes, and turns their scores into a reward for each token."""
        settings = self._settings
        # `batch` is trained on. `drawn` also has the groups that resampling left out, so its metrics are unbiased.
        batch, drawn = self.collector.collect(step, self.counters)
        self._guards.require_working_environments(step, drawn)
        with self._meter.phase("logprobs"):  # Reward functions and services go on scoring meanwhile.
            reference_logprobs = self.reference.logprobs(batch) if self.reference else None
            old_logprobs = self.actor.logprobs(batch) if self._needs_logprob_pass(step) else None
        with self._meter.phase("reward"):
            drawn.wait_for_rewards()
        counts = self.collector.rewards.take_metrics()
        self._guards.require_progress(step, batch, has_failed=counts["skipped_scores"] > 0)
        if settings.learns_from_rewards and not (self.objective.teacher or self.data.is_legacy):
            self._guards.require_scored_sources(step, drawn)
        metrics = online_metrics.of_episodes(settings, drawn, [rows.label for rows in self.data.train])
        if any(task.rewards for task in settings.trained_tasks):
            metrics |= counts
        metrics |= self.collector.rest_solved(drawn, self.counters)
        # Without a pass of the actor, the sampler's log-probabilities are its own, but for rounding.
        actor_logprobs = batch.sampler_logprobs if old_logprobs is None else old_logprobs
        shaped = self.shaping.shape(batch, actor_logprobs, reference_logprobs)
        return Experience(batch, old_logprobs, reference_logprobs, shaped, metrics | shaped.metrics)

    def update_actor(
        self, step: int, experience: Experience, advantages: np.ndarray, minibatches: list[Minibatch]
    ) -> Outcome:
        """Ends the step: updates the actor and the reward shaping, and returns the step's metrics and episodes."""
        batch, old_logprobs, reference_logprobs, shaped, metrics = experience
        if step > self.warmup_steps:
            update_metrics, logprobs = self._run_updates(step, experience, advantages, minibatches)
            metrics = metrics | update_metrics
            if old_logprobs is None:  # There was a single update, whose pass ran on the old weights.
                old_logprobs = logprobs
        metrics = metrics | online_metrics.of_logprobs(
            self._settings, step, batch, old_logprobs, reference_logprobs, self.shaping.kl_coef
        )
        if not any(state.skipped_updates for state in self.train_states.values()):
            self.shaping.keep_moments(shaped)
            if self._settings.kl.target and step > self.warmup_steps:  # Until then, KL is 0 whatever the coefficient.
                self.shaping.adapt_kl_coef(metrics["kl/mean"], samples=int((batch.lengths > 0).sum()))
        lines = online_metrics.lines_of(batch, advantages, shaped.scored)
        return Outcome(metrics | self.collector.take_metrics(), lines)

    def chosen_settings(self) -> dict[str, Any]:
        settings = self._settings
        rollout = settings.rollout
        fitted = settings.widest_rollout if rollout.has_turns else rollout
        chosen = {
            "importance_correction": settings.importance_correction,
            "truncation_correction": settings.trains_truncated,
            "kl.placement": settings.kl_placement,
            "kl.estimator": settings.kl_estimator,
            "rollout.max_episode_tokens": rollout.max_episode_tokens or fitted.max_episode_tokens,
            "rollout.max_age": rollout.age_limit if rollout.extra_prompts else rollout.max_age,
        }
        return super().chosen_settings() | chosen

    def require_able_to_stop(self) -> None:
        model = self.actor.model
        needed = self._stop_ids_to_learn()
        if needed and not self._settings.rollout.stop and all(map(model.cannot_learn, needed)):
            model.refuse_untrained_stop(needed[0])

    def running(self) -> contextlib.AbstractContextManager[None]:
        return self.collector.running()

    def evaluate(self, step: int) -> Outcome:
        outcome = evaluate_episodes(self._settings, self.data.held_out, self.collector, step, self._measure)
        return Outcome(outcome.metrics | self.data.overlap_metrics, outcome.samples)

    def _run_updates(
        self, step: int, experience: Experience, advantages: np.ndarray, minibatches: list[Minibatch]
    ) -> tuple[Metrics, np.ndarray | None]:
        """Updates the actor once for each minibatch, and stops early if its KL exceeds `max_update_kl`.

        Returns the updates' metrics, and the log-probabilities of the last pass.
        """
        if not minibatches:
            return {"actor/updates": 0}, None
        settings = self._settings
        batch = experience.batch
        state = self.actor.train_state
        skipped_before = state.skipped_updates
        updates: list[Metrics] = []
        skipped_tokens = 0
        with self._meter.phase("actor"):
            for chosen, token_weight in minibatches:
                backward = self.actor.forward_backward(
                    batch,
                    advantages,
                    batch.per_token(token_weight),
                    self.objective,
                    old_logprobs=None if settings.updates_once else experience.old_logprobs,
                    reference_logprobs=experience.reference_logprobs,
                    kl_coef=self.shaping.kl_coef,
                    chosen=chosen,
                )
                has_moved_too_far = backward.metrics["update_kl"] > (settings.max_update_kl or math.inf)
                if updates and has_moved_too_far:
                    self.actor.clear_gradient()
                    break
                skipped_tokens += backward.skipped_tokens
                pretraining = self._add_pretraining_gradient(step)
                applied = self.actor.optim_step(step - self.warmup_steps)
                updates.append(online_metrics.of_actor(backward.metrics | applied) | pretraining)
            skipped_updates = state.skipped_updates - skipped_before  # They were not finite.
            if state.reference and len(updates) > skipped_updates:
                state.reference.follow()
        counts = {"actor/updates": len(updates), "perf/skipped_tokens": skipped_tokens}
        return averaged(updates) | counts, backward.logprobs

    def _describe_models(self, folder: ModelFolder, longest: int, context: Context) -> None:
        """Makes the actor, the stage's own models and the reference, and lists their programs."""
        settings = self._settings
        rollout = settings.rollout
        model = Pretrained("actor", folder, settings.actor, context, trained=True, longest=longest)
        self.actor = Actor(
            model,
            self.shape,
            usual_rate=settings.usual_rate,
            total_steps=self.steps - self.warmup_steps,
            reference_ema=settings.kl.reference_ema,
            temperature=rollout.temperature,
            truncation=(rollout.top_k, rollout.top_p) if settings.trains_truncated else None,
            replay_routing=rollout.replay_routing,
        )
        if settings.max_update_kl:  # That KL is a mean over all tokens.
            self.actor.skips_flat_groups = False
        self.objective = _objective(settings)
        self.train_states = {"actor": self.actor.train_state}
        self.frozen_models = []
        self.programs = []
        self._add_models(longest)

        self.reference = None
        if self.actor.needs_reference(self.objective) or settings.kl.coef:
            reference = self.actor.train_state.reference or open_reference(settings.reference, model, context, longest)
            self.reference = Frozen(reference, self.shape, **self.actor.distribution)
            self.programs += self.reference.programs
            if isinstance(reference, Pretrained):
                self.frozen_models.insert(0, reference)
        # If any step needs that pass, the first does.
        if self._needs_logprob_pass(step=1) or (self.reference and self.data.held_out):
            self.actor.declare_logprobs()
        self._pretraining = Pretraining(settings, self.actor, self.data.pretrain) if settings.pretrain else None
        if self._pretraining:
            self.programs += self._pretraining.train.programs
        self.programs = [*self.actor.programs, *self.programs]
        for each in self.models:  # They take the same batches.
            self.shape = each.network.suited(self.shape)

    def _add_models(self, longest: int) -> None:
        """Lets a stage add models beside the actor and the reference, for sequences of up to `longest` tokens."""

    def _usual_stop_ids(self) -> list[int]:
        return self.actor.model.folder.stop_ids()

    def _stop_ids_to_learn(self) -> list[int]:
        """The actor must be able to learn at least one of these tokens."""
        return list(self.stop_ids)

    def _measure(self, batch: EpisodeBatch) -> dict[str, np.ndarray]:
        """Per-token figures of held-out episodes."""
        if not self.reference:
            return {}
        return {"kl": self.actor.logprobs(batch) - self.reference.logprobs(batch)}

    def _needs_logprob_pass(self, step: int) -> bool:
        """Whether the actor's log-probabilities need a pass of their own before the updates.

        A single update computes them itself. KL in the reward needs them sooner, unless the sampler's are the same.
        """
        settings = self._settings
        is_single_update = settings.updates_once and step > self.warmup_steps
        return not is_single_update or (settings.kl_in_reward and not settings.sampler_matches_trainer)

    def _add_pretraining_gradient(self, step: int) -> Metrics:
        if not self._pretraining:
            return {}
        return {"pretrain/loss": self._pretraining.add_gradient(step, self.counters)}


def _objective(settings: config.Online) -> Objective:
    return Objective(
        policy_loss=settings.policy_loss,
        clip_low=settings.clip_low,
        clip_high=settings.clip_high,
        dual_clip=settings.dual_clip,
        sapo_tau_positive=settings.sapo_tau_positive,
        sapo_tau_negative=settings.sapo_tau_negative,
        ratio=settings.ratio,
        importance_correction=bool(settings.importance_correction),
        importance_cap=settings.importance_cap,
        importance_floor=settings.importance_floor,
        importance_mask=settings.importance_mask,
        entropy_coef=settings.entropy_coef,
        kl_in_loss=settings.kl_estimator if settings.kl.coef and settings.kl_placement == "loss" else None,
        kl_unbiased=settings.kl.unbiased,
    )


def _require_signal(settings: config.Online, environments: Sequence[Environments | None]) -> None:
    """Refuses a source that has no reward to learn from."""
    for task, own in zip(settings.trained_tasks, environments, strict=False):
        is_rewarded = any(reward.weight for reward in task.rewards) or (own and own.reward_name)
        if is_rewarded or isinstance(settings, config.Distill):
            continue
        cause = "Every reward has weight 0" if task.rewards else _NO_REWARD
        raise UserError(f"{cause}, so there is nothing to learn from {task.source.title}.")


def _fitted(
    settings: config.Online, prompts: Lengths, folder: ModelFolder, prompts_grow: bool
) -> tuple[config.Online, Lengths]:
    """Returns the settings with each source's token limit fitted to the model's positions, and the prompts' lengths.

    With `prompts_grow`, an environment or an agent adds to the prompts, so they may be longer than the rows'.
    """
    positions = folder.architecture.max_positions

    def tokens_after_prompt(rollout: config.Rollout) -> int:
        if rollout.max_episode_tokens:
            return rollout.max_episode_tokens
        return positions // 2 if rollout.has_turns else rollout.max_new_tokens

    if prompts_grow:
        rollouts = [task.rollout for task in settings.tasks]
        after = max(map(tokens_after_prompt, rollouts))
        longest = max(min(settings.rollout.max_prompt_tokens, positions - after), prompts.longest)
        prompts = dataclasses.replace(prompts, longest=longest, longest_example=longest)
        if any(rollout.agent for rollout in rollouts):  # It adds its own instructions and tools to what the rows have.
            prompts = dataclasses.replace(prompts, mean=max(prompts.mean, longest / 2))
    sources = []
    for source, rollout, _ in settings.tasks:
        name = "max_episode_tokens" if rollout.has_turns else "max_new_tokens"
        setting = f"the {name} of {source.title}" if getattr(source, name) else f"rollout.{name}"
        room = rollout.max_new_tokens
        if rollout.has_turns:
            left = max(positions - prompts.longest, rollout.max_new_tokens)
            room = rollout.max_episode_tokens or min(rollout.episode_tokens, left)
        folder.require_positions(
            prompts.longest + room, f"The longest prompt ({prompts.longest}) plus {setting} ({room})"
        )
        sources.append(dataclasses.replace(source, **{name: room}))  # type: ignore[arg-type]
    count = len(settings.data)
    return dataclasses.replace(settings, data=sources[:count], eval_data=sources[count:]), prompts


def _steps(settings: config.Online, data: StageData) -> int:
    steps = steps_of(settings, data.train)
    if settings.epochs and settings.steps:
        logger.warning(f"`epochs` is not used, as `steps` is set to {steps}.")
    elif settings.epochs:
        prompts = settings.epochs * sum(map(len, data.train))
        shares = zip(mean_shares(settings.data, data.train, steps), data.train, strict=True)
        passes = (f"{prompts * share / len(rows):.2g} over {rows.label}" for share, rows in shares if len(rows))
        logger.info(f"Training for {steps} steps, as set by `epochs`. Passes over each source: {', '.join(passes)}.")
    return steps


def batch_shape(settings: config.Online, prompts: Lengths, context: Context) -> BatchShape:
    """Sized for one minibatch of full-length completions."""
    rollout = settings.widest_rollout
    completion = rollout.episode_tokens - 1  # Its last token is a target, and never an input.
    groups = prompts.followed_by(rollout.samples_per_prompt * completion)
    count = math.ceil(rollout.prompts_per_step / settings.minibatches)
    return context.batch_shape(prompts.longest + completion, groups, count)
