"""The one training loop: stepping, evaluating, logging, and saving however it ends."""

import contextlib
import copy
import dataclasses
import math
import time
from typing import Any

from jaxrlhf import config
from jaxrlhf.algorithms.distill import DistillTrainer
from jaxrlhf.algorithms.dpo import DPOTrainer
from jaxrlhf.algorithms.grpo import GRPOTrainer
from jaxrlhf.algorithms.kto import KTOTrainer
from jaxrlhf.algorithms.ppo import PPOTrainer
from jaxrlhf.algorithms.reward import RewardTrainer
from jaxrlhf.algorithms.sft import SFTTrainer
from jaxrlhf.algorithms.trainer import DataChoices, Metrics, Trainer
from jaxrlhf.config.stages import not_runnable
from jaxrlhf.errors import Interrupted
from jaxrlhf.log import logger
from jaxrlhf.runtime import hosts
from jaxrlhf.runtime.context import Context
from jaxrlhf.runtime.programs import CompilationCounter, traced
from jaxrlhf.runtime.signals import stop_requested
from jaxrlhf.runtime.storage_failures import explaining_storage_failures
from jaxrlhf.storage.checkpoints import Checkpoints
from jaxrlhf.storage.run_folder import RunFolder
from jaxrlhf.tracking.throughput import peak_flops, speed_metrics
from jaxrlhf.tracking.tracker import Tracker
from jaxrlhf.training.callbacks import Callbacks
from jaxrlhf.training.rollout_writer import RolloutWriter
from jaxrlhf.training.starting import make_on_all_hosts
from jaxrlhf.training.state import MOST_BAD_STEPS_IN_A_ROW, require_finite_steps


def make_trainer_on_all_hosts(settings: config.Stage, context: Context, began_with: DataChoices = None) -> Trainer:
    return make_on_all_hosts(lambda: make_trainer(settings, context, began_with), context)


def make_trainer(settings: config.Stage, context: Context, began_with: DataChoices = None) -> Trainer:
    match settings:
        case config.PPO():
            return PPOTrainer(settings, context, began_with)
        case config.Distill():
            return DistillTrainer(settings, context, began_with)
        case config.GRPO():
            return GRPOTrainer(settings, context, began_with)
        case config.SFT():
            return SFTTrainer(settings, context, began_with)
        case config.RewardTraining():
            return RewardTrainer(settings, context, began_with)
        case config.DPO():
            return DPOTrainer(settings, context, began_with)
        case config.KTO():
            return KTOTrainer(settings, context, began_with)
    raise not_runnable(settings)


def last_step(steps: int, counters: dict[str, Any]) -> int:
    """The step at which the run ends. If a callback has ended it early, that holds until `steps` is changed."""
    ended = counters.get("ended_early")
    return ended["step"] if ended and ended["of"] == steps else steps


@dataclasses.dataclass(frozen=True)
class _Trained:
    """The last step whose updates are all made. Until a further one begins, it can be saved."""

    step: int
    counters: dict[str, Any]
    updates_begun: int


class Loop:
    """A step is trained, and then concluded: evaluated, logged and perhaps saved.

    A run that ends between the two is saved with the step's metrics in `counters["unlogged"]`, and its resume begins
    by concluding that step. Likewise, samples that could not be written are saved in `counters["unwritten"]`.
    """

    def __init__(
        self,
        settings: config.Stage,
        trainer: Trainer,
        context: Context,
        folder: RunFolder,
        checkpoints: Checkpoints,
        compilations: CompilationCounter,
        callbacks: Callbacks,
        done: int,
    ) -> None:
        self._settings = settings
        self._trainer = trainer
        self._meter = context.meter
        self._folder = folder
        self._checkpoints = checkpoints
        self._compilations = compilations
        self._callbacks = callbacks
        self._peak_flops = peak_flops(context.mesh)

        keep = getattr(settings, "keep_rollouts", None)
        self._rollouts = RolloutWriter(folder, keep, trainer.counters.pop("unwritten", {}))
        if last_step(trainer.steps, trainer.counters) == trainer.steps:
            trainer.counters.pop("ended_early", None)
        self._mark_trained(done)
        self._saved = self._trained
        self._saved_at = time.monotonic()
        logged = done - 1 if "unlogged" in trainer.counters else done
        self._tracker = Tracker(folder, logged, trainer.steps, writes=hosts.is_leader(), wandb=settings.wandb)

    def train(self, profile: bool) -> int:
        """Runs the steps that are left, and returns the number of the last one."""
        trainer = self._trainer
        done = self._trained.step
        profiled = min(done + 2, trainer.steps) if profile else None  # The first step compiles.
        with self._tracker:
            try:
                self._rollouts.start()
                unlogged = trainer.counters.pop("unlogged", None)
                if unlogged:
                    self._conclude(done, unlogged["metrics"])
                while self._trained.step < last_step(trainer.steps, trainer.counters):
                    step = self._trained.step + 1
                    initial = self._evaluate(0, "initial/") if step == 1 else {}
                    with traced(self._folder.path / "profile") if step == profiled else contextlib.nullcontext():
                        metrics = self._step(step, initial)
                    self._conclude(step, metrics)
                self._rollouts.wait()
            except Interrupted as reason:
                self.save_trained()
                step = self._trained.step
                what = f"Stopped and saved after step {step}." if step else "Stopped before the first step had ended."
                raise Interrupted(f"{reason} {what} Run the same command to resume.".lstrip()) from None
            except BaseException as error:
                if hosts.is_raised_on_all(error):
                    self._rescue()
                raise
        return self._trained.step

    def _step(self, step: int, initial: Metrics) -> Metrics:
        meter = self._meter
        trainer = self._trainer
        meter.reset()
        for train_state in trainer.train_states.values():
            train_state.skipped_updates = 0
        start = time.perf_counter()
        outcome = trainer.step(step)
        skipped = sum(train_state.skipped_updates for train_state in trainer.train_states.values())
        trainer.counters["bad_steps_in_a_row"] = self._bad_steps() + 1 if skipped else 0

        def metrics_by_now() -> Metrics:
            speed = speed_metrics(meter, time.perf_counter() - start, self._peak_flops)
            return initial | outcome.metrics | {"skipped_updates": skipped} | speed

        self._rollouts.add(step, outcome.samples)
        self._mark_trained(step, metrics_by_now())  # The next line may raise the error of an earlier write.
        self._rollouts.start()
        metrics = metrics_by_now()  # Now they include the wait for that write.
        self._mark_trained(step, metrics)
        return metrics

    def _conclude(self, step: int, metrics: Metrics) -> None:
        """Evaluates, calls the callbacks, logs and saves, each if it is due."""
        settings = self._settings
        metrics = dict(metrics)  # `_mark_trained` has kept the original.
        is_last = step == self._trainer.steps
        is_evaluated = is_last or (settings.eval_every and step % settings.eval_every == 0)
        if is_evaluated:
            metrics |= self._evaluate(step, "eval/")
        if self._callbacks.are_given:  # They may read the step's samples.
            self._rollouts.wait()
        if self._callbacks.end_run(step, {"step": step, **metrics}) and not is_last:
            logger.info(f"A callback ends the run after step {step}.")
            if not is_evaluated:
                metrics |= self._evaluate(step, "eval/")
            self._trainer.counters["ended_early"] = {"step": step, "of": self._trainer.steps}
            is_last = True
        is_best = self._is_best(step, metrics)
        is_overdue = time.monotonic() - self._saved_at >= 60 * (settings.checkpoint.minutes or math.inf)
        by_host = hosts.gather([stop_requested(), is_overdue])
        stopping = any(stops for stops, _ in by_host)
        # After a step that was not finite, the weights may be ruined, and their checkpoint would replace a sound one.
        is_overdue = any(overdue for _, overdue in by_host) and not self._bad_steps()
        is_due = is_last or is_best or is_overdue or step % settings.checkpoint.every == 0
        line = {"step": step, **metrics, "perf/compilations": self._compilations.take()}
        # The step's line is written first, so that a checkpoint never lacks one.
        hosts.on_leader(lambda: self._tracker.add_step(line, durably=is_due or stopping))
        self._mark_trained(step)
        require_finite_steps(self._bad_steps())
        if stopping and not is_last:
            raise Interrupted
        if is_due:
            self._rollouts.wait()
            self._save()

    def _bad_steps(self) -> int:
        return self._trainer.counters.get("bad_steps_in_a_row", 0)

    def _mark_trained(self, step: int, unlogged: Metrics | None = None) -> None:
        counters = copy.deepcopy(self._trainer.counters)
        if unlogged:
            counters["unlogged"] = {"metrics": unlogged}
        self._trained = _Trained(step, counters, self._updates_begun())

    def _updates_begun(self) -> int:
        return sum(train_state.updates_begun for train_state in self._trainer.train_states.values())

    def _save(self) -> None:
        states = {role: train_state.arrays for role, train_state in self._trainer.train_states.items()}
        unwritten = self._rollouts.unwritten()
        counters = dict(self._trained.counters)
        if unwritten:
            counters["unwritten"] = unwritten
        self._checkpoints.save(self._trained.step, states, counters)
        self._saved = self._trained
        self._saved_at = time.monotonic()
        self._compilations.take()  # Those of the checksums belong to no step.

    def save_trained(self) -> None:
        """Returns once the last trained step is in a complete checkpoint."""
        try:
            self._checkpoints.wait()
        except Exception:
            if hosts.count() > 1:  # The others may not know of it.
                raise
        else:
            if self._saved is self._trained and self._trained.step in (0, *hosts.on_leader(self._checkpoints.steps)):
                return
        hosts.on_leader(self._folder.flush_metrics)
        self._save()
        self._checkpoints.wait()

    def _rescue(self) -> None:
        """Saves what it can after an error, without hiding that error."""
        step = self._trained.step
        flaw = None
        if self._updates_begun() != self._trained.updates_begun:
            flaw = f"Step {step + 1} had updated only part of the state"
        elif self._bad_steps() >= MOST_BAD_STEPS_IN_A_ROW:
            flaw = "The weights may be ruined"
        try:
            with explaining_storage_failures():
                if flaw:
                    self._checkpoints.wait()
                else:
                    self.save_trained()
                self._rollouts.unwritten()  # Waits, as nothing may write to the folder once its lock is gone.
        except Exception as error:
            logger.warning("The last steps could not be saved. Earlier checkpoints are unharmed.")
            if not hosts.is_raised_on_all(error):
                raise
        else:
            if flaw:
                logger.warning(f"{flaw}, so nothing after step {self._saved.step} is saved.")
            elif step:
                logger.info(f"Step {step} is saved. The same command resumes from there.")

    def _evaluate(self, step: int, prefix: str) -> Metrics:
        if not self._trainer.data.held_out:
            return {}
        start = time.perf_counter()
        outcome = self._trainer.evaluate(step)
        hosts.on_leader(lambda: self._folder.write_samples("evaluations", step, outcome.samples))
        self._tracker.show_evaluation(step, outcome.metrics)
        metrics = {prefix + name: value for name, value in outcome.metrics.items()}
        return metrics | {f"time/{prefix[:-1]}": time.perf_counter() - start}

    def _is_best(self, step: int, metrics: Metrics) -> bool:
        """Whether this step's evaluation is the best so far. If it is, this records it in the counters."""
        counters: dict[str, Any] = self._trainer.counters
        loss = metrics.get("eval/loss", metrics.get("eval/teacher/kl", math.nan))
        reward = metrics.get("eval/reward", math.nan)  # NaN also if an agent gives no reward, as in distillation.
        is_reward = not math.isnan(reward)
        merit = reward if is_reward else -loss
        if not self._settings.checkpoint.keep_best or math.isnan(merit):
            return False
        held_out = [dataset.fingerprint for dataset in self._trainer.data.held_out]
        if counters.get("best_on") == held_out:
            was_reward = counters.get("best_is_reward", "eval/reward" in metrics)
            if (is_reward, merit) <= (was_reward, counters["best_merit"]):  # Any reward counts for more than a loss.
                return False
        counters |= {"best_step": step, "best_merit": merit, "best_is_reward": is_reward, "best_on": held_out}
        return True
