"""Ready-made reward functions, for `config.RewardFunction`."""

import dataclasses
import importlib.util
import math
import re
from collections.abc import Collection, Iterable, Mapping
from typing import Any

from jaxrlhf import answers
from jaxrlhf.errors import UserError

__all__ = ["FinalAnswer", "Length", "Matches"]

_MOST_WORDS = 30  # In a reference without a mark. More are a worked solution, which no answer would ever equal.


@dataclasses.dataclass(frozen=True)
class FinalAnswer:
    """1 if the completion's final answer equals the one in `column`, else 0. None for a row without an answer.

    The final answer comes after any reasoning, and follows the last `####` or stands in the last `\\boxed{}`. Unless
    `strict`, a completion with neither is judged by its last number. With `symbolic`, math-verify may also find two
    expressions equal. The column may hold a list of accepted answers, or verl's dict with a `ground_truth`.
    """

    column: str = "answer"
    _: dataclasses.KW_ONLY
    strict: bool = True
    symbolic: bool = False

    def __post_init__(self) -> None:
        if self.symbolic and importlib.util.find_spec("math_verify") is None:
            raise UserError("FinalAnswer(symbolic=True) needs math-verify: install jaxrlhf with the extra [math].")

    def __call__(self, completions: list[Any], **columns: list[Any]) -> list[float | None]:
        rows = zip(completions, columns[self.column_among(columns)], strict=True)
        return [self._judge(_text(reply), _accepted(reference)) for reply, reference in rows]

    @property
    def candidate_columns(self) -> tuple[str, ...]:
        return (self.column, "reward_model") if self.column == "answer" else (self.column,)

    def column_among(self, columns: Collection[str]) -> str:
        column = next((name for name in self.candidate_columns if name in columns), None)
        if not column:
            raise UserError(f"FinalAnswer reads the column {self.column!r}, which the data does not have.")
        return column

    def require_readable(self, references: Iterable[Any], place: str) -> None:
        for number, reference in enumerate(references, 1):
            try:
                _accepted(reference)
            except UserError as error:
                raise UserError(
                    f"{place}, kept row {number:,}: {error} Fix it or leave it out with `map_fn`."
                ) from None

    def _judge(self, reply: str, accepted: list[str]) -> float | None:
        if not accepted:
            return None
        reply = answers.after_reasoning(reply)
        given = answers.marked_answer(reply)
        if given is None and not self.strict:
            given = answers.last_number(reply)
        if not given:
            return 0.0
        return float(any(answers.are_the_same(one, given, self.symbolic) for one in accepted))


def _accepted(reference: Any) -> list[str]:
    """The answers that a reference accepts. An empty reference gives an empty list."""
    if isinstance(reference, Mapping):
        for key in ("ground_truth", "target"):
            if key in reference:
                return _accepted(reference[key])
    if isinstance(reference, list | tuple):
        return [answer for item in reference for answer in _accepted(item)]
    if reference is None or (isinstance(reference, float) and math.isnan(reference)) or not str(reference).strip():
        return []
    if isinstance(reference, str | int | float):
        text = answers.after_reasoning(str(reference)).strip()
        marked = answers.marked_answer(text)
        if marked:
            return [marked]
        if text and len(text.split()) <= _MOST_WORDS and not re.search(r"####|\\boxed", text):
            return [text]
    raise UserError(
        f"FinalAnswer finds no answer in {reference!r:.200}. It takes a short answer, a text that marks one with "
        "#### or \\boxed{}, a list of those, or a dict with a `ground_truth`."
    )


@dataclasses.dataclass(frozen=True)
class Matches:
    """1 if the regular expression is found in the completion, or with `whole` matches all of it, else 0."""

    pattern: str
    _: dataclasses.KW_ONLY
    whole: bool = False

    def __post_init__(self) -> None:
        try:
            re.compile(self.pattern)
        except re.error as error:
            raise UserError(f"Matches: {self.pattern!r} is not a regular expression: {error}.") from error

    def __call__(self, completions: list[Any]) -> list[float]:
        find = re.fullmatch if self.whole else re.search
        return [float(find(self.pattern, _text(reply).strip(), re.DOTALL) is not None) for reply in completions]


@dataclasses.dataclass(frozen=True)
class Length:
    """1 for a completion of `target` tokens with its stop token, falling evenly to 0 at none and at twice as many."""

    target: int

    def __post_init__(self) -> None:
        if self.target < 1:
            raise UserError(f"Length.target must be at least 1, not {self.target}.")

    def __call__(self, completion_ids: list[list[int]]) -> list[float]:
        return [max(0.0, 1 - abs(len(ids) - self.target) / self.target) for ids in completion_ids]


def _text(completion: str | list[dict[str, str]]) -> str:
    return completion if isinstance(completion, str) else completion[-1]["content"]
