"""The prompts that a curriculum leaves out, as they have been solved."""

import itertools
import json
from collections.abc import Collection, Iterable, Sequence

Row = tuple[int, int]  # The number of a source, and an index into its dataset.


class Resting:
    """The solved prompts that are left out for `rest` steps.

    `stored` is what `as_text` gave after `steps` steps. A source whose data has changed since then begins afresh.
    """

    def __init__(self, rest: int, fingerprints: Sequence[str], stored: str, steps: int) -> None:
        self._rest = rest
        self._keys = [f"{source} {fingerprint}" for source, fingerprint in enumerate(fingerprints)]
        by_key = json.loads(stored)
        # For each source, the step that solved each index, the oldest first.
        self._solved: list[dict[int, int]] = [dict(by_key.get(key, [])) for key in self._keys]
        self.end_step(steps, [])

    @property
    def count(self) -> int:
        return sum(map(len, self._solved))

    def rows(self, source: int) -> Collection[int]:
        return self._solved[source].keys()

    def wake_oldest(self, source: int, count: int) -> list[int]:
        """Ends the rest of the `count` oldest rows, and gives their indices. They repeat if the source has fewer."""
        oldest = list(itertools.islice(self._solved[source], count))
        for index in oldest:
            del self._solved[source][index]
        return list(itertools.islice(itertools.cycle(oldest), count))

    def end_step(self, step: int, solved: Iterable[Row]) -> None:
        """The `solved` rows begin their rest, and those that have had theirs come back."""
        for source, index in solved:
            self._solved[source].pop(index, None)  # It is the newest now.
            self._solved[source][index] = step
        self._solved = [{index: at for index, at in own.items() if step - at < self._rest} for own in self._solved]

    def as_text(self) -> str:
        """The state as JSON text, which is cheap to copy."""
        return json.dumps({key: list(own.items()) for key, own in zip(self._keys, self._solved, strict=True)})
