"""A `Policy`'s models and its run folder, from the start to the end."""

import contextlib
import time
from collections.abc import Sequence
from typing import Any

from jaxrlhf import config
from jaxrlhf.config.policy import Policy as Settings
from jaxrlhf.core.actor import Actor
from jaxrlhf.core.frozen import Frozen, open_reference
from jaxrlhf.hf.folder import open_model
from jaxrlhf.hf.pretrained import Pretrained
from jaxrlhf.log import logger
from jaxrlhf.runtime import hosts
from jaxrlhf.runtime.context import Context
from jaxrlhf.runtime.programs import CompilationCounter
from jaxrlhf.storage.checkpoints import Checkpoints
from jaxrlhf.storage.record import make_record
from jaxrlhf.storage.run_folder import RunFolder
from jaxrlhf.tracking.throughput import peak_flops, speed_metrics
from jaxrlhf.tracking.tracker import Tracker
from jaxrlhf.training.effective import as_it_began, as_it_runs
from jaxrlhf.training.exports import export_final, write_record
from jaxrlhf.training.own_loop.rows import Rows
from jaxrlhf.training.own_loop.sampling import Sampling
from jaxrlhf.training.resuming import permitted_changes, resume
from jaxrlhf.training.starting import holding, make_on_all_hosts, record_of_all_hosts, tell_of_open_settings

_USUAL_MAX_TOKENS = 1024


class Run:
    """A `RunState`. Making it checks everything, loads nothing and writes nothing."""

    def __init__(self, given: Settings, folder: RunFolder, context: Context, allow_changes: bool) -> None:
        self.folder = folder
        self.context = context
        self._allow_changes = allow_changes
        self._stack = contextlib.ExitStack()
        earlier = hosts.on_leader(lambda: folder.read_record() if Checkpoints.latest_step(folder.checkpoints) else None)
        self.settings = hosts.on_each(lambda: as_it_began(given, earlier))
        make_on_all_hosts(self._describe_models, context)

        self.step = 0
        self.train_states = {"actor": self.actor.train_state}
        self.frozen_models: list[Pretrained] = []
        self.counters: dict[str, Any] = {"samples_in_step": 0, "bad_steps_in_a_row": 0}
        self.stop_ids: Sequence[int] = self.actor.model.folder.stop_ids()
        self.sampling: config.Rollout | None = self.settings.rollout
        self.rows = Rows(self.actor.model.folder, self.max_tokens)
        self.sampler = Sampling(self.actor.model, self.settings.rollout, self.max_tokens, self.counters)
        used = as_it_runs(self.settings, self, context)
        self._record = record_of_all_hosts(lambda: make_record(used, self.fingerprints(), self.stop_ids, given))

    def _describe_models(self) -> None:
        settings = self.settings
        context = self.context
        folder = open_model(settings.model)
        self.max_tokens = settings.max_tokens or min(_USUAL_MAX_TOKENS, folder.architecture.max_positions)
        folder.require_positions(self.max_tokens, "max_tokens")
        model = Pretrained("model", folder, settings.model, context, trained=True, longest=self.max_tokens)
        shape = context.batch_shape(self.max_tokens)
        self.actor = Actor(model, shape, usual_rate=config.Stage.usual_rate, temperature=settings.temperature)
        # The reference loads at its first use. It is described now, so that the sampler leaves memory for it.
        self.reference = open_reference(None, model, context, self.max_tokens)
        self.initial = Frozen(self.reference, self.actor.shape, **self.actor.distribution)

    def fingerprints(self) -> dict[str, str]:
        model = self.actor.model
        return {"model": model.inventory.fingerprint(), "tokenizer": model.folder.tokenizer.lasting_fingerprint()}

    def chosen_settings(self) -> dict[str, Any]:
        rate = self.actor.train_state.optimizer.learning_rate
        return {"max_tokens": self.max_tokens, "model.optimizer.learning_rate": rate}

    def require_able_to_stop(self) -> None:
        model = self.actor.model
        if self.stop_ids and all(map(model.cannot_learn, self.stop_ids)):
            model.refuse_untrained_stop(self.stop_ids[0])

    def permitted_changes(self) -> list[str]:
        return hosts.on_leader(lambda: permitted_changes(self.folder, self._record, self, self._allow_changes))

    def open(self) -> None:
        """Takes the folder, and goes on from its last save."""
        tokenizer = self.actor.model.folder.tokenizer
        with contextlib.ExitStack() as stack:
            stack.enter_context(holding(self.folder))
            changes = self.permitted_changes()
            tell_of_open_settings(self._record)
            self._checkpoints = Checkpoints(self.folder.checkpoints, self.settings.keep)
            self.step = resume(self, self.settings.seed, self.folder, self._checkpoints, self._record, changes)
            self._saved_step = self.step
            self._stored_template = tokenizer.hf.chat_template
            if self.counters.get("has_template"):
                tokenizer.use_plain_template()
                self._store_template()
            self._peak_flops = peak_flops(self.context.mesh)
            self._compilations = stack.enter_context(CompilationCounter())
            self._tracker = stack.enter_context(Tracker(self.folder, self.step, None, writes=hosts.is_leader()))
            stack.callback(self.sampler.close)
            self._stack = stack.pop_all()
        self._step_began = time.perf_counter()

    def close(self) -> None:
        if self.step > self._saved_step:
            logger.warning(f"{self.folder.path} is left at step {self._saved_step}. Step {self.step} was not saved.")
        self._stack.close()

    def take_speed(self) -> dict[str, float]:
        """The speed metrics since the last call."""
        began = self._step_began
        self._step_began = time.perf_counter()
        speed = speed_metrics(self.context.meter, self._step_began - began, self._peak_flops)
        self.context.meter.reset()
        return speed | {"perf/compilations": self._compilations.take()}

    def log(self, metrics: dict[str, float], lines: list[dict[str, Any]]) -> None:
        if lines and hosts.is_leader():
            self.folder.write_samples("rollouts", self.step, self.folder.read_samples("rollouts", self.step) + lines)
        self._tracker.add_step({"step": self.step, **metrics}, durably=False)

    def save(self) -> None:
        """Saves a checkpoint. At step 0 it needs none, as a new start would make the same state."""
        self._store_template()
        hosts.on_leader(self.folder.flush_metrics)
        if self.step:
            compilations = self._compilations.count
            self._checkpoints.save(self.step, {"actor": self.actor.train_state.arrays}, self.counters)
            self._checkpoints.wait()
            self._saved_step = self.step
            self._compilations.count = compilations  # Those of the checksums belong to no step.

    def export(self) -> None:
        self._store_template()
        hosts.on_leader(self.folder.flush_metrics)
        if self.step > self._saved_step:
            self.save()
        export_final(self.folder, self.actor.model, self.step, self._checkpoints.wait)

    def _store_template(self) -> None:
        """Rewrites the record if a base model has got the plain chat template, which its exports must then have."""
        template = self.actor.model.folder.tokenizer.hf.chat_template
        if template != self._stored_template:
            hosts.on_leader(lambda: write_record(self.folder, self.folder.require_record(), self))
            self._stored_template = template
            self.counters["has_template"] = True
