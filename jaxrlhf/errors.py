"""The errors that commands report as one message, without a traceback."""

import difflib
from collections.abc import Iterable

from jaxrlhf.redaction import redact


class _WithoutSecrets(Exception):
    """Redacts its message, which often quotes a setting, a service or another error."""

    def __str__(self) -> str:
        return redact(super().__str__())


class UserError(_WithoutSecrets, ValueError):
    """A mistake in the config, the data or a model folder. Commands exit with 2."""


class RunError(_WithoutSecrets, RuntimeError):
    """A run cannot go on, for a reason that the message gives in full. Commands exit with 1."""


class HostError(RunError):
    """A `RunError` that other hosts may not have met, so that they may be waiting for this one."""


class DamagedCheckpoint(RunError):
    """A checkpoint does not hold what was saved."""


class DoesNotFit(Exception):
    """A plan needs more memory than its devices have. Commands exit with 3."""


class Interrupted(Exception):
    """A signal or a closed pipe stopped the run, and its last finished step is saved. Commands exit with 75."""


def suggest(name: str, choices: Iterable[str]) -> str:
    """A sentence that offers the closest choice, or all of them if none is close."""
    choices = list(choices)
    close = difflib.get_close_matches(name, choices, n=1)
    if close:
        return f"Did you mean {close[0]!r}?"
    return f"Choose from: {', '.join(choices)}."
