"""A tracker is a convenience, so its failure costs one warning and never the run."""

import contextlib
from collections.abc import Iterator

from jaxrlhf.log import logger


class FailureGuard:
    """Notes a tracker's first error."""

    def __init__(self, tracker: str) -> None:
        self._tracker = tracker
        self.has_failed = False

    @contextlib.contextmanager
    def catching(self) -> Iterator[None]:
        try:
            yield
        except Exception as error:
            if not self.has_failed:
                logger.warning(f"{self._tracker} logging has stopped: {type(error).__name__}: {error}")
            self.has_failed = True
