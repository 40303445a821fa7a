"""Sees one run through to its end. All state is in the cloud, so a new launcher carries on where one left off."""

import dataclasses
import sys
import time
from collections.abc import Callable, Sequence
from pathlib import Path
from typing import TypeVar

from tpu_scripts import workers
from tpu_scripts.bundle import Job, hide_tokens
from tpu_scripts.cloud import GcloudError, Hardware, Slice
from tpu_scripts.messages import LaunchError, UsageError, say

T = TypeVar("T")

# 143 is a SIGTERM that came before the trainer could catch it.
_RESUMABLE = {"75", "143", "rebooted"}
_INSTALL_TRIES = 3


@dataclasses.dataclass(frozen=True)
class Limits:
    max_restarts: int = 10
    poll_seconds: float = 30
    grace_seconds: float = 120
    retry_seconds: float = 900
    silence_seconds: float = 7200


class Interruption(Exception):
    """The run stopped through no fault of its own."""


class SliceLost(Interruption):
    """The run needs another slice."""


class RunFailed(LaunchError):
    """Running again would fail again."""

    def __init__(self, message: str, status: int = 1) -> None:
        super().__init__(message)
        self.status = status


def retry(call: Callable[[], T], limits: Limits, check: Callable[[], object] = lambda: None) -> T:
    """Repeats a gcloud call until it works or time is up. `check` may raise if there is no point in going on."""
    deadline = None
    while True:
        try:
            return call()
        except GcloudError as error:
            check()
            if deadline is None:
                deadline = time.monotonic() + limits.retry_seconds
                say(f"{error}\nTrying again for up to {limits.retry_seconds:g} s.")
            elif time.monotonic() > deadline:
                raise
        time.sleep(limits.poll_seconds)


def release(tpu: Slice, limits: Limits) -> None:
    def delete_if_there() -> None:
        if tpu.request():
            tpu.delete()

    say(f"Releasing {tpu.id}.")
    retry(delete_if_there, limits)  # Google can refuse while a request is between two states.
    say(f"{tpu.id} is released.")


@dataclasses.dataclass
class Supervisor:
    tpu: Slice
    hardware: Hardware
    job: Job
    archive: Path
    limits: Limits
    keep: bool
    holds_slice: bool = False  # True whenever a slice may exist.
    _is_new: bool = False  # This launcher requested the slice, so no other run is on it.

    def run(self) -> int:
        """Gives the exit status."""
        try:
            self._run_with_restarts()
        except RunFailed as failure:
            say(f"Error: {failure}")  # Now, since releasing takes minutes and may itself fail.
            self._finish()
            return failure.status
        else:
            say("The run has finished.")
            self._finish()
            return 0
        finally:
            if self.holds_slice:
                say(
                    f"WARNING: {self.tpu.id} has not been released, and is billed for as long as it is active.\n"
                    f"Repeat the launch command to carry on, or release it with:\n  {self.tpu.command('delete')}"
                )

    def rehearse(self) -> None:
        """Makes each kind of call once, in the order of a run. For a dry run, where none has an answer."""
        self.tpu.request()
        self.tpu.create(self.hardware)
        self.tpu.node_is_lost()
        workers.reports(self.tpu)
        workers.stop(self.tpu)
        workers.start(self.tpu, self.archive)
        workers.read_logs(self.tpu, [workers.Report("HOST", "running", self.job.id, 10)], {})
        if not self.keep:
            self.tpu.delete()

    def _run_with_restarts(self) -> None:
        self._adopt_slice()
        restarts = 0
        while True:
            try:
                self._acquire_slice()
                self._start_or_attach(may_attach=restarts == 0)
                return self._follow()
            except Interruption as interruption:
                say(str(interruption))
                if isinstance(interruption, SliceLost):
                    self._release()
            restarts += 1
            if restarts > self.limits.max_restarts:
                raise RunFailed(f"Gave up after {self.limits.max_restarts} restarts. The same command resumes.", 75)
            say(f"Resuming: restart {restarts} of at most {self.limits.max_restarts}.")

    def _adopt_slice(self) -> None:
        """Takes over what an earlier launcher left. Not retried, so that a wrong project or login shows at once."""
        request = self.tpu.request()
        self.holds_slice = request is not None
        if request and request.ended:
            self._release()
        elif request and request.accelerator != self.hardware.accelerator:
            raise UsageError(f"{self.tpu.id} exists as a {request.accelerator}. Delete it, or choose another name.")

    def _acquire_slice(self) -> None:
        if not self.holds_slice:
            say(f"Requesting {self.hardware.accelerator} as {self.tpu.id}.")
            self.holds_slice = self._is_new = True
            try:
                self.tpu.create(self.hardware)
            except GcloudError:
                if retry(self.tpu.request, self.limits) is None:  # Otherwise only the answer was lost.
                    self.holds_slice = False
                    raise
        shown = None
        while True:
            state = self._check_slice()
            if state == "ACTIVE":
                return
            if state != shown:
                say(f"{self.tpu.id} is {state}.")
                shown = state
            time.sleep(self.limits.poll_seconds)

    def _check_slice(self) -> str:
        """The request's state. Raises if the slice is gone."""
        try:
            request = retry(self.tpu.request, self.limits)
            node_is_lost = request and request.state == "ACTIVE" and retry(self.tpu.node_is_lost, self.limits)
        except GcloudError as error:
            # Not a GcloudError: being offline must not be taken for a dead worker.
            raise LaunchError(f"Cannot reach Google Cloud. {error}") from error
        if request is None or request.state == "DELETING" or (request.ended and request.by_user):
            self.holds_slice = request is not None
            raise LaunchError(f"Someone deleted {self.tpu.id}, so it is not requested again.")
        if request.state == "FAILED":
            raise SliceLost(f"The request for {self.tpu.id} failed: {request.error}")
        if request.ended or node_is_lost:
            raise SliceLost(f"{self.tpu.id} was preempted.")
        return request.state

    def _on_workers(self, call: Callable[[], T]) -> T:
        try:
            return retry(call, self.limits, self._check_slice)
        except GcloudError as error:
            raise SliceLost(f"A worker has stopped answering. {error}") from error

    def _start_or_attach(self, may_attach: bool) -> None:
        try:
            reports = retry(lambda: workers.reports(self.tpu), self.limits, self._check_slice)
        except GcloudError as error:
            # More likely a key or firewall than a dead worker. On an older slice, a healthy run may be going on.
            kind = RunFailed if self._is_new else LaunchError
            raise kind(f"Cannot reach the workers over SSH. {error}") from error
        if any(report.state == "running" and report.job_id != self.job.id for report in reports):
            raise UsageError(f"{self.tpu.id} is running a different command. Repeat that one, or choose another name.")
        if may_attach and all(report.state != "idle" and report.job_id == self.job.id for report in reports):
            say("Attaching to the run that is already there.")
            return
        say(f"Installing on {len(reports)} workers.")
        for tries_left in reversed(range(_INSTALL_TRIES)):
            try:
                workers.stop(self.tpu)
                workers.start(self.tpu, self.archive)
                say("The run has started.")
                return
            except GcloudError as error:
                time.sleep(self.limits.poll_seconds)
                self._check_slice()
                if not tries_left:
                    raise RunFailed(f"Could not install and start the run. {error}") from error

    def _follow(self) -> None:
        """Shows the logs until the run ends. Returns only if it finished on every worker."""
        seen: dict[str, int] = {}
        last_output = time.monotonic()
        first_trouble: float | None = None
        while True:
            reports = self._on_workers(lambda: self._show_news(seen))
            now = time.monotonic()
            lines = {report.host: report.log_lines for report in reports}
            if lines != seen:
                last_output = now
                seen.update(lines)
            states = {report.state for report in reports}
            if states == {"0"}:
                return
            if states - {"0", "running"}:
                # A preempted host can crash the others before Google reports it, so the verdict waits.
                self._check_slice()
                first_trouble = first_trouble or now
                if now - first_trouble >= self.limits.grace_seconds:
                    raise _verdict(reports)
            elif now - last_output > self.limits.silence_seconds:
                raise RunFailed(f"The run seems to hang: no worker has logged for {self.limits.silence_seconds:g} s.")
            time.sleep(self.limits.poll_seconds)

    def _show_news(self, seen: dict[str, int]) -> list[workers.Report]:
        reports = workers.reports(self.tpu)
        news = workers.read_logs(self.tpu, reports, seen)
        print(hide_tokens(news, self.job), end="", file=sys.stderr, flush=True)
        return reports

    def _finish(self) -> None:
        if not self.holds_slice:
            return
        if self.keep:
            # Frees the chips of hung workers, and makes the next launch start afresh.
            retry(lambda: workers.stop(self.tpu), self.limits)
        else:
            self._release()

    def _release(self) -> None:
        release(self.tpu, self.limits)
        self.holds_slice = False


def _verdict(reports: Sequence[workers.Report]) -> Exception:
    states = {report.state for report in reports}
    summary = "; ".join(str(report) for report in reports if report.state != "running")
    if states & _RESUMABLE:
        return Interruption(f"The run was interrupted ({summary}).")
    return RunFailed(f"The run failed ({summary}).", 2 if "2" in states else 1)
