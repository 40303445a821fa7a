"""Every gcloud call, for one slice."""

import dataclasses
import json
import os
import re
import shlex
import shutil
import subprocess
from collections.abc import Sequence
from pathlib import Path
from typing import Any

from tpu_scripts.messages import LaunchError, UsageError

_RUNTIMES = {
    "v4": "tpu-ubuntu2204-base",
    "v5litepod": "v2-alpha-tpuv5-lite",
    "v5p": "v2-alpha-tpuv5",
    "v6e": "v2-alpha-tpuv6e",
}
# Without these, a connection to a preempted host can stay open for hours.
_SSH_OPTIONS = ("-oConnectTimeout=10", "-oServerAliveInterval=15")
_SHORT_CALL_SECONDS = 300
LONG_CALL_SECONDS = 1800


class GcloudError(LaunchError):
    """A call failed. It may still have had its effect."""


@dataclasses.dataclass(frozen=True)
class Hardware:
    accelerator: str
    runtime: str
    create_flags: Sequence[str]


def choose_hardware(accelerator: str, runtime: str | None, create_flags: Sequence[str]) -> Hardware:
    """Takes `v5e-16`, as `plan` does, for what Google calls `v5litepod-16`."""
    accelerator = re.sub("^v5e-", "v5litepod-", accelerator)
    match = re.fullmatch(r"(\w+)-\d+", accelerator)
    if not match:
        raise UsageError(f"--accelerator is a generation and a size, such as v5e-16, not {accelerator!r}.")
    if match[1].lower() in ("tpu7x", "v7x", "v7"):
        raise UsageError(f"Google offers {accelerator} only through GKE, which the launcher does not use.")
    runtime = runtime or _RUNTIMES.get(match[1])
    if not runtime:
        raise UsageError(f"Give --runtime-version for {accelerator}. Only v4, v5e, v5p and v6e have a default.")
    return Hardware(accelerator, runtime, create_flags)


def must_hide_agent() -> bool:
    """Whether gcloud must run without the SSH agent. Raises if neither the agent nor the key's file gives its key.

    For several workers, gcloud refuses to go on if the agent holds other keys and not its own, passphrase or not.
    Without an agent, it only warns, and uses the key's file.
    """
    key = Path.home() / ".ssh/google_compute_engine"
    if not key.exists():  # gcloud will make one without a passphrase.
        return True
    if not shutil.which("ssh-keygen") or _succeeds("ssh-add", "-T", f"{key}.pub"):
        return False
    if not _succeeds("ssh-keygen", "-y", "-P", "", "-f", str(key)):
        raise UsageError(f"gcloud's SSH key needs a passphrase, and no SSH agent holds it. Run: ssh-add {key}")
    return True


def _succeeds(*command: str) -> bool:
    return subprocess.run(command, stdin=subprocess.DEVNULL, capture_output=True).returncode == 0


@dataclasses.dataclass(frozen=True)
class Request:
    """A queued resource, as Google last saw it."""

    state: str
    accelerator: str
    by_user: bool  # A person caused this state, not the service.
    error: str

    @property
    def ended(self) -> bool:
        return self.state in ("SUSPENDING", "SUSPENDED", "FAILED", "DELETING")


@dataclasses.dataclass(frozen=True)
class Slice:
    name: str
    project: str
    zone: str
    dry_run: bool = False
    without_agent: bool = False  # See `must_hide_agent`.

    @property
    def id(self) -> str:
        """Names both request and node. The prefix keeps the launcher off slices that it did not make."""
        return f"jaxrlhf-{self.name}"

    def command(self, verb: str) -> str:
        """A launcher command for the user to paste."""
        return f"python -m tpu_scripts {verb} {self.name} --project={self.project} --zone={self.zone}"

    def request(self) -> Request | None:
        found = self._find("queued-resources")
        if found is None:
            return None
        state = found.get("state", {})
        return Request(
            state=state.get("state", "STATE_UNSPECIFIED"),
            accelerator=found["tpu"]["nodeSpec"][0]["node"].get("acceleratorType", ""),
            by_user=state.get("stateInitiator") == "USER",
            error=state.get("failedData", {}).get("error", {}).get("message", ""),
        )

    def node_is_lost(self) -> bool:
        """Whether the machines are gone for good, which can show before the request leaves ACTIVE."""
        return (self._find("tpu-vm") or {}).get("state") in ("PREEMPTED", "TERMINATED")

    def create(self, hardware: Hardware) -> None:
        flags = [f"--accelerator-type={hardware.accelerator}", f"--runtime-version={hardware.runtime}"]
        self._gcloud("queued-resources", "create", self.id, f"--node-id={self.id}", *flags, *hardware.create_flags)

    def delete(self) -> None:
        self._gcloud("queued-resources", "delete", self.id, "--force", timeout=LONG_CALL_SECONDS)

    def upload(self, *files: Path) -> None:
        """Copies files to every worker's home folder."""
        flags = [f"--scp-flag={option}" for option in _SSH_OPTIONS]
        self._gcloud(
            "tpu-vm", "scp", *map(str, files), f"{self.id}:", "--worker=all", *flags, timeout=LONG_CALL_SECONDS
        )

    def ssh(self, command: str, timeout: float = _SHORT_CALL_SECONDS) -> str:
        """Runs a command on every worker. gcloud repeats it if a connection drops, so it must be safe to repeat."""
        flags = [f"--ssh-flag={option}" for option in _SSH_OPTIONS]
        return self._gcloud("tpu-vm", "ssh", self.id, "--worker=all", f"--command={command}", *flags, timeout=timeout)

    def _find(self, group: str) -> dict[str, Any] | None:
        # Unlike `describe`, `list` tells "not there" from "could not ask" by its exit status.
        listed = json.loads(self._gcloud(group, "list", "--format=json") or "[]")
        return next((entry for entry in listed if entry["name"].split("/")[-1] == self.id), None)

    def _gcloud(self, *arguments: str, timeout: float = _SHORT_CALL_SECONDS) -> str:
        call = ["gcloud", "compute", "tpus", *arguments, f"--project={self.project}", f"--zone={self.zone}", "--quiet"]
        if self.dry_run:
            print(shlex.join(call))
            return ""
        title = shlex.join(call[:5])
        environment = dict(os.environ)
        if self.without_agent:
            environment.pop("SSH_AUTH_SOCK", None)
        try:
            done = subprocess.run(
                call,
                timeout=timeout,
                env=environment,
                stdin=subprocess.DEVNULL,
                capture_output=True,
                text=True,
                errors="replace",
            )
        except FileNotFoundError:
            raise UsageError("gcloud is not on PATH. Install the Google Cloud CLI, then `gcloud auth login`.") from None
        except subprocess.TimeoutExpired:
            raise GcloudError(f"`{title}` gave no answer in {timeout:g} s.") from None
        if done.returncode:
            # With many workers, gcloud's progress lines would crowd out the cause.
            lines = [line for line in done.stderr.splitlines() if not re.match("S(SH|CP): Attempting|#####", line)]
            raise GcloudError("\n".join([f"`{title}` failed:", *lines[-30:]]))
        return done.stdout
