import json
import shutil
import subprocess
import sys
import time
from pathlib import Path

import pytest

HERE = Path(__file__).parent
CHECKOUT = HERE.parent.parent
# The whole PATH is these and the stand-ins, so nothing can find a real gcloud, pip or Slurm.
PROGRAMS = "bash env find flock gzip ln mkdir readlink rm sed setsid sleep ssh-add ssh-keygen tar touch true wc"


class Cloud:
    """A stand-in Google Cloud in a folder, and a user who runs the launcher against it."""

    def __init__(self, folder):
        self.folder = folder
        self.launchers = []
        programs = folder / "bin"
        programs.mkdir()
        for name in PROGRAMS.split():
            (programs / name).symlink_to(shutil.which(name) or pytest.skip(f"the worker scripts need {name}"))
        scripts = dict.fromkeys(("python3", "srun", "scontrol"), (HERE / "fake_tools.sh").read_text())
        scripts["gcloud"] = f"#!{sys.executable} -IS\n{(HERE / 'fake_gcloud.py').read_text()}"
        for name, text in scripts.items():
            (programs / name).write_text(text)
            (programs / name).chmod(0o755)
        for name in ("project", "tmp"):
            (folder / name).mkdir()
        self.config = folder / "project/my config.py"
        self.config.touch()
        self.environment = {"PATH": str(programs), "CLOUD": str(folder), "HOME": str(folder)}
        self.environment["TMPDIR"] = str(folder / "tmp")
        self.trainer("true")

    def trainer(self, script):
        """The training process, in bash. $WORKER counts from 0 and $START from 1."""
        self.set("trainer", script)

    def set(self, name, value=""):
        (self.folder / name).write_text(str(value))

    def begin(self, verb, *arguments):
        if verb == "launch":
            job = ["--accelerator=v5e-16", f"--config={self.config}", "--run-dir=gs://bucket/run"]
            arguments = (*job, "--poll-seconds=0.01", "--grace-seconds=0", *arguments)
        # -S hides installed packages: the launcher must need none.
        command = [sys.executable, "-S", "-m", "tpu_scripts", verb, "demo", "--project=p", "--zone=z", *arguments]
        pipes = {"stdout": subprocess.PIPE, "stderr": subprocess.PIPE, "text": True}
        self.launchers.append(subprocess.Popen(command, cwd=CHECKOUT, env=self.environment, **pipes))
        return self.launchers[-1]

    def end(self, launcher, status=0):
        output, errors = launcher.communicate(timeout=60)
        assert launcher.returncode == status, errors
        assert "Traceback" not in errors
        return subprocess.CompletedProcess(launcher.args, status, output, errors)

    def run(self, verb, *arguments, status=0):
        return self.end(self.begin(verb, *arguments), status)

    def running(self, *arguments):
        """A launcher that is following a run. A second start of the run finishes at once."""
        self.trainer("echo step 1; until [[ $START == 2 || -e $CLOUD/finish ]]; do sleep 0.1; done; echo step 2")
        launcher = self.begin("launch", *arguments)
        self.wait_for(lambda: self.starts() == [1, 1] and any("worker.sh log" in str(c) for c in self.calls("ssh")))
        return launcher

    def wait_for(self, condition):
        deadline = time.monotonic() + 60
        while not condition():
            assert time.monotonic() < deadline
            time.sleep(0.02)

    def power_off(self):
        command = [sys.executable, "-IS", HERE / "fake_gcloud.py", "power-off"]
        subprocess.run(command, env=self.environment, check=True)

    def set_state(self, state, initiator):
        request = json.loads((self.folder / "request.json").read_text())
        self.set("draft", json.dumps({**request, "state": {"state": state, "stateInitiator": initiator}}))
        (self.folder / "draft").replace(self.folder / "request.json")

    def calls(self, verb=None):
        path = self.folder / "calls"
        calls = [json.loads(line) for line in path.read_text().split("\n")[:-1]] if path.exists() else []
        return [call for call in calls if verb in (None, call[3])]

    def starts(self):
        return [len(path.read_text()) for path in sorted(self.folder.glob("seen/*/starts"))]

    def seen(self, name, separator="\0"):
        return (self.folder / "seen/host-w-1" / name).read_text().split(separator)[:-1]

    @property
    def has_slice(self):
        return (self.folder / "request.json").exists()


@pytest.fixture
def cloud(tmp_path):
    cloud = Cloud(tmp_path)
    yield cloud
    for launcher in cloud.launchers:
        launcher.kill()
        launcher.communicate()
    cloud.power_off()
