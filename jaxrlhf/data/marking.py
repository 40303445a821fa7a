"""Tokens as text, with brackets around those that have loss."""

import itertools
from collections.abc import Callable, Iterable, Sequence

OPEN = "⟦"
CLOSE = "⟧"
_TOKENS_BEFORE_A_RUN = 4
_TYPED_BRACKETS = {ord(mark): ascii(mark).strip("'") for mark in (OPEN, CLOSE)}  # They must not pass for ours.

Spell = Callable[[list[int]], str]


def mark_targets(ids: Sequence[int], mask: Iterable[int], spell: Spell, before: Sequence[int] = ()) -> str:
    """The text of `ids`, with brackets around the masked ones. `before` are earlier tokens, which are not shown."""
    whole = [*before, *ids]
    start = len(before)
    runs = []
    for is_target, run in itertools.groupby(mask):
        end = start + len(list(run))
        # Each run is decoded after a few tokens: SentencePiece would drop the space that opens it.
        context = max(start - _TOKENS_BEFORE_A_RUN, 0)
        text = spell(whole[context:end])[len(spell(whole[context:start])) :]
        text = text.translate(_TYPED_BRACKETS)
        runs.append(f"{OPEN}{text}{CLOSE}" if is_target else text)
        start = end
    return "".join(runs)
