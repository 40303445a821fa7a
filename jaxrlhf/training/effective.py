"""The values that a run uses for the settings that its config leaves open."""

from collections.abc import Mapping
from typing import Any

from jaxrlhf.config.overrides import apply_overrides
from jaxrlhf.runtime.context import Context
from jaxrlhf.storage.earlier_records import completed
from jaxrlhf.storage.recorded_settings import by_path, kept_values, plain
from jaxrlhf.training.state import RunState, Settings


def as_it_began(settings: Settings, record: dict[str, Any] | None) -> Settings:
    """The settings, with the values that the recorded run used for the open ones, whatever today's defaults are."""
    return settings if record is None else _with_values(settings, kept_values(completed(record), settings))


def as_it_runs(settings: Settings, state: RunState, context: Context) -> Settings:
    """The settings, with the values that the run has chosen. Those that only change speed or memory stay open."""
    values = state.chosen_settings()
    for path, value in by_path(plain(settings)).items():
        if value is None and path.endswith(".dtype"):
            values[path] = context.platform.dtype
        elif value is None and path.endswith(".train_embeddings"):
            values[path] = False
    return _with_values(settings, values)


def _with_values(settings: Settings, values: Mapping[str, Any]) -> Settings:
    return apply_overrides(settings, [f"--config.{path}={value}" for path, value in values.items()])
