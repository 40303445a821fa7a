"""The work of `evaluate`."""

import dataclasses
from typing import Any

from jaxrlhf import config
from jaxrlhf.commands.output import OutputFile
from jaxrlhf.errors import UserError
from jaxrlhf.runtime import hosts
from jaxrlhf.storage.run_folder import RunFolder, redact_samples
from jaxrlhf.training.loop import make_trainer_on_all_hosts
from jaxrlhf.training.running import on_devices


def evaluate_stage(settings: config.Stage, model: str | None, out: str | None) -> dict[str, float]:
    with on_devices(settings) as context:
        if not settings.holds_out:
            raise UserError("The config has no held-out data. Give it eval_data or eval_fraction.")
        if out is not None and not isinstance(settings, config.Online):
            raise UserError(f"{type(settings).__name__} samples nothing, so there is nothing to write to --out.")
        file = None if out is None else hosts.on_each(lambda: OutputFile(out, [*settings.data, *settings.eval_data]))
        began_with = hosts.on_leader(lambda: _data_choices(settings.run_dir))
        evaluated = settings if model is None else _with_model(settings, model)
        trainer = make_trainer_on_all_hosts(evaluated, context, began_with)
        if not trainer.data.held_out:
            raise UserError("Nothing is held out, as all the rows have the same prompt.")
        with trainer.running():
            trainer.train_states["actor"].model.load(settings.seed)  # Neither a critic nor an optimiser is needed.
            for frozen in trainer.frozen_models:
                frozen.load()
            outcome = trainer.evaluate(0)
        if file:
            hosts.on_leader(lambda: file.write(redact_samples(outcome.samples)))
    return {f"eval/{name}": value for name, value in outcome.metrics.items()}


def _data_choices(run_dir: str) -> dict[str, Any] | None:
    """The stored run's data choices, so that all models are scored by its rules and none of its prompts is held out."""
    try:
        record = RunFolder(run_dir).read_record()
    except UserError:  # An evaluation needs no run folder.
        return None
    return None if record is None else dict(record.get("data_choices", {}))


def _with_model(settings: Any, path: str) -> config.Stage:
    """The config with another model to measure. If its own model was the reference, that stays the reference."""
    field = "actor" if isinstance(settings, config.Online) else "model"
    original = getattr(settings, field)
    changes = {field: dataclasses.replace(original, path=path, revision=None, base=None)}
    if getattr(settings, "reference", original) is None and getattr(settings, "needs_reference", True):
        changes["reference"] = original
    if isinstance(settings, config.Online):
        changes["kl"] = dataclasses.replace(settings.kl, reference_ema=None)
    return dataclasses.replace(settings, **changes)
