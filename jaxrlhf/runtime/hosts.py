"""Keeps several hosts in agreement. With one host, all of it is trivial."""

import contextlib
import json
import os
import sys
import traceback
import uuid
from collections.abc import Callable, Iterator
from typing import Any

import jax
import numpy as np
from etils import epath
from jax.experimental import multihost_utils

from jaxrlhf.errors import Interrupted, RunError, UserError

_SMALLEST_MESSAGE = 1 << 16  # Sizes are rounded up, as each new one is a compilation.


def is_leader() -> bool:
    """The host that writes the run folder, apart from checkpoints."""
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
        outcome = {"result": work()}
    except (UserError, RunError, OSError) as error:
        outcome = {"error": str(error), "by_user": isinstance(error, UserError)}
    outcomes = gather(outcome)
    for host, outcome in enumerate(outcomes):
        if "error" in outcome:
            raise (UserError if outcome["by_user"] else RunError)(f"On host {host}: {outcome['error']}")
    return [outcome["result"] for outcome in outcomes]


def on_leader(work: Callable[[], Any]) -> Any:
    """Runs `work` on the leader while the others wait, and gives all hosts its result."""
    return gather_results(lambda: work() if is_leader() else None)[0]


def own_share(items: int) -> slice:
    """This host's part of so many items. It may be empty."""
    host, hosts = jax.process_index(), count()
    return slice(items * host // hosts, items * (host + 1) // hosts)


@contextlib.contextmanager
def ending_at_once_on_crash() -> Iterator[None]:
    """At an ordinary exit JAX waits for the other hosts, which after a crash are waiting for this one."""
    try:
        yield
    except (Exception, KeyboardInterrupt) as error:
        if count() == 1 or isinstance(error, UserError | RunError | Interrupted):
            raise
        traceback.print_exc()
        sys.stderr.flush()
        os._exit(1)


def not_sharing(folder: epath.Path | None) -> list[int]:
    """The hosts in whose `folder` a file that the leader has put in its own does not appear."""
    if count() == 1:
        return []
    probe = (folder or epath.Path()) / f".shared-{on_leader(lambda: uuid.uuid4().hex)}"
    on_leader(lambda: folder and probe.touch())
    seen = gather(bool(folder) and probe.exists())
    on_leader(lambda: folder and probe.unlink())
    return [host for host, sees in enumerate(seen) if not sees]
