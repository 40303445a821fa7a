"""A user's callbacks, which are called after each step and may end the run."""

import inspect
from collections.abc import Callable, Sequence
from typing import Any

import numpy as np

from jaxrlhf.errors import RunError, UserError
from jaxrlhf.runtime import hosts
from jaxrlhf.user_code import accepted_keywords, exception_in_words, function_name

_KEYWORDS = ("step", "metrics")


class Callbacks:
    def __init__(self, functions: Sequence[Callable[..., Any]] | Callable[..., Any] | None = ()) -> None:
        if callable(functions):
            functions = [functions]
        self._functions = [(fn, _keywords_of(fn)) for fn in functions or ()]
        self.are_given = hosts.on_leader(lambda: bool(self._functions))

    def end_run(self, step: int, metrics: dict[str, Any]) -> bool:
        """Calls each of them on the leader, and tells all hosts whether any has returned True."""

        def call(fn: Callable[..., Any], keywords: list[str] | None) -> bool:
            plain = {name: np.asarray(value).item() for name, value in metrics.items()}
            given = {"step": step, "metrics": plain}
            try:
                result = fn(step, plain) if keywords is None else fn(**{name: given[name] for name in keywords})
            except Exception as error:
                if hosts.count() == 1:
                    raise
                # Only our own errors reach the other hosts, which must take part in the save.
                raise RunError(f"The callback {function_name(fn)} raised {exception_in_words(error)}.") from error
            return isinstance(result, bool | np.bool_) and bool(result)

        if not self.are_given:
            return False
        return any(hosts.on_leader(lambda: [call(fn, keywords) for fn, keywords in self._functions]))


def _keywords_of(fn: Any) -> list[str] | None:
    """The keywords to call it with, or None if it takes the step and the metrics by position."""
    if not callable(fn) or inspect.iscoroutinefunction(fn):
        raise UserError(f"A callback is a plain function of `step` and `metrics`, not {fn!r:.100}.")
    try:
        signature = inspect.signature(fn)
    except ValueError:  # Some built-in functions, such as `print`, have none.
        return None
    names_both = set(_KEYWORDS) <= set(signature.parameters)
    if not names_both and _takes_two_by_position(signature):
        return None
    return accepted_keywords(fn, _KEYWORDS, f"The callback {function_name(fn)}")


def _takes_two_by_position(signature: inspect.Signature) -> bool:
    """Parameters with a default do not count, as they are meant for something else."""
    try:
        signature.bind(*_KEYWORDS)
    except TypeError:
        return False
    first_two = list(signature.parameters.values())[:2]
    return all(parameter.default is parameter.empty for parameter in first_two)
