"""Reward functions that other processes import too, so this module must stay light."""

import contextlib
import os
import signal
import time
from pathlib import Path


def odd_share(completion_ids):
    return [1.7 * sum(token % 2 for token in ids) / len(ids) - 0.4 + 0.1 * len(ids) for ids in completion_ids]


def half_solved(completion_ids, easy):
    return [float(is_easy or ids[0] % 2) for ids, is_easy in zip(completion_ids, easy, strict=True)]


def from_the_third(step):
    return 2.0 * (step >= 3)


def above_the_worst(rewards):
    return rewards - rewards.min(1, keepdims=True)


_calls = []


def troubled(completion_ids):
    """Notes how many samples each call had, and on its third call does what $TROUBLE says."""
    _calls.append(len(completion_ids))
    with open(os.environ["CALLS"], "a") as file:
        print(len(completion_ids), file=file)
    trouble = os.environ.get("TROUBLE") if len(_calls) >= 3 else None
    if trouble == "raise":
        raise ValueError("no score today")
    if trouble == "hang":
        time.sleep(600)
    if trouble == "lock":
        eval("9**9**9")
    if trouble in ("SIGTERM", "SIGINT", "SIGHUP", "SIGKILL"):
        os.kill(os.getpid(), getattr(signal, trouble))
    return odd_share(completion_ids)


def unreliable(completion_ids):
    """Raises while the file at $OUTAGE exists. If that says "once", it deletes the file."""
    outage = Path(os.environ.get("OUTAGE", "/nonexistent"))
    if outage.exists():
        if outage.read_text() == "once":
            outage.unlink()
        raise ConnectionError("the judge is down")
    return odd_share(completion_ids)


def sabotage(completion_ids):
    """In the run at $SABOTAGE, kills the managed vLLM server in step 2 and the trainer in step 5."""
    if run := os.environ.get("SABOTAGE"):
        step = 1 + len(Path(run, "metrics.jsonl").read_text().splitlines())
        if step == 2 and not Path(run, "killed").exists():
            Path(run, "killed").touch()
            for server in (child for keeper in _children(os.getpid()) for child in _children(keeper)):
                os.kill(server, signal.SIGKILL)
        if step == 5:
            os.kill(os.getpid(), signal.SIGKILL)
    return odd_share(completion_ids)


def _children(process):
    found = []
    for file in Path("/proc").glob("[0-9]*/stat"):
        with contextlib.suppress(OSError):
            if int(file.read_text().rpartition(")")[2].split()[1]) == process:
                found.append(int(file.parent.name))
    return found
