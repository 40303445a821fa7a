"""The launcher's side of worker.sh."""

import dataclasses
import re
import shlex
from collections.abc import Mapping, Sequence
from pathlib import Path

from tpu_scripts.cloud import LONG_CALL_SECONDS, GcloudError, Slice

ARCHIVE = "jaxrlhf-job.tar.gz"  # worker.sh looks for this name.
_SCRIPT = Path(__file__).with_name("worker.sh")


@dataclasses.dataclass(frozen=True)
class Report:
    host: str
    state: str  # idle, running, rebooted, or an exit status
    job_id: str
    log_lines: int

    def __str__(self) -> str:
        return f"{self.host}: {'exit status ' if self.state.isdigit() else ''}{self.state}"


def reports(tpu: Slice) -> list[Report]:
    """One report from each worker. Fails unless all answer."""
    output = tpu.ssh('if [ -f worker.sh ]; then bash worker.sh report; else echo "report $HOSTNAME idle - 0"; fi')
    # Keyed by host, since gcloud may have asked one twice.
    found = {host: rest for host, *rest in re.findall(r"^report (\S+) (\S+) (\S+) (\d+)$", output, re.MULTILINE)}
    if not found and not tpu.dry_run:
        raise GcloudError(f"No worker gave a report. The answer was {output[-200:]!r}.")
    return [Report(host, state, job_id, int(lines)) for host, (state, job_id, lines) in sorted(found.items())]


def read_logs(tpu: Slice, latest: Sequence[Report], seen: Mapping[str, int]) -> str:
    """Each host's lines after those it has `seen`. All are read, since any worker may be JAX's process 0."""
    ranges = []
    for report in latest:
        done = seen.get(report.host, 0)
        if report.log_lines > done:
            ranges.append(f"{report.host}:{done + 1},{report.log_lines}")
    return tpu.ssh(shlex.join(["bash", "worker.sh", "log", *ranges])) if ranges else ""


def start(tpu: Slice, archive: Path) -> None:
    tpu.upload(_SCRIPT, archive)
    # Two calls, so that no host waits for the others while they are still installing.
    tpu.ssh("bash worker.sh prepare", timeout=LONG_CALL_SECONDS)
    tpu.ssh("bash worker.sh start")


def stop(tpu: Slice) -> None:
    """Kills what is left of a run, and leaves the workers idle."""
    tpu.ssh("if [ -f worker.sh ]; then bash worker.sh stop; fi")
