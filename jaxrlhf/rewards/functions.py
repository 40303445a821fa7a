"""Calls a user's reward function as TRL's GRPO trainer would, under a time limit."""

import asyncio
import concurrent.futures
import inspect
import math
import time
import traceback
from collections.abc import Awaitable, Collection, Sequence
from typing import Any

from jaxrlhf import config
from jaxrlhf.errors import RunError, UserError
from jaxrlhf.rewards.samples import Sample
from jaxrlhf.threads import in_background

Scores = list[float | None]
_ALWAYS_GIVEN = ("prompts", "completions", "completion_ids")


class FunctionScorer:
    def __init__(self, name: str, options: config.RewardFunction, columns: Collection[str]) -> None:
        self._name, self._fn, self._timeout = name, options.fn, options.timeout
        parameters = inspect.signature(options.fn).parameters.values()
        available = list(dict.fromkeys([*_ALWAYS_GIVEN, *columns]))
        named = {p.name: p for p in parameters if p.kind not in (p.VAR_KEYWORD, p.VAR_POSITIONAL)}
        if missing := [name for name, p in named.items() if p.default is p.empty and name not in available]:
            raise UserError(
                f"The reward {name} needs {missing[0]!r}, which the data does not have. "
                f"It can be given: {', '.join(available)}."
            )
        takes_all = any(p.kind is p.VAR_KEYWORD for p in parameters)
        self._keywords = [keyword for keyword in available if takes_all or keyword in named]
        self._loop: asyncio.AbstractEventLoop | None = None

    def score(self, samples: Sequence[Sample]) -> Scores:
        call = in_background(lambda: self._call(samples))
        if not concurrent.futures.wait([call], self._timeout).done:
            failure = f"did not answer within {self._timeout:g} s (RewardFunction.timeout)"
        elif error := call.exception():
            place = traceback.extract_tb(error.__traceback__)[-1]
            failure = f"raised {type(error).__name__}: {error} ({place.filename}, line {place.lineno})"
        else:
            return checked_scores(call.result(), samples, self._name)
        raise RunError(f"The reward {self._name} {failure}. {self._find_culprit(samples)}") from (
            call.exception() if call.done() else None
        )

    def _call(self, samples: Sequence[Sample]) -> Any:
        result = self._fn(**{keyword: [_argument(sample, keyword) for sample in samples] for keyword in self._keywords})
        return self._await(result) if inspect.isawaitable(result) else result

    def _await(self, awaitable: Awaitable[Any]) -> Any:
        if self._loop is None:  # One for all steps: clients and locks that the function keeps are tied to their loop.
            self._loop = asyncio.new_event_loop()
            in_background(self._loop.run_forever)
        return asyncio.run_coroutine_threadsafe(asyncio.wait_for(awaitable, None), self._loop).result()

    def _find_culprit(self, samples: Sequence[Sample]) -> str:
        """Tries the samples one at a time, for at most the time limit again."""
        tried: list[Sample] = []
        deadline = time.monotonic() + self._timeout

        def try_each() -> None:
            for sample in samples:
                if time.monotonic() < deadline:
                    tried.append(sample)
                    self._call([sample])

        search = in_background(try_each)
        if not concurrent.futures.wait([search], self._timeout).done:
            return f"Given the samples one at a time, it was still busy with {tried[-1]}."
        if search.exception():
            return f"Given the samples one at a time, it failed on {tried[-1]}."
        return "Given the samples one at a time, it did not fail."


def _argument(sample: Sample, keyword: str) -> Any:
    content = sample.prompt.content
    if keyword == "prompts":
        return content if isinstance(content, str) else [dict(turn) for turn in content]
    if keyword == "completions":
        return sample.completion if isinstance(content, str) else [{"role": "assistant", "content": sample.completion}]
    return list(sample.completion_ids) if keyword == "completion_ids" else sample.prompt.columns.get(keyword)


def checked_scores(result: Any, samples: Sequence[Sample], name: str) -> Scores:
    """One float for each sample. None and NaN both mean that the sample has no score."""
    values = result.tolist() if hasattr(result, "tolist") else result
    if not isinstance(values, list | tuple) or len(values) != len(samples):
        found = f"{len(values)} values" if isinstance(values, list | tuple) else f"a {type(result).__name__}"
        raise UserError(f"The reward {name} must give a list of {len(samples)} scores, one a sample, not {found}.")
    scores: Scores = []
    for value, sample in zip(values, samples, strict=True):
        number = value.item() if getattr(value, "shape", None) == () else value
        if number is not None and (not isinstance(number, int | float) or math.isinf(number)):
            raise UserError(f"The reward {name} gave {value!r}, not a finite number or None, for {sample}.")
        scores.append(None if number is None or math.isnan(number) else float(number))
    return scores
