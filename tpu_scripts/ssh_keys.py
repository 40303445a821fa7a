"""Makes sure, before a slice is rented, that gcloud can reach all its workers without asking for anything.

For several workers, gcloud refuses to go on if the SSH agent holds other keys and not its own, passphrase or not.
With no agent in sight, it only warns, and uses the key's file.
"""

import shutil
import subprocess
from pathlib import Path

from tpu_scripts.messages import UsageError


def must_hide_agent() -> bool:
    """Raises if gcloud's key can be had neither from the agent nor from its file."""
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
