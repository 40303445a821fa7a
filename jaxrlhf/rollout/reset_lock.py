"""Keeps other code from running during an environment's plain `reset`, which is one that is not async.

Games seed the global random numbers there. If other code drew from them meanwhile, the episodes of a group would get
different problems.
"""

import asyncio
import contextlib
import random
from collections.abc import AsyncIterator

import numpy as np


class ResetLock:
    """Plain resets take turns, and no answer starts while one waits or runs.

    Once a reset has been seen to move those numbers, resets also wait for the answers under way. Other environments
    are spared that, as it would make every overlapped step wait for its slowest tool.
    """

    def __init__(self) -> None:
        self._one_reset = asyncio.Lock()
        self._resets: set[asyncio.Future] = set()
        self._answers: set[asyncio.Future] = set()
        self._moves_global_state = False

    @contextlib.asynccontextmanager
    async def for_reset(self) -> AsyncIterator[None]:
        async with _among(self._resets), self._one_reset:
            if self._moves_global_state and self._answers:
                await asyncio.wait(self._answers)
            before = _global_state()
            try:
                yield
            finally:
                self._moves_global_state |= _global_state() != before

    @contextlib.asynccontextmanager
    async def for_answer(self) -> AsyncIterator[None]:
        while self._resets:
            await asyncio.wait(self._resets)
        async with _among(self._answers):
            yield


@contextlib.asynccontextmanager
async def _among(under_way: set[asyncio.Future]) -> AsyncIterator[None]:
    """Keeps a future in `under_way` during the block, and resolves it at the end, so that others can wait for it."""
    ended = asyncio.get_running_loop().create_future()
    under_way.add(ended)
    try:
        yield
    finally:
        under_way.remove(ended)
        ended.set_result(None)


def _global_state() -> tuple[object, ...]:
    return random.getstate(), [np.asarray(part).tobytes() for part in np.random.get_state()]
