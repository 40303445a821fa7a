"""How a check ends, other than by passing or crashing."""

from typing import Any

Figures = dict[str, Any]


class Skipped(Exception):
    """It cannot be made on this machine."""


class Failed(Exception):
    def __init__(self, reason: str, figures: Figures) -> None:
        super().__init__(reason)
        self.reason, self.figures = reason, figures


def require(holds: bool, reason: str, figures: Figures) -> Figures:
    if not holds:
        raise Failed(reason, figures)
    return figures
