"""Reward functions that other processes import too, so this module must stay light."""

import os
import signal
import time


def odd_share(completion_ids):
    return [1.7 * sum(token % 2 for token in ids) / len(ids) - 0.4 + 0.1 * len(ids) for ids in completion_ids]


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
    if trouble in ("SIGTERM", "SIGINT", "SIGKILL"):
        os.kill(os.getpid(), getattr(signal, trouble))
    return odd_share(completion_ids)
