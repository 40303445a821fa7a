"""Reads a thumb up or down."""

from collections.abc import Collection
from typing import Any

from jaxrlhf.data.messages import normal_key
from jaxrlhf.data.skipping import BadRow
from jaxrlhf.errors import UserError

LABEL_COLUMNS = ("label", "kto_tag")  # As TRL and LLaMA-Factory have it.
_UP = ("true", "1", "1.0", "+1", "yes", "up", "thumbs_up", "good", "positive", "desirable", "👍")
_DOWN = ("false", "0", "0.0", "-1", "-1.0", "no", "down", "thumbs_down", "bad", "negative", "undesirable", "👎")
_NOTES = {value: f"have the label {value}, which counts as bad" for value in ("0", "-1")}


def read_label(columns: dict[str, Any], notes: set[str]) -> bool:
    values = {normal_key(key): value for key, value in columns.items()}
    value = next((values[name] for name in LABEL_COLUMNS if values.get(name) is not None), "")
    word = "_".join(str(value).lower().split())
    if not word:
        raise BadRow("no `label` says whether the completion is good", f"the other columns are {list(columns)!r:.200}")
    if word not in _UP + _DOWN:
        raise BadRow(
            "`label` is not true or false, 1 or 0: turn a rating into those with `map_fn`", f"it is {value!r:.60}"
        )
    note = _NOTES.get(word.removesuffix(".0"))
    if note:
        notes.add(note)
    return word in _UP


def require_two_labels(notes: Collection[str], title: str) -> None:
    if all(note in notes for note in _NOTES.values()):
        raise UserError(f"{title} has the labels 0 and -1, so 0 may mean neither good nor bad. Use `map_fn` to say.")
