"""Finds where a string ends a turn. Both engines use it, so they stop on the same token."""

import bisect
from collections.abc import Sequence

from jaxrlhf.data.tokenizer import Tokenizer


class StopStrings:
    def __init__(self, strings: Sequence[str], tokenizer: Tokenizer) -> None:
        self.strings, self._tokenizer = strings, tokenizer
        self.reach = max((len(string.encode()) for string in strings), default=0)  # The most tokens that one spans.

    def end(self, earlier: Sequence[int], new: Sequence[int]) -> int | None:
        """How many of a turn's `new` tokens it takes to complete one, if they do."""

        def is_complete(count: int) -> bool:
            text = self._tokenizer.spell([*earlier[-self.reach :], *new[:count]])
            return any(string in text for string in self.strings)

        return 1 + bisect.bisect_left(range(1, len(new)), True, key=is_complete) if is_complete(len(new)) else None
