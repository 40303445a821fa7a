"""A stand-in for gcloud. It keeps one slice in the folder $CLOUD, and runs worker commands in a home folder each.

Tests steer it through files there. `fail-VERB` holds the number of calls that are to fail.
"""

import fcntl
import json
import os
import sys
from pathlib import Path

CLOUD = Path(os.environ["CLOUD"])
REQUEST = CLOUD / "request.json"
HOMES = [CLOUD / "homes" / f"host-w-{index}" for index in range(2)]

# What the real commands accept, of the flags that the launcher has a use for.
FLAGS = {
    "queued-resources create": {"node-id", "accelerator-type", "runtime-version", "spot", "reserved", "network"},
    "queued-resources list": {"format"},
    "queued-resources delete": {"force"},
    "tpu-vm list": {"format"},
    "tpu-vm scp": {"worker", "scp-flag"},
    "tpu-vm ssh": {"worker", "command", "ssh-flag"},
}


def take(name):
    """Uses up one of the failures that the test has ordered."""
    path = CLOUD / name
    left = int(path.read_text()) if path.exists() else 0
    if left:
        path.write_text(str(left - 1))
    return left > 0


def save(request):
    draft = CLOUD / f"request.{os.getpid()}"
    draft.write_text(json.dumps(request))
    draft.replace(REQUEST)


def power_off():
    for home in HOMES:
        pid = home / ".jaxrlhf/job/pid"
        if pid.exists():
            with open(home / ".jaxrlhf/running.lock") as lock:
                try:
                    fcntl.flock(lock, fcntl.LOCK_SH | fcntl.LOCK_NB)
                except BlockingIOError:  # So the id is still that of our worker.
                    os.killpg(int(pid.read_text()), 9)
                    fcntl.flock(lock, fcntl.LOCK_SH)


def create(name, flags):
    node = {"acceleratorType": flags["accelerator-type"]}
    state = {"state": "WAITING_FOR_RESOURCES"}
    if take("out-of-stock"):
        state = {"state": "FAILED", "failedData": {"error": {"message": "no capacity"}}}
    for home in HOMES:
        home.mkdir(parents=True)
    save(
        {
            "name": f"projects/p/locations/z/queuedResources/{name}",
            "state": state,
            "tpu": {"nodeSpec": [{"node": node}]},
        }
    )
    if take("lose-create-answer"):
        sys.exit("ERROR: connection reset")


def ssh(homes, command):
    import subprocess  # Late, since imports are most of a call's time.

    # Like sshd, pass on none of the caller's environment.
    shared = {"PATH": os.environ["PATH"], "CLOUD": str(CLOUD), "TPU_SKIP_MDS_QUERY": "1"}
    statuses = [
        subprocess.call(["bash", "-c", command], cwd=home, env={**shared, "HOME": str(home), "HOSTNAME": home.name})
        for _ in range(2 if (CLOUD / "repeat-commands").exists() else 1)
        for home in homes
    ]
    sys.exit(max(statuses))


def require_key_in_agent():
    """As gcloud does for several workers: an agent that lists keys must list its own."""
    if "SSH_AUTH_SOCK" in os.environ:
        import subprocess

        listed, key = subprocess.run(["ssh-add", "-L"], capture_output=True), CLOUD / ".ssh/google_compute_engine.pub"
        if listed.returncode == 0 and not (key.exists() and key.read_bytes().split()[1] in listed.stdout):
            sys.exit("ERROR: SSH Key is not present in the SSH agent.")
        (CLOUD / "saw-agent").touch()


def main(argv):
    if argv == ["power-off"]:
        return power_off()
    with open(CLOUD / "calls", "a") as calls:
        print(json.dumps(argv), file=calls)
    assert argv[:2] == ["compute", "tpus"]
    group, verb, *names = [word for word in argv[2:] if not word.startswith("--")]
    flags = dict(word[2:].partition("=")[::2] for word in argv if word.startswith("--"))
    assert {"project", "zone", "quiet"} <= set(flags) <= FLAGS[f"{group} {verb}"] | {"project", "zone", "quiet"}
    if take(f"fail-{verb}"):
        sys.exit(f"ERROR: {verb} is unavailable")
    request = json.loads(REQUEST.read_text()) if REQUEST.exists() else None
    node_state = "PREEMPTED" if (CLOUD / "homes/preempted").exists() else "READY"

    if verb == "list":
        listed = [{"name": "projects/p/locations/z/queuedResources/other", "state": "PREEMPTED"}]
        if request:
            listed.append(request if group == "queued-resources" else {"name": request["name"], "state": node_state})
        print(json.dumps(listed))
        if request and request["state"]["state"] == "WAITING_FOR_RESOURCES":
            save({**request, "state": {"state": "ACTIVE"}})
    elif verb == "create":
        assert not request, "ALREADY_EXISTS"
        create(names[0], flags)
    elif verb == "delete":
        assert request and ("force" in flags or request["state"]["state"] != "ACTIVE")
        REQUEST.unlink()
        power_off()
        (CLOUD / "homes").rename(CLOUD / f"deleted-{os.getpid()}")
    elif not request or request["state"]["state"] != "ACTIVE" or node_state != "READY":
        sys.exit("ssh: connection timed out")
    else:
        homes = HOMES if flags.get("worker") == "all" else HOMES[:1]
        require_key_in_agent()
        if verb == "ssh":
            ssh(homes, flags["command"])
        for home in homes:
            for source in map(Path, names[:-1]):
                (home / source.name).write_bytes(source.read_bytes())


if __name__ == "__main__":
    main(sys.argv[1:])
