"""Runs' configs as the rows of a table, under the names that overrides use."""

from collections.abc import Iterator, Sequence
from typing import Any

Rows = dict[str, list[str | None]]  # For each setting, each run's value, or None where a run has no such setting.


def settings_table(configs: Sequence[dict[str, Any]]) -> Rows:
    flat = [dict(_flattened(config, "")) for config in configs]
    return {name: [own.get(name) for own in flat] for settings in flat for name in settings}


def differing(rows: Rows) -> Rows:
    return {name: values for name, values in rows.items() if len(set(values)) > 1 and name != "run_dir"}


def _flattened(value: Any, path: str) -> Iterator[tuple[str, str]]:
    if isinstance(value, dict):
        for name, item in value.items():
            if name == "type":  # A part's class is shown under the part's own path.
                yield from _flattened(item, path or "stage")
            else:
                yield from _flattened(item, f"{path}.{name}".lstrip("."))
    elif isinstance(value, list) and any(isinstance(item, dict) for item in value):
        for index, item in enumerate(value):
            yield from _flattened(item, f"{path}[{index}]")
    else:
        yield path, str(value)
