"""What the launcher tells its user."""

import sys
import time


class LaunchError(Exception):
    """Ends the launcher with one message and an exit status."""

    status = 1


class UsageError(LaunchError):
    status = 2


def say(message: str) -> None:
    print(f"{time.strftime('%H:%M:%S')} {message}", file=sys.stderr, flush=True)
