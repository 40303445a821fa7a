"""Reads a tool call from left to right. What does not fit raises `ValueError`, so nothing is passed over."""

import ast
import json
import re
from collections.abc import Callable, Iterable
from typing import Any

_GEMMA_STRING = r'(?s)<\|"\|>(.*?)<\|"\|>'
_CONSTANTS = {"true": True, "false": False, "null": None, "none": None}


def unique(pairs: Iterable[tuple[str, Any]]) -> dict[str, Any]:
    found: dict[str, Any] = {}
    for key, value in pairs:
        if key in found:
            raise ValueError(f"{key} is given twice.")
        found[key] = value
    return found


JSON = json.JSONDecoder(object_pairs_hook=unique)
_JSON_WITH_LINE_BREAKS = json.JSONDecoder(strict=False)


class Cursor:
    def __init__(self, text: str) -> None:
        self.text = text
        self.position = 0

    def skip(self, pattern: str) -> re.Match[str] | None:
        """Moves past white space and then the pattern, if that follows."""
        space = re.compile(r"\s*").match(self.text, self.position)
        assert space
        found = re.compile(pattern).match(self.text, space.end())
        if found:
            self.position = found.end()
        return found

    def take(self, pattern: str) -> re.Match[str]:
        found = self.skip(pattern)
        if not found:
            raise ValueError(f"Expected {pattern}")
        return found

    def find(self, pattern: str) -> tuple[str, re.Match[str] | None]:
        """Moves past the pattern's next match, or else to the end. Gives the text before it, too."""
        start = self.position
        found = re.compile(pattern).search(self.text, start)
        self.position = found.end() if found else len(self.text)
        end = found.start() if found else len(self.text)
        return self.text[start:end], found

    def json(self, decoder: json.JSONDecoder = JSON) -> Any:
        self.take("")
        value, self.position = decoder.raw_decode(self.text, self.position)
        return value

    def literal(self) -> Any:
        """A value as JSON, Python or Gemma 4 writes it."""
        if self.skip(r"\{"):
            return unique(self.items(self._entry, r"\}"))
        if self.skip(r"\["):
            return self.items(self.literal, r"\]")
        constant = self.skip(r"([Tt]rue|[Ff]alse|null|None)\b")
        if constant:
            return _CONSTANTS[constant[0].lower()]
        gemma_string = self.skip(_GEMMA_STRING)
        if gemma_string:
            return gemma_string[1]
        python_string = self.skip(r"'(?:[^'\\\n]|\\.)*'")
        if python_string:
            try:
                return ast.literal_eval(python_string[0])
            except SyntaxError as error:
                raise ValueError(error) from None
        return self.json(_JSON_WITH_LINE_BREAKS)

    def items(self, read_one: Callable[[], Any], closer: str) -> list[Any]:
        """Reads items that have commas between them, up to and with `closer`."""
        found = []
        while not self.skip(closer):
            found.append(read_one())
            self.take(f",|(?={closer})")
        return found

    def _entry(self) -> tuple[str, Any]:
        bare = self.skip(r"[^\s'\"<:,{}[\]][^:,{}<]*")
        key = bare[0].strip() if bare else self.literal()
        if not isinstance(key, str):
            raise ValueError("A key is not a string.")
        self.take(":")
        return key, self.literal()
