"""Finds where a string ends a turn. Both engines use it, so they stop on the same token."""

import bisect
import re
from collections.abc import Sequence

from jaxrlhf.data.reasoning import ends_in_reasoning, style_of
from jaxrlhf.data.tokenizer import Tokenizer

_LONGEST_TAG = 32  # In tokens.


class StopStrings:
    """A stop string counts only in the answer, after any reasoning. One that has a reasoning tag counts anywhere."""

    def __init__(self, strings: Sequence[str], tokenizer: Tokenizer) -> None:
        self.strings = strings
        self.tokenizer = tokenizer
        self.style = style_of(tokenizer)
        self.anywhere = [string for string in strings if tokenizer.has_legacy_rules or self.style.tags.search(string)]
        self.reach = max([_LONGEST_TAG, *(len(string.encode()) for string in strings)])  # The most tokens in one.


class StopWatch:
    """Follows one turn as it grows, at a cost that does not depend on its length so far."""

    def __init__(self, strings: StopStrings, prompt: Sequence[int], sampled: Sequence[int] = ()) -> None:
        self._stops = strings
        self.is_reasoning = ends_in_reasoning(strings.tokenizer, prompt)
        self._tail: list[int] = []
        self._move_on(list(sampled), strings.tokenizer.spell(sampled))

    @property
    def next_strings(self) -> list[str]:
        """The strings at which an engine that knows nothing of reasoning should stop, so that the turn is checked."""
        return [*self._stops.style.endings, *self._stops.anywhere] if self.is_reasoning else list(self._stops.strings)

    def add(self, new: Sequence[int]) -> int | None:
        """How many of the `new` tokens it takes to end the turn, if they do."""
        spell = self._stops.tokenizer.spell
        ids = [*self._tail, *new]
        seen = len(spell(self._tail).rstrip("\ufffd"))  # The next token may complete a character.
        text = spell(ids)
        if not self._has_stop(text, seen):
            self._move_on(ids, text)
            return None

        def is_complete(count: int) -> bool:
            return self._has_stop(spell([*self._tail, *new[:count]]), seen)

        return 1 + bisect.bisect_left(range(1, len(new)), True, key=is_complete)

    def _move_on(self, ids: list[int], text: str) -> None:
        tag = self._last_tag(text)
        if tag:
            self.is_reasoning = bool(tag["open"])
        self._tail = ids[-self._stops.reach :]

    def _has_stop(self, text: str, seen: int) -> bool:
        """Whether a stop string that counts ends after the first `seen` characters."""
        for string in self._stops.strings:
            start = text.find(string, max(seen - len(string) + 1, 0))
            while start >= 0:
                if string in self._stops.anywhere or self._ends_in_answer(text[: start + len(string)]):
                    return True
                start = text.find(string, start + 1)
        return False

    def _ends_in_answer(self, text: str) -> bool:
        tag = self._last_tag(text)
        if not tag:
            return not self.is_reasoning
        return not tag["open"] and bool(text[tag.end() :].strip())

    def _last_tag(self, text: str) -> re.Match[str] | None:
        tags = list(self._stops.style.tags.finditer(text))
        return tags[-1] if tags else None
