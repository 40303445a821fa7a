"""Keeps several hosts in agreement. With one host, all of it is trivial."""

import json
import uuid
from collections.abc import Callable
from typing import Any

import jax
import numpy as np
from etils import epath
from jax.experimental import multihost_utils

from jaxrlhf.errors import DamagedCheckpoint, HostError, Interrupted, RunError, UserError
from jaxrlhf.runtime.storage_failures import explaining_storage_failures

_SMALLEST_MESSAGE = 1 << 16  # Sizes are rounded up, as each new one is a compilation.
_SHARED_ERRORS = (Interrupted, UserError, DamagedCheckpoint, RunError)  # If hosts differ, the first kind is raised.


def is_leader() -> bool:
    """Whether this is the host that writes the run folder. All hosts write its checkpoints."""
    return jax.process_index() == 0


def count() -> int:
    return jax.process_count()


def gather(value: Any) -> list[Any]:
    """Every host's JSON value, in the hosts' order. All hosts must call it."""
    if count() == 1:
        return [value]
    message = json.dumps(value).encode()
    longest = int(multihost_utils.process_allgather(np.int32(len(message))).max())
    padded = message.ljust(max(_SMALLEST_MESSAGE, 1 << longest.bit_length()))
    return [json.loads(row.tobytes()) for row in multihost_utils.process_allgather(np.frombuffer(padded, np.uint8))]


def gather_results(work: Callable[[], Any]) -> list[Any]:
    """Every host's result of `work`. If it raises one of our errors on any host, it is raised on all."""
    if count() == 1:
        return [work()]
    try:
        with explaining_storage_failures():
            outcome = {"result": work()}
    except (*_SHARED_ERRORS, OSError) as error:
        kind = next((kind for kind in _SHARED_ERRORS if isinstance(error, kind)), RunError)
        outcome = {kind.__name__: str(error)}
    outcomes = gather(outcome)
    for kind in _SHARED_ERRORS:
        for host, outcome in enumerate(outcomes):
            if kind.__name__ in outcome:
                raise kind(f"On host {host}: {outcome[kind.__name__]}")
    return [outcome["result"] for outcome in outcomes]


def is_raised_on_all(error: BaseException) -> bool:
    """Whether all hosts have this error. If not, the others may be anywhere, and this one cannot work with them."""
    return count() == 1 or (isinstance(error, _SHARED_ERRORS) and not isinstance(error, HostError))


def on_leader(work: Callable[[], Any]) -> Any:
    """Runs `work` on the leader while the others wait, and gives all hosts its result."""
    return gather_results(lambda: work() if is_leader() else None)[0]


def on_each(work: Callable[[], Any]) -> Any:
    """Runs `work` on every host, and returns this host's result. One of our errors on any host is raised on all."""
    results = []
    gather_results(lambda: results.append(work()))
    return results[0]


def not_sharing(folder: epath.Path | None) -> list[int]:
    """The hosts in whose `folder` a file that the leader has put in its own does not appear."""
    if count() == 1:
        return []
    probe = (folder or epath.Path()) / f".shared-{on_leader(lambda: uuid.uuid4().hex)}"
    on_leader(lambda: folder and probe.touch())
    seen = gather(bool(folder) and probe.exists())
    on_leader(lambda: folder and probe.unlink())
    return [host for host, sees in enumerate(seen) if not sees]
