"""Scores with a user's function, and decides what a failed call means."""

import concurrent.futures
import contextlib
import time
from collections.abc import Collection, Iterator, Sequence
from typing import Any

from jaxrlhf import config
from jaxrlhf.batching.packing import consecutive
from jaxrlhf.data.episode import Episode, from_sources
from jaxrlhf.errors import Interrupted, RunError, UserError
from jaxrlhf.log import logger
from jaxrlhf.rewards.keywords import AT_THE_START, CallLog, Keywords, TrainerState
from jaxrlhf.rewards.scores import SKIPPED, CallFailed, Score, checked_scores, pause_before
from jaxrlhf.rewards.workers import WorkerPool
from jaxrlhf.runtime import runner
from jaxrlhf.runtime.signals import stop_requested
from jaxrlhf.threads import in_background
from jaxrlhf.user_code import exception_in_words

_LEAST_PATIENCE = 120.0  # Seconds without any success, after which a batch's other calls are not tried.

Part = tuple[int, ...]  # The samples of one call, by their places in the batch.


class FunctionScorer:
    def __init__(self, name: str, options: config.RewardFunction, columns: Collection[str]) -> None:
        self.name = name
        self.options = options
        self.retries = 0
        self._keywords = Keywords(options.fn, name, columns)
        self._workers = WorkerPool(name, options) if options.isolate else None
        # The most calls at once. A function in this process may keep state, so it gets one at a time.
        self.width = self._workers.width if self._workers else 1
        self._thread: runner.Thread = "own_or_main"
        self._has_ended = False

    @contextlib.contextmanager
    def running(self) -> Iterator[None]:
        resources = contextlib.closing(self._workers) if self._workers else runner.running()
        with resources:
            try:
                yield
            finally:
                self._has_ended = True

    def score(
        self, episodes: Sequence[Episode], group_size: int = 1, state: TrainerState = AT_THE_START
    ) -> list[Score]:
        options = self.options
        batch = _Batch(self, episodes, state)
        groups = [tuple(group) for group in consecutive(len(episodes), group_size)]
        all_samples = tuple(range(len(episodes)))
        failures = batch.attempt(groups if options.isolate else [all_samples])
        for retry in range(1, options.retries + 1):
            if not failures:
                break
            self._require_going_on()
            if retry == 1:
                part, failure = next(iter(failures.items()))
                logger.warning(f"The reward {self.name} {failure}. Trying again on the samples{batch.origin(part)}.")
            time.sleep(pause_before(retry))
            self.retries += len(failures)
            failures = batch.attempt(list(failures))
        if not failures:
            return batch.scores
        self._require_going_on()
        part, failure = next(iter(failures.items()))
        if options.on_error == "stop":
            raise RunError(
                f"The reward {self.name} {failure}. {batch.find_culprit(part)} To go on without such samples, set "
                f"on_error='skip', or raise `retries` from {options.retries}."
            ) from failure.__cause__
        batch.salvage(list(failures), groups)
        skipped = tuple(index for index, score in enumerate(batch.scores) if score == SKIPPED)
        if skipped:
            logger.warning(
                f"{len(skipped)} of {len(episodes)} samples are left out, as the reward {self.name} {failure}. "
                f"It failed on samples{batch.origin(skipped)}."
            )
        return batch.scores

    def call(self, episodes: Sequence[Episode], state: TrainerState) -> list[Score]:
        if self._has_ended:
            raise Interrupted("The run has ended.")
        log = CallLog()
        keywords = self._keywords(episodes, state, log)
        if self._workers:
            return checked_scores(self._workers.call(keywords, log), episodes, self.name, log)

        def reward() -> Any:
            return self.options.fn(**keywords)

        result, error = runner.result_of(runner.Call(reward, self.options.timeout, self._thread).outcome)
        if isinstance(error, runner.NeedsMainThread):
            self._thread = "main"
            return self.call(episodes, state)
        if isinstance(error, runner.TimedOut):
            raise CallFailed.by_timeout(self.options.timeout, error.place)
        if error is not None:
            raise CallFailed(f"raised {exception_in_words(error)}") from error
        return checked_scores(result, episodes, self.name, log)

    def _require_going_on(self) -> None:
        if stop_requested():  # The signal may be why the call has failed.
            raise Interrupted(f"The reward {self.name} failed while the run was stopping.")


class _Batch:
    """The calls for one batch of samples, and the scores that they have given so far."""

    def __init__(self, scorer: FunctionScorer, episodes: Sequence[Episode], state: TrainerState) -> None:
        self._scorer = scorer
        self._episodes = episodes
        self._state = state
        self._options = scorer.options
        self.scores: list[Score] = [SKIPPED] * len(episodes)
        self._patience = max(_LEAST_PATIENCE, (self._options.retries + 3) * self._options.timeout)
        self._last_success = time.monotonic()
        self._last_failure: CallFailed | None = None

    def attempt(self, parts: Sequence[Part]) -> dict[Part, CallFailed]:
        """A call for each part, as many at a time as the caller allows. Gives those that failed, in order."""
        waiting = iter(parts)  # The threads share this iterator.
        failures: dict[Part, CallFailed] = {}

        def work() -> None:
            for part in waiting:
                failure = self._score(part)
                if failure:
                    failures[part] = failure

        pending = {in_background(work) for _ in range(min(self._scorer.width, len(parts)))}
        while pending:
            done, pending = runner.wait(pending, until=concurrent.futures.FIRST_EXCEPTION)
            for thread in done:
                thread.result()
        return dict(sorted(failures.items()))

    def salvage(self, failed: list[Part], groups: list[Part]) -> None:
        """Finds the samples that fail alone. The rest of a group is scored together, as a function may compare them."""
        if not set(failed) <= set(groups):
            failed = list(self.attempt(groups))
        failed = [group for group in failed if len(group) > 1]
        culprits = self.attempt([(index,) for group in failed for index in group])
        rests = [tuple(index for index in group if (index,) not in culprits) for group in failed]
        self.attempt([rest for rest in rests if len(rest) > 1])

    def find_culprit(self, part: Part) -> str:
        """Tries the samples one at a time, for about the time limit again."""
        if len(part) == 1:
            return f"It was given {self._episodes[part[0]]}."
        deadline = time.monotonic() + self._options.timeout
        for index in part:
            try:
                self._scorer.call([self._episodes[index]], self._state)
            except CallFailed as failure:
                outcome = "was still busy with" if failure.is_timeout else "failed on"
                return f"Given the samples one at a time, it {outcome} {self._episodes[index]}."
            except UserError:  # It needs whole groups.
                break
            if time.monotonic() > deadline:
                break
        return f"No single sample{self.origin(part)} was found to cause it."

    def origin(self, part: Part) -> str:
        return from_sources(self._episodes[index] for index in part)

    def _score(self, part: Part) -> CallFailed | None:
        """Writes the part's scores, and gives its failure, if any. After long without a success, it makes no call."""
        scores: list[Score] = [SKIPPED] * len(part)
        failure = self._last_failure
        if not failure or time.monotonic() - self._last_success < self._patience:
            try:
                scores = self._scorer.call([self._episodes[index] for index in part], self._state)
                failure = None
                self._last_success = time.monotonic()
            except CallFailed as error:
                failure = error
                self._last_failure = error
        for index, score in zip(part, scores, strict=True):
            self.scores[index] = score
        return failure
