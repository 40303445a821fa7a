"""Ready-made reward functions, for `config.RewardFunction`."""

import dataclasses
import importlib.util
import re
from fractions import Fraction
from typing import Any

from jaxrlhf.errors import UserError

__all__ = ["FinalAnswer", "Length", "Matches"]

_NUMBER = re.compile(r"(?:(?<![\w)])-)?\$?(?:(?:\d{1,3}(?:,\d{3})+(?!\d)|\d+)(?:\.\d+|/\d+)?|(?<![\w.])\.\d+)")
_LONGEST_NUMBER = 100


@dataclasses.dataclass(frozen=True)
class FinalAnswer:
    """1 if the reply's final answer equals the one in `column`, else 0. None for a row without an answer.

    The final answer follows the last `####`, or stands in the last `\\boxed{}`. Unless `strict`, a reply with neither
    is judged by its last number. With `symbolic`, math-verify decides whether two expressions are equal.
    """

    column: str = "answer"
    _: dataclasses.KW_ONLY
    strict: bool = True
    symbolic: bool = False

    def __post_init__(self) -> None:
        if self.symbolic and importlib.util.find_spec("math_verify") is None:
            raise UserError("FinalAnswer(symbolic=True) needs math-verify: install jaxrlhf with the extra [math].")

    def __call__(self, completions: list[Any], **columns: list[Any]) -> list[float | None]:
        if self.column not in columns:
            raise UserError(f"FinalAnswer reads the column {self.column!r}, which the data does not have.")
        rows = zip(completions, columns[self.column], strict=True)
        return [None if answer in (None, "") else self._judge(_text(reply), str(answer)) for reply, answer in rows]

    def _judge(self, reply: str, reference: str) -> float:
        expected, given = _marked_answer(reference) or reference.strip(), _marked_answer(reply)
        if given is None and not self.strict:
            given = next(reversed(_NUMBER.findall(reply)), None)
        if given is None:
            return 0.0
        if self.symbolic:
            return float(_symbolically_equal(expected, given))
        if _NUMBER.fullmatch(expected) and (value := _only_number(expected)) is not None:
            return float(_only_number(given) == value)
        return float(given.strip(" .$").casefold() == expected.strip(" .$").casefold())


@dataclasses.dataclass(frozen=True)
class Matches:
    """1 if the regular expression is found in the reply, or with `whole` matches all of it, else 0."""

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
    """1 for a reply of `target` tokens, its stop token included, falling evenly to 0 at none and at twice as many."""

    target: int

    def __post_init__(self) -> None:
        if self.target < 1:
            raise UserError(f"Length.target must be at least 1, not {self.target}.")

    def __call__(self, completion_ids: list[list[int]]) -> list[float]:
        return [max(0.0, 1 - abs(len(ids) - self.target) / self.target) for ids in completion_ids]


def _text(completion: str | list[dict[str, str]]) -> str:
    return completion if isinstance(completion, str) else completion[-1]["content"]


def _marked_answer(text: str) -> str | None:
    hashes, box = text.rfind("####"), text.rfind("\\boxed{")
    if hashes > box:
        return text[hashes + len("####") :].strip().partition("\n")[0]
    if box >= 0:
        start, depth = box + len("\\boxed{"), 1
        for index in range(start, len(text)):
            depth += {"{": 1, "}": -1}.get(text[index], 0)
            if depth == 0:
                return text[start:index].strip()
    return None


def _only_number(text: str) -> Fraction | None:
    """The value of "$1,000 in all" or "\\frac{1}{2}". An answer that offers several numbers has none."""
    text = re.sub(r"\\[dt]?frac\{(\d+)\}\{(\d+)\}", r"\1/\2", text.replace("{,}", ",").replace("\\$", "$"))
    numbers = _NUMBER.findall(text.replace("\u2212", "-"))
    if len(numbers) != 1 or len(numbers[0]) > _LONGEST_NUMBER or re.search(r"/0+$", numbers[0]):
        return None
    return Fraction(numbers[0].replace(",", "").replace("$", ""))


def _symbolically_equal(expected: str, given: str) -> bool:
    import math_verify

    # Its own time limits use signals, which only the main thread may. The reward's limit applies instead.
    parsed = [math_verify.parse(f"\\boxed{{{text}}}", parsing_timeout=None) for text in (expected, given)]
    return math_verify.verify(*parsed, timeout_seconds=None)
