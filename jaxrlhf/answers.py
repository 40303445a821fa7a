"""Finds the final answer in a text, and tells whether two answers are the same. In doubt, they are not."""

import re
from fractions import Fraction
from typing import Any, NamedTuple

from jaxrlhf.runtime import alarms

_DIGITS = r"(?:\d{1,3}(?:,\d{3})+(?!\d)|\d+)(?:\.\d+|/\d+)?|\.\d+"
_LONGEST_ANSWER = 1000
_SYMBOLIC_SECONDS = 5
# Words that change or hedge the number beside them. Any other word after a number is taken for its unit.
_NO_UNITS = re.compile(
    r"(hundred|thousand|million|billion|trillion|dozen|lakh|crore|grand|mil|pair|score|gross)s?|pi|squared|cubed"
    r"|(hal(f|ve)|third|quarter|fourth|fifth|sixth|seventh|eighth|ninth|tenth|\w+(ie|ed|nd|on)th)s?|factorial|root|sqrt"
    r"|one|two|three|four|five|six|seven|eight|nine|ten|or|nor|not|no|never|maybe|than|least|most|plus|minus"
    r"|over|divided|power|mod|log|exp|sin|cos|tan|is|wrong|incorrect|false|point|negative"
)
_SHORT_UNITS = "mm|cm|km|kg|mg|ml|ft|in|lb|oz|hr|mi|yd|sq|am|pm|of|to|on|an|at|by"
_QUANTITY = re.compile(
    r"(?:(?P<lead>[a-z][a-z' ]*?) ?(?:[=:]| (?:is|are|was|equals):?) ?)?"
    rf"(?P<sign>[-+]?) ?[$€£¥]? ?(?P<inner_sign>-?)(?P<digits>{_DIGITS})(?:e(?P<exponent>[-+]?\d{{1,3}}))?"
    rf" ?(?P<unit>(?:%|°[cf]?|[$€£¥]|\\text\{{[a-z ./%]+\}}(?:\^\{{?[23]\}}?)?|(?:{_SHORT_UNITS})\b(?:\^[23])?"
    r"|(?<= )[a-z]{3,}\b(?:[ /-][a-z]+)*| )*)"
)
_SPELLINGS = (
    (r"[−–—]", "-"),
    (r"\\[dtc]frac", r"\\frac"),
    (r"\\(textbf|textrm|mathrm|mathbf|mbox)\b", r"\\text"),
    (r"\{,\}|,\\!", ","),
    (r"\\(left|right|displaystyle)\b|\\!", ""),
    (r"(?<![\w)])\*\*(\S(?:.*?\S)?)\*\*(?![\w(])|^\*\*|\*\*(?=\.?$)", r"\1"),  # Bold type, and not a power.
    (r"\\[,;: ]|~|\s+", " "),
    (r"\^\{?\\circ\}?", "°"),
    (r"\\([$%])", r"\1"),
    (r"\\frac ?(\d)(\d)", r"\\frac{\1}{\2}"),
    (r"^ ?(?:\$(.*)\$|\\\((.*)\\\))[ .]*$", r"\1\2"),
    (r"^ ?\\text\{([^{}]*)\}[ .]*$", r"\1"),
    (r"^(-?) ?\\frac\{(-?\d+)\}\{(\d+)\}", r"\1\2/\3"),
)


class Quantity(NamedTuple):
    value: Fraction
    unit: str


def after_reasoning(text: str) -> str:
    """The text after the reasoning. It is empty if the reasoning has not ended."""
    answer = re.split(r"</think>|\[/THINK\]", text)[-1]
    return "" if re.search(r"<think>|\[THINK\]", answer) else answer


def marked_answer(text: str) -> str | None:
    """What follows the last `####` or stands in the last box, whichever is later. A Markdown heading is no answer."""
    boxes = list(re.finditer(r"\\(?:boxed|fbox)\s*(\{|(?<= )[^\s${]+)", text))
    for mark in reversed(list(re.finditer(r"(?<!#)####(?!#)", text))):
        if boxes and boxes[-1].start() > mark.start():
            break
        line, _, rest = text[mark.end() :].strip().partition("\n")
        if quantity(line) or not (rest.strip() or boxes):
            return line
        if re.search(r"\d", line) and not rest.strip():  # Another answer that cannot be read takes back a box too.
            return line
    if not boxes:
        return None
    if boxes[-1][1] != "{":
        return boxes[-1][1].rstrip(".")
    return _before_closing_brace(text[boxes[-1].end() :])


def _before_closing_brace(text: str) -> str | None:
    """The text up to the brace that closes one opened before it, or None if that never closes."""
    depth = 1
    for brace in re.finditer(r"(?<!\\)[{}]", text):
        depth += 1 if brace[0] == "{" else -1
        if depth == 0:
            return text[: brace.start()].strip()
    return None


def last_number(text: str) -> str | None:
    """The last number in the text. None if a word such as "million" follows it, or it is a part of an expression."""
    text = re.sub(*_SPELLINGS[0], text)
    numbers = list(re.finditer(rf"(?:(?<![\w)])-)?\$?(?<![\w.])(?:{_DIGITS})", text))
    if not numbers:
        return None
    before = text[: numbers[-1].start()]
    after = text[numbers[-1].end() :]
    word = re.match(r" *([A-Za-z]*)", after)
    is_scaled = word and word[1].lower() not in ("is", "or", "not", "no") and _NO_UNITS.fullmatch(word[1].lower())
    is_part = re.search(r"([\^_√]|sqrt|\})[{(]?$", before[-9:]) or re.match(r" ?(\^|\\pi|\\sqrt|π)", after)
    return None if is_scaled or is_part else numbers[-1][0]


def normalised(answer: str) -> str:
    """The answer without the differences that only typesetting makes."""
    for pattern, replacement in _SPELLINGS:
        answer = re.sub(pattern, replacement, answer)
    return answer.strip().removesuffix(".").strip()


def quantity(answer: str) -> Quantity | None:
    """The value of "$1,000 in all" or "x = \\frac{1}{2}". None unless the answer is one plain number."""
    if len(answer) > _LONGEST_ANSWER:
        return None
    found = _QUANTITY.fullmatch(normalised(answer).lower())
    if not found:
        return None
    unit = re.findall(r"[a-z]+|\S", re.sub(r"\\text|[{}.]", " ", found["unit"]))
    lead = set((found["lead"] or "").split())
    if (
        any(map(_NO_UNITS.fullmatch, unit))
        or lead & {"step", "not", "never", "wrong"}
        or re.search("/0+$", found["digits"])
    ):
        return None
    sign = -1 if (found["sign"] + found["inner_sign"]).count("-") == 1 else 1
    value = sign * Fraction(found["digits"].replace(",", "")) * Fraction(10) ** int(found["exponent"] or 0)
    return Quantity(value, " ".join(unit))


def are_the_same(expected: str, given: str, symbolic: bool) -> bool:
    if max(len(expected), len(given)) > _LONGEST_ANSWER:
        return False
    one = quantity(expected)
    other = quantity(given)
    if one and other:
        return one.value == other.value and (one.unit == other.unit or not (one.unit and other.unit))
    return _as_text(expected) == _as_text(given) or (symbolic and _symbolically_equal(expected, given))


def _as_text(answer: str) -> str:
    text = re.sub(r"^\((\w)\)$", r"\1", normalised(answer))
    text = re.sub(r"([\^_])\{(\w)\}(?!\w)", r"\1\2", text)  # x^{2} is x^2.
    text = re.sub(r"(?<![\w.]) | (?![\w.])", "", text)  # Only spaces between words or numbers matter.
    return text.casefold() if re.fullmatch(r"[\w' -]*", text) else text


def _symbolically_equal(expected: str, given: str) -> bool:
    import math_verify

    # math-verify would ignore words such as "million", and take the right side of an inequality or an equation.
    texts = [normalised(text) for text in (expected, given)]
    hedges = [
        {word for word in re.findall(r"(?<![\\a-z])[a-z]+", text.lower()) if _NO_UNITS.fullmatch(word)}
        for text in texts
    ]
    if hedges[0] != hedges[1]:
        return False
    limit: Any = _SYMBOLIC_SECONDS if alarms.work_here() else None
    parsed = [math_verify.parse(f"\\boxed{{{text}}}", parsing_timeout=limit) for text in texts]
    return math_verify.verify(*parsed, float_rounding=15, timeout_seconds=limit)
