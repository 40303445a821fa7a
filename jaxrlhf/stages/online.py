"""The step of PPO and of the GRPO family. They differ only in where advantages come from."""

import contextlib
import functools
import itertools
import math
from collections.abc import Iterator
from typing import Any

import jax
import numpy as np

from jaxrlhf import config
from jaxrlhf.batching.lengths import Lengths
from jaxrlhf.batching.microbatches import Packed
from jaxrlhf.batching.shapes import BatchShape
from jaxrlhf.data.stage_data import load_stage_data
from jaxrlhf.errors import RunError
from jaxrlhf.hf.folder import open_model
from jaxrlhf.hf.pretrained import Pretrained
from jaxrlhf.models.passes import ForwardPass
from jaxrlhf.objectives.advantages import group_advantages, whiten, whitened_returns
from jaxrlhf.objectives.kl import adapted_coefficient, kl_estimate
from jaxrlhf.objectives.losses import averaging_weights
from jaxrlhf.objectives.shaping import OUTLIER_DEVIATIONS, Moments, overlong_share
from jaxrlhf.rewards.combined import Scores
from jaxrlhf.rollout.collector import Collector
from jaxrlhf.runtime.context import Context
from jaxrlhf.stages.actor import Actor, Minibatch
from jaxrlhf.stages.critic import Critic
from jaxrlhf.stages.language import read_logprobs
from jaxrlhf.stages.rollouts import Rollouts
from jaxrlhf.stages.trainer import Metrics, Outcome, Trainer, mean, mean_with_error, open_reference

_EVALUATION_PROMPTS = 1024  # At a time, which bounds host memory.
_MOST_FAILED_STEPS, _MOST_UNSCORED_STEPS = 3, 10  # In a row, without any score.

# These run on whole [samples, max_new_tokens] grids, which are small.
_kl_estimate = jax.jit(kl_estimate, static_argnums=2)
_group_advantages = jax.jit(group_advantages, static_argnums=2)
_whiten, _whitened_returns = jax.jit(whiten), jax.jit(whitened_returns)


class OnlineTrainer(Trainer):
    def __init__(self, settings: config.Online, context: Context) -> None:
        self._settings, self._meter, self.steps = settings, context.meter, settings.steps
        rollout, folder = settings.rollout, open_model(settings.actor)
        self.data = load_stage_data(settings, folder.tokenizer, folder.vocab_size)
        datasets = [*self.data.train, *self.data.held_out]
        prompt, reply = Lengths.of(datasets).longest, rollout.max_new_tokens
        needed = prompt + reply
        folder.require_positions(needed, f"The longest prompt ({prompt}) plus rollout.max_new_tokens ({reply})")
        self._shape = _batch_shape(settings, context.lengths(datasets, rollout.max_prompt_tokens), context)
        model = Pretrained("actor", folder, settings.actor, context, trained=True, longest=self._shape.row_length)
        self.collector = Collector(settings, model, self.data, context)
        self.actor = Actor(settings, model, self._shape, self.data.pretrain, context)
        self.stop_ids = self.collector.stop_ids
        self.learners = {"actor": self.actor.learner}
        self.frozen_models = list(self.collector.rewards.models)
        self.programs = [*self.collector.engine.programs, *self.collector.rewards.programs, *self.actor.programs]
        self.critic = self.reference = None
        if isinstance(settings, config.PPO):
            self.critic = Critic(settings, model, self._shape, needed, context)
            self.learners["critic"] = self.critic.learner
            self.programs += self.critic.programs
        if settings.kl.coef:
            self.reference = open_reference(settings.reference, model, context, needed)
            read = functools.partial(read_logprobs, temperature=rollout.temperature)
            self._read_reference = ForwardPass("reference", self.reference.network, self._shape, read, self._meter)
            self.frozen_models.append(self.reference)
            self.programs += self._read_reference.programs
        if not self._sampler_will_do(1) or (self.reference and self.data.held_out):
            self.programs += self.actor.read.programs
        self.counters = {"prompts": 0, "pretrain_rows": 0, "kl_factor": 1.0, "reward_moments": list(Moments())}

    @contextlib.contextmanager
    def running(self) -> Iterator[None]:
        with self.collector.engine.running(), self.collector.rewards.running():
            yield

    def step(self, step: int) -> Outcome:
        settings, phase = self._settings, self._meter.phase
        kl_coef = settings.kl.coef * self.counters["kl_factor"]

        rollouts, rounds = self.collector.collect(step, self.counters)  # Functions and services score meanwhile.
        packed = rollouts.pack(self._shape)
        with phase("logprobs"):
            reference = self._reference_logprobs(packed)
            old = rollouts.sampler_logprobs if self._sampler_will_do(step) else self.actor.logprobs(packed)
        with phase("reward"):
            scores = rollouts.scores().total
        self._require_scores(step, rollouts.scores())

        # A sample without a score is left out of every mean, baseline and loss.
        mask = rollouts.mask & ~np.isnan(scores)[:, None]
        moments = Moments(*self.counters["reward_moments"])
        outliers = moments.outliers(scores)
        moments = moments.including(scores[~outliers])
        rewards = np.where(rollouts.is_last & mask, self._shaped(scores, rollouts, moments, outliers)[:, None], 0)
        if settings.kl_in_reward:
            rewards -= kl_coef * mask * np.asarray(_kl_estimate(old, reference, settings.kl_estimator))

        metrics: Metrics = {}
        if minibatches := self._minibatches(step, rollouts, packed, mask):
            if self.critic:
                with phase("critic"):
                    metrics, advantages = self.critic.learn(step, packed, minibatches, rewards, rollouts.is_last, mask)
                advantages = np.asarray(_whiten(advantages, mask))
            else:
                advantages = self._advantages_without_critic(rewards, mask)
            if self.actor.trains_at(step):
                inputs: dict[str, Any] = {
                    "advantages": advantages,
                    "old_logprobs": old,
                    "reference_logprobs": reference,
                }
                inputs |= {"sampler_logprobs": rollouts.sampler_logprobs, "kl_coef": kl_coef}
                with phase("actor"):
                    learned, seen = self.actor.learn(step, minibatches, self.counters, **inputs)
                metrics |= learned
                old = seen if settings.updates_once else old

        metrics |= self._compare_with_sampler(step, rollouts, old)
        if reference is not None:
            metrics |= {"kl/mean": float((old - reference).sum(1).mean()), "kl/coef": kl_coef}
        if settings.normalize_rewards:
            metrics |= {"normalization/std": math.sqrt(moments.variance), "normalization/outliers": int(outliers.sum())}
        if not any(learner.skipped_updates for learner in self.learners.values()):
            self._adapt(metrics, moments, len(scores))
        return Outcome(self._describe(rounds) | metrics, rollouts.lines())

    def evaluate(self, step: int) -> Outcome:
        prompts = itertools.chain.from_iterable(self.data.held_out)
        lines, scores, kl = [], [], []
        for part in itertools.count():
            if not (batch := list(itertools.islice(prompts, _EVALUATION_PROMPTS))):
                break
            rollouts = self.collector.held_out(batch, part, step)
            if self.reference:
                packed = rollouts.pack(self._shape)
                kl.append((self.actor.logprobs(packed) - self._reference_logprobs(packed)).sum(1))
            scores.append(rollouts.scores())
            lines += rollouts.lines()
        joined = Scores.joined(scores)
        measured = {"reward": joined.total, **{f"reward/{name}": values for name, values in joined.by_name.items()}}
        measured["length"] = np.array([len(line["completion_ids"]) for line in lines], float)
        measured |= {"kl": np.concatenate(kl)} if kl else {}
        metrics = {key: value for item in measured.items() for key, value in mean_with_error(*item).items()}
        return Outcome(metrics | {"count": len(lines)}, lines)

    def _require_scores(self, step: int, scores: Scores) -> None:
        """A reward may have nothing to say of a few batches. One that keeps failing is given less time."""
        empty = self.counters.get("unscored_steps_in_a_row", 0) + 1 if np.isnan(scores.total).all() else 0
        self.counters["unscored_steps_in_a_row"] = empty
        if empty >= min(_MOST_FAILED_STEPS if scores.skipped else _MOST_UNSCORED_STEPS, self.steps):
            cause = "A reward keeps failing, as the warnings show" if scores.skipped else "The rewards gave None or NaN"
            raise RunError(f"No sample has got a score in steps {step - empty + 1} to {step}. {cause}.")

    def _sampler_will_do(self, step: int) -> bool:
        """A single update finds the old log-probabilities itself. Only KL in the reward needs them sooner."""
        settings = self._settings
        single_update = settings.updates_once and self.actor.trains_at(step)
        return single_update and (settings.rollout.matches_trainer or not settings.kl_in_reward)

    def _reference_logprobs(self, packed: Packed) -> np.ndarray | None:
        return self._read_reference(self.reference.weights, packed)["logprobs"] if self.reference else None

    def _shaped(self, scores: np.ndarray, rollouts: Rollouts, moments: Moments, outliers: np.ndarray) -> np.ndarray:
        settings = self._settings
        if settings.normalize_rewards:
            scores = np.where(outliers, np.sign(scores) * OUTLIER_DEVIATIONS, moments.standardize(scores))
        if settings.reward_clip is not None:
            scores = np.clip(scores, -settings.reward_clip, settings.reward_clip)
        overlong = overlong_share(rollouts.lengths, rollouts.max_new_tokens, settings.overlong_tokens)
        return scores - settings.unfinished_penalty * ~rollouts.finished - settings.overlong_penalty * overlong

    def _advantages_without_critic(self, rewards: np.ndarray, mask: np.ndarray) -> np.ndarray:
        assert isinstance(self._settings, config.GRPO)
        if (kind := self._settings.advantage) == "reinforce++":
            return np.asarray(_whitened_returns(rewards, mask))
        groups = (-1, self._settings.rollout.samples_per_prompt)
        advantages = _group_advantages(rewards.sum(1).reshape(groups), mask.any(1).reshape(groups), kind)
        return np.asarray(advantages).reshape(-1, 1) * mask

    def _minibatches(self, step: int, rollouts: Rollouts, packed: Packed, mask: np.ndarray) -> list[Minibatch]:
        """The step's updates in order. Each epoch shuffles whole groups, so that most still share their prompt."""
        settings, samples = self._settings, np.arange(len(mask))
        minibatches = []
        for epoch in range(settings.update_epochs):
            random = np.random.default_rng([settings.seed, step, epoch])
            order = random.permutation(samples.reshape(-1, rollouts.group_size)).ravel()
            for part in np.array_split(order, settings.minibatches):
                chosen = np.isin(samples, part)
                if (own := mask & chosen[:, None]).any():
                    rows = packed if chosen.all() else rollouts.pack(self._shape, chosen)
                    minibatches.append(Minibatch(rows, averaging_weights(own, settings.loss_average)))
        return minibatches

    def _adapt(self, metrics: Metrics, moments: Moments, samples: int) -> None:
        kl, counters = self._settings.kl, self.counters
        counters["reward_moments"] = list(moments)
        if kl.target is not None:
            share = samples / kl.horizon
            counters["kl_factor"] = adapted_coefficient(counters["kl_factor"], metrics["kl/mean"], kl.target, share)

    def _compare_with_sampler(self, step: int, rollouts: Rollouts, old: np.ndarray) -> Metrics:
        log_ratios = (old - rollouts.sampler_logprobs)[rollouts.mask]
        gaps = np.abs(log_ratios)
        metrics = {
            "sampler/logprob_gap": float(gaps.mean()),
            "sampler/logprob_gap_p99": float(np.quantile(gaps, 0.99)),
            "sampler/logprob_gap_max": float(gaps.max()),
        }
        if self._settings.corrects_for_sampler:
            metrics["sampler/capped"] = mean(log_ratios > math.log(self._settings.importance_cap))
        if self._settings.rollout.max_staleness:
            metrics["sampler/staleness"] = mean([step - 1 - reply.version for reply in rollouts.replies])
        return metrics | self.collector.engine.take_metrics()

    def _describe(self, rounds: list[Rollouts]) -> Metrics:
        """Over all that was drawn, so that resampling does not bias the figures."""
        scores = Scores.joined([drawn.scores() for drawn in rounds])
        metrics = {
            "reward/mean": mean(scores.total),
            "reward/std": math.sqrt(mean(np.square(scores.total - mean(scores.total)))),
            **{f"reward/{name}": mean(values) for name, values in scores.by_name.items()},
            "reward/unscored": int(np.isnan(scores.total).sum()),
            "reward/truncated": scores.truncated,
            "skipped_scores": scores.skipped,
            "perf/reward_retries": scores.retries,
            "completion/length": mean([drawn.lengths for drawn in rounds]),
            "completion/finished": mean([drawn.finished for drawn in rounds]),
        }
        if isinstance(self._settings, config.GRPO) and rounds[0].group_size > 1:
            metrics["groups/no_signal"] = 1 - mean([drawn.has_signal() for drawn in rounds])
            metrics["groups/rounds"] = len(rounds)
        return metrics


def _batch_shape(settings: config.Online, prompts: Lengths, context: Context) -> BatchShape:
    """Sized for one minibatch of full-length replies."""
    rollout = settings.rollout
    groups, group = math.ceil(rollout.prompts_per_step / settings.minibatches), rollout.samples_per_prompt
    reply = rollout.max_new_tokens
    return context.batch_shape(
        prompts.longest + reply - 1,  # A reply's last token is a target, and never an input.
        batch_tokens=prompts.ample(groups) + groups * group * (reply - 1),
        typical=prompts.mean + 0.9 * reply,
        reuse=group * (prompts.mean + reply) / (prompts.mean + group * reply),
    )
