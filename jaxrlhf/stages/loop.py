"""The one training loop: resuming, stepping, evaluating, logging, saving and exporting."""

import contextlib
import logging
import math
import time
from pathlib import Path
from typing import Any

from jaxrlhf import config
from jaxrlhf.errors import Interrupted, RunError, UserError
from jaxrlhf.log import log_to_console, logger
from jaxrlhf.rollout.vllm.gpus import leave_room_for_vllm
from jaxrlhf.runtime import hosts
from jaxrlhf.runtime.allocator import keep_freed_memory
from jaxrlhf.runtime.attached import warn_of_mixed_cuda
from jaxrlhf.runtime.checkpoints import Checkpoints
from jaxrlhf.runtime.context import Context
from jaxrlhf.runtime.mesh import describe_devices
from jaxrlhf.runtime.programs import CompilationCounter, compiling_ahead, traced, use_compilation_cache
from jaxrlhf.runtime.record import changes_between, make_record
from jaxrlhf.runtime.run_folder import RunFolder
from jaxrlhf.runtime.signals import StopRequest
from jaxrlhf.stages.exports import describe_models, export_final, exported_step
from jaxrlhf.stages.offline import DPOStage, RewardStage, SFTStage
from jaxrlhf.stages.online import OnlineStage
from jaxrlhf.stages.stage import Metrics, Stage
from jaxrlhf.tracking.throughput import peak_flops
from jaxrlhf.tracking.tracker import Tracker

_MOST_BAD_STEPS_IN_A_ROW = 3


def make_stage(settings: config.Stage, context: Context) -> Stage:
    match settings:
        case config.PPO() | config.GRPO():
            return OnlineStage(settings, context)
        case config.SFT():
            return SFTStage(settings, context)
        case config.RewardTraining():
            return RewardStage(settings, context)
        case config.DPO():
            return DPOStage(settings, context)
    raise UserError(f"Cannot run a {type(settings).__name__}. Use config.PPO, GRPO, SFT, RewardTraining or DPO.")


def run_stage(settings: config.Stage, *, allow_changes: bool = False, profile: bool = False) -> Path:
    log_to_console()
    keep_freed_memory()
    leave_room_for_vllm(settings)
    context = Context.on_devices(settings.mesh, settings.microbatch_tokens)
    folder = RunFolder(settings.run_dir)
    if not hosts.is_leader():
        logger.setLevel(logging.ERROR)
    logger.info(f"Running on {describe_devices(context.mesh)}.")
    warn_of_mixed_cuda()
    use_compilation_cache()
    folder.read_record()  # Refuses a folder that is not ours, before the slower checks.
    stage, record = _prepare_on_all_hosts(settings, context)
    with contextlib.ExitStack() as stack:
        hosts.on_leader(lambda: stack.enter_context(folder.locked()))
        _require_shared(folder)
        hosts.on_leader(folder.warn_of_soft_delete)
        hosts.on_leader(lambda: _claim(folder, record, stage, allow_changes))
        checkpoints = stack.enter_context(Checkpoints(folder.checkpoints, settings.checkpoint.keep))
        done = max(checkpoints.steps(), default=0)
        if done == stage.steps == exported_step(folder):
            logger.info(f"This run has finished its {done} steps. Raise `steps` to go on.")
        else:
            with stage.running(), CompilationCounter() as compilations, compiling_ahead(stage.programs):
                _load(stage, settings.seed, checkpoints, done)
                _Loop(settings, stage, context, folder, checkpoints).train(done, compilations, profile)
            export_final(folder, stage.learners["actor"].model, stage.steps)
    return folder.export if folder.is_remote else Path(folder.export)


def _prepare_on_all_hosts(settings: config.Stage, context: Context) -> tuple[Stage, dict[str, Any]]:
    """The stage and its record. A mistake on any host is raised on all, and so is any difference between them."""
    stages = []

    def prepare() -> dict[str, Any]:
        stages.append(stage := make_stage(settings, context))
        fingerprints = {model.role: model.inventory.fingerprint() for model in stage.models}
        held_out = "".join(dataset.fingerprint for dataset in stage.data.held_out)
        return make_record(settings, fingerprints | {"data": stage.data.fingerprint, "eval_data": held_out})

    records = hosts.gather_results(prepare)
    for host, record in enumerate(records):
        if changes := changes_between(records[0], record, between_hosts=True):
            raise UserError(f"Host {host} has another run than host 0: {'; '.join(changes)}.")
    return stages[0], records[0]


def _require_shared(folder: RunFolder) -> None:
    """Each host writes its own part of a checkpoint, so separate folders would each hold a useless part."""
    if apart := hosts.not_sharing(folder.path):
        raise UserError(f"Host {apart[0]} does not see host 0's run folder. Use gs:// or a shared file system.")


def _claim(folder: RunFolder, record: dict[str, Any], stage: Stage, allow_changes: bool) -> None:
    """Writes the run's record, once it is sure that the folder's checkpoints belong to this run."""
    done, old = Checkpoints.latest_step(folder.checkpoints), folder.read_record()
    if not done and exported_step(folder):
        raise UserError(
            f"{folder.path} holds a finished run without checkpoints, which would be lost. Use another run_dir."
        )
    if done and old:
        if (changes := changes_between(old, record)) and not allow_changes:
            raise UserError(
                f"{folder.path} holds another run, at step {done}: {'; '.join(changes)}. "
                "Use another run_dir, or pass --allow-changes to go on from its checkpoint all the same."
            )
        if done > stage.steps:
            raise UserError(
                f"{folder.path} is at step {done}, past the {stage.steps} steps of this config. "
                "Raise `steps`, use another run_dir, or export an earlier checkpoint with `export --step`."
            )
        Checkpoints.require_shapes(folder.checkpoints, done, _shapes(stage))
    folder.write_record(record | {"models": describe_models(folder, stage)})
    folder.rewind(done)


def _shapes(stage: Stage) -> dict[str, Any]:
    return {role: learner.shapes for role, learner in stage.learners.items()}


def _load(stage: Stage, seed: int, checkpoints: Checkpoints, done: int) -> None:
    saved = {}
    if done:
        logger.info(f"Resuming after step {done}.")
        saved = checkpoints.restore_arrays(done, _shapes(stage))
        stage.counters |= checkpoints.restore_counters(done)
    for role, learner in stage.learners.items():
        learner.load(seed, saved.get(role))
    for model in stage.frozen_models:
        model.load()


class _Loop:
    def __init__(
        self, settings: config.Stage, stage: Stage, context: Context, folder: RunFolder, checkpoints: Checkpoints
    ) -> None:
        self._settings, self._stage, self._meter = settings, stage, context.meter
        self._folder, self._checkpoints = folder, checkpoints
        self._peak_flops = peak_flops(context.mesh)

    def train(self, done: int, compilations: CompilationCounter, profile: bool) -> None:
        settings, stage = self._settings, self._stage
        profiled = min(done + 2, stage.steps) if profile else None  # The first step compiles.
        tracker = Tracker(self._folder, done, stage.steps, writes=hosts.is_leader(), settings=settings)
        with tracker, StopRequest() as stop:
            for step in range(done + 1, stage.steps + 1):
                is_last = step == stage.steps
                metrics = self._evaluate(0, "initial/", tracker) if step == 1 else {}
                with traced(self._folder.path / "profile") if step == profiled else contextlib.nullcontext():
                    metrics |= self._step(step, tracker)
                if is_last or (settings.eval_every and step % settings.eval_every == 0):
                    metrics |= self._evaluate(step, "eval/", tracker)
                is_best, stopping = self._is_best(step, metrics), stop.on_any_host()
                saving = is_last or is_best or stopping or step % settings.checkpoint.every == 0
                # The step's line is written first, so that no checkpoint is ever ahead of the metrics.
                tracker.add_step({"step": step, **metrics, "perf/compilations": compilations.take()}, durably=saving)
                if stage.counters["bad_steps_in_a_row"] >= _MOST_BAD_STEPS_IN_A_ROW:
                    raise RunError(
                        f"The gradients of {_MOST_BAD_STEPS_IN_A_ROW} steps in a row were not finite, and were not "
                        "applied. Check the rewards' scale, lower the learning rate, or set dtype='float32'."
                    )
                if saving:
                    states = {role: learner.state for role, learner in stage.learners.items()}
                    self._checkpoints.save(step, states, stage.counters)
                if stopping and not is_last:
                    self._checkpoints.wait()
                    raise Interrupted(f"Stopped and saved after step {step}. Run the same command to go on.")

    def _step(self, step: int, tracker: Tracker) -> Metrics:
        meter, stage = self._meter, self._stage
        meter.reset()
        for learner in stage.learners.values():
            learner.skipped_updates = 0
        start = time.perf_counter()
        outcome = stage.step(step)
        tracker.add_samples("rollouts", step, outcome.samples)
        seconds = time.perf_counter() - start
        skipped = sum(learner.skipped_updates for learner in stage.learners.values())
        stage.counters["bad_steps_in_a_row"] = stage.counters.get("bad_steps_in_a_row", 0) + 1 if skipped else 0
        return {
            **outcome.metrics,
            "skipped_updates": skipped,
            "time/step": seconds,
            **{f"time/{phase}": spent for phase, spent in meter.seconds.items()},
            "perf/tokens_per_second": meter.tokens / seconds,
            "perf/mfu": meter.flops / seconds / self._peak_flops,
        }

    def _evaluate(self, step: int, prefix: str, tracker: Tracker) -> Metrics:
        if not self._stage.data.held_out:
            return {}
        start = time.perf_counter()
        outcome = self._stage.evaluate(step)
        tracker.add_samples("evaluations", step, outcome.samples)
        tracker.show_evaluation(step, outcome.metrics)
        metrics = {prefix + name: value for name, value in outcome.metrics.items()}
        return metrics | {f"time/{prefix[:-1]}": time.perf_counter() - start}

    def _is_best(self, step: int, metrics: Metrics) -> bool:
        counters: dict[str, Any] = self._stage.counters
        merit = metrics.get("eval/reward", -metrics.get("eval/loss", math.nan))
        if not self._settings.checkpoint.keep_best or math.isnan(merit):
            return False
        held_out = [dataset.fingerprint for dataset in self._stage.data.held_out]
        if counters.get("best_on") == held_out and merit <= counters["best_merit"]:
            return False
        counters |= {"best_step": step, "best_merit": merit, "best_on": held_out}
        return True
