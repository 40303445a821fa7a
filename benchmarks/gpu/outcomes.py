"""How a check ends, other than by passing or crashing."""

from benchmarks.common import Figures


class Skipped(Exception):
    """It cannot be made on this machine."""


class Failed(Exception):
    def __init__(self, reason: str, figures: Figures) -> None:
        super().__init__(reason, figures)  # With both, it can be pickled.
        self.reason = reason
        self.figures = figures


def require(holds: bool, reason: str, figures: Figures) -> Figures:
    if not holds:
        raise Failed(reason, figures)
    return figures
