"""Why rows are left out, and the count of them."""

from collections.abc import Iterable
from dataclasses import dataclass, field
from typing import Any

from jaxrlhf.errors import UserError
from jaxrlhf.log import logger

GIVE_UP_AFTER = 1000  # If so many rows at the start are all malformed, the rest are not worth the wait.
_EXAMPLES_SHOWN = 3
_NOTABLE_SHARE = 0.1  # Of rows that are too long.


class Skipped(UserError):
    """A row that is not used. Rows are counted by `reason`; `detail` is about this one row."""

    def __init__(self, reason: str, detail: str = "") -> None:
        super().__init__(f"{reason} ({detail})" if detail else reason)
        self.reason = reason
        self.detail = detail


class BadRow(Skipped):
    """A row that is malformed, as against one that a rule drops. Too many of these stop the run."""


class TooLong(Skipped):
    def __init__(self, limit: int, detail: str = "") -> None:
        super().__init__(f"over {limit:,} tokens", detail)


@dataclass
class Tally:
    """What became of a source's rows. Every row that is read is kept, dropped or bad."""

    kept: int = 0
    dropped: dict[str, int] = field(default_factory=dict)
    bad: dict[str, int] = field(default_factory=dict)
    examples: dict[str, list[str]] = field(default_factory=dict)
    """The first few rows for each reason."""
    notes: dict[str, int] = field(default_factory=dict)
    """Kept rows that were changed, by what was done."""
    columns: dict[str, dict[str, int]] = field(default_factory=dict)
    """For each column, the kept rows in which it went into the "tokens", and those with other "text" or "values"."""
    too_long: int = 0
    """How many of the dropped rows were too long."""
    variables: dict[str, Any] | None = None
    """The chat template's variables that all kept rows set alike. None: every row is raw text."""

    @property
    def read(self) -> int:
        return self.kept + sum(self.dropped.values()) + sum(self.bad.values())

    def keep(self, notes: Iterable[str], columns: dict[str, str]) -> None:
        self.kept += 1
        for note in sorted(notes):
            self.notes[note] = self.notes.get(note, 0) + 1
        for name, use in columns.items():
            uses = self.columns.setdefault(name, {})
            uses[use] = uses.get(use, 0) + 1

    def note_variables(self, options: dict[str, Any]) -> None:
        """Keeps the variables that all rows set alike. Lists, such as tools, are left out as parts of the prompt."""
        own = {name: value for name, value in options.items() if isinstance(value, str | int | float)}
        earlier = own if self.variables is None else self.variables
        self.variables = {name: value for name, value in earlier.items() if own.get(name) == value}

    def skip(self, location: str, why: Skipped) -> None:
        counts = self.bad if isinstance(why, BadRow) else self.dropped
        counts[why.reason] = counts.get(why.reason, 0) + 1
        if isinstance(why, TooLong):
            self.too_long += 1
        if counts[why.reason] <= _EXAMPLES_SHOWN:
            self.examples.setdefault(why.reason, []).append(f"{location}: {why.detail}" if why.detail else location)

    def check(self, name: str, max_bad_fraction: float) -> None:
        """Stops the run if nothing is kept, or too much is malformed."""
        bad = sum(self.bad.values())
        if not self.read:
            raise UserError(f"{name} has no rows.")
        if not self.kept:
            raise UserError(f"{name}: none of {self.read:,} rows can be used.{self._list(self.bad | self.dropped)}")
        if bad / self.read > max_bad_fraction:
            raise UserError(
                f"{name}: {bad:,} of {self.read:,} rows are malformed, which is more than {max_bad_fraction:.0%}. "
                f"Fix them, or raise the source's max_bad_fraction to skip them.{self._list(self.bad)}"
            )

    def check_lengths(self, name: str, setting: str, max_long_fraction: float) -> None:
        """Stops the run if so many rows are too long that the rest are no fair sample. `setting` names the limit."""
        share = self.too_long / (self.too_long + self.kept)
        facts = f"{name}: {self.too_long:,} of {self.too_long + self.kept:,} rows are too long for {setting}."
        if share > max_long_fraction:
            raise UserError(
                f"{facts} Raise that, or raise the source's max_long_fraction to use only the short rows."
                f"{self._list(self.dropped)}"
            )
        if share > _NOTABLE_SHARE and max_long_fraction < 1:
            logger.warning(f"{facts} Only the others are used.")

    def log(self, name: str) -> None:
        dropped = "".join(f"; dropped {count:,}: {reason}" for reason, count in self.dropped.items())
        logger.info(f"{name}: kept {self.kept:,} of {self.read:,} rows{dropped}.")
        if self.bad:
            logger.warning(f"{name}: skipped {sum(self.bad.values()):,} malformed.{self._list(self.bad)}")
        for note, count in self.notes.items():
            logger.info(f"{name}: {count:,} row(s) {note}.")

    def _list(self, counts: dict[str, int]) -> str:
        text = ""
        for reason, count in counts.items():
            text += f"\n  {count:,} x {reason}"
            for example in self.examples[reason]:
                text += f"\n    {example}"
        return text
