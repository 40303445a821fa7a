"""Real processes meet fault after fault, and must end as an unbroken run does.

JAXRLHF_TEST_FAULTS=180,20 sets the number of faults for one host and for two.
"""

import collections
import contextlib
import os
import random
import resource
import signal
import threading
import time
from dataclasses import replace

import pytest

from jaxrlhf import config
from jaxrlhf.storage.checkpoints import Checkpoints
from jaxrlhf.storage.run_folder import RunFolder
from tests.functions import odd_share, unreliable
from tests.harness import (
    MESH,
    assert_same_run,
    command,
    damage,
    files_of,
    free_address,
    online_config,
    phrases,
    write_config,
)
from tests.marks import exhaustive
from tests.tiny import write_jsonl

pytestmark = pytest.mark.slow
COUNTS = dict(zip((1, 2), map(int, os.environ.get("JAXRLHF_TEST_FAULTS", "8,4").split(",")), strict=True))
# First in this order, so that the short form meets each kind, and then at random.
FAULTS = (
    "failing reward",
    "SIGHUP",
    "damaged checkpoint",
    "SIGKILL",
    "full disk",
    "closed pipe",
    "SIGTERM",
    "Ctrl-C through tee",
)


class Host:
    """A trainer in a process group of its own, as a shell would start it."""

    def __init__(self, file, cluster, outage):
        options = {"devices": 2 if cluster else 1, "env": {"OUTAGE": str(outage)}, "start_new_session": True}
        options["preexec_fn"] = lambda: signal.signal(signal.SIGHUP, signal.SIG_DFL)  # The tests may be under nohup.
        self.process, self.outage = command("train", "--config", file, *cluster, wait=False, **options), outage
        self.log, self.reads = "", True
        self._reader = threading.Thread(target=self._read, daemon=True)
        self._reader.start()

    def _read(self):
        with self.process.stderr as lines:
            for line in lines:
                self.log += line
                if not self.reads:
                    break

    def signal(self, number):
        os.killpg(self.process.pid, number)

    def wait(self, seconds=300):
        status = self.process.wait(seconds)
        self._reader.join(30)
        self.outage.unlink(missing_ok=True)
        assert "Traceback" not in self.log and "stack trace" not in self.log, self.log
        return status


class Soak:
    def __init__(self, folder, settings, host_count, seed):
        self.folder, self.host_count, self.rng = folder, host_count, random.Random(seed)
        self.file, self.run = write_config(folder / "c.py", settings), RunFolder(settings.run_dir)
        self.checkpoints, self.met = Checkpoints(self.run.checkpoints), collections.Counter()
        self.damaged_step, self.flaws = None, []

    @contextlib.contextmanager
    def started(self):
        address, hosts = free_address(), []
        with contextlib.ExitStack() as stack:
            for index in range(self.host_count):
                cluster = ("--coordinator", address, "--num-processes", 2, "--process-id", index)
                hosts.append(Host(self.file, cluster * (self.host_count - 1), self.folder / f"outage{index}"))
                stack.callback(hosts[-1].process.kill)
            yield hosts

    def finish(self):
        with self.started() as hosts:
            assert [host.wait(3000) for host in hosts] == [0] * self.host_count, [host.log for host in hosts]
        self._check_damage_was_noticed(hosts[0].log)

    def meet(self, fault):
        if fault == "damaged checkpoint":
            if len(self.checkpoints.steps()) < 2 or self.damaged_step:
                return
            self.damaged_step = self.checkpoints.steps()[-1]
            how = self.rng.choice(["flipped", "flipped", "zeroed", "cut", "deleted"])
            damage(self.folder / f"run/checkpoints/{self.damaged_step}", how, self.rng)
        else:
            with self.started() as hosts:
                self._strike(fault, hosts)
        self.met[fault] += 1

    def _strike(self, fault, hosts):
        rng, victim = self.rng, self.rng.choice(hosts)
        if fault == "SIGKILL" and len(hosts) == 1 and not self.damaged_step and rng.random() < 0.25:
            time.sleep(rng.uniform(1, 8))  # While it starts or restores.
        else:
            steps = rng.randint(1, 4)
            self._wait_for(hosts, lambda: hosts[0].log.count("\nstep ") >= steps)
            self._check_damage_was_noticed(hosts[0].log)
            if rng.random() < 0.3:  # One failed call, which must pass without a trace.
                (draft := self.folder / "draft").write_text("once")
                draft.replace(victim.outage)
                self._wait_for(hosts, lambda: not victim.outage.exists())
            time.sleep(rng.uniform(0, 0.3))
            if fault == "SIGKILL" and rng.random() < 0.5:
                self._wait_for(hosts, lambda: any(self.folder.glob("run/checkpoints/*tmp*")))
        if fault.startswith("SIG"):
            victim.signal(getattr(signal, fault))
        elif fault == "failing reward":
            victim.outage.touch()
        elif fault == "full disk":  # A write then fails partway, if the file grows beyond this size.
            room = rng.choice([0, 2000, 30_000])
            for host in hosts:
                resource.prlimit(host.process.pid, resource.RLIMIT_FSIZE, (room, room))
        else:
            hosts[0].reads = False
            if fault == "Ctrl-C through tee":
                hosts[0].signal(signal.SIGINT)
        try:
            self._check_ending(fault, hosts, victim)
        except AssertionError as error:  # It fails the test at the end, so that one long run shows every flaw.
            self.flaws.append(f"{fault}: {error}")
            print(self.flaws[-1], flush=True)
            for host in hosts:
                host.process.wait(300)

    def _check_ending(self, fault, hosts, victim):
        statuses, logs = [host.wait() for host in hosts], [host.log for host in hosts]
        if fault == "SIGKILL":
            assert all(statuses), logs
            assert all(host.log.count("Error: Another host has ended") == 1 for host in hosts if host != victim), logs
        elif fault == "full disk":
            assert all(statuses) and all("Error: " in log for log in logs) and "too large" in "".join(logs), logs
        else:
            assert set(statuses) == {1 if fault == "failing reward" else 75}, logs
            trained = max(int(file.stem.removeprefix("step_")) for file in self.folder.glob("run/rollouts/step_*"))
            assert self.checkpoints.steps()[-1] == trained, logs

    def _check_damage_was_noticed(self, log):
        assert ("is damaged" in log) == bool(self.damaged_step), log
        assert not self.damaged_step or (self.run.damaged / str(self.damaged_step)).exists()
        self.damaged_step = None

    def _wait_for(self, hosts, condition):
        deadline = time.monotonic() + 600
        while not condition():
            assert all(host.process.poll() is None for host in hosts), [host.log for host in hosts]
            assert time.monotonic() < deadline, [host.log for host in hosts]
            time.sleep(0.002)


@pytest.mark.parametrize("host_count", [*exhaustive(1), 2])
def test_a_run_that_meets_random_faults_ends_bit_for_bit_as_an_unbroken_one(zoo, tmp_path, host_count):
    count, seed = COUNTS[host_count], int(os.environ.get("JAXRLHF_TEST_SEED", "0"))
    files = [write_jsonl(tmp_path / f"{n}.jsonl", [{"prompt": text} for text in phrases(4, seed=n)]) for n in (3, 4)]
    settings = online_config(
        config.PPO,
        zoo,
        tmp_path,
        steps=100_000,  # The learning rate is constant, so the end can be set once the faults are over.
        rewards=[config.RewardFunction(unreliable), config.RewardFunction(odd_share, isolate=host_count > 1)],
        eval_data=[config.Source(files[1])],
        eval_every=3,
        kl=config.KL(0.1, target=0.01, horizon=2000),
        normalize_rewards=True,
        critic_warmup_steps=2,
        checkpoint=config.Checkpoint(5, minutes=0.01, keep_best=True),
        mesh=MESH if host_count > 1 else config.Mesh(),
    )
    settings = replace(settings, data=[*settings.data, config.Source(files[0], weight=0.4)])
    soak = Soak(tmp_path, settings, host_count, seed)
    for fault in FAULTS[:count]:
        soak.meet(fault)
    while soak.met.total() < count:
        soak.meet(soak.rng.choice(FAULTS))
        print(dict(soak.met), soak.checkpoints.steps(), flush=True)
    settings = replace(settings, steps=soak.checkpoints.steps()[-1] + 2)
    write_config(soak.file, settings)
    soak.finish()

    (other := tmp_path / "unbroken").mkdir()
    Soak(other, replace(settings, run_dir=other / "run"), host_count, seed).finish()
    assert_same_run(tmp_path / "run", other / "run")
    assert files_of(tmp_path / "run/evaluations") == files_of(other / "run/evaluations")
    assert not soak.flaws
    print(f"{host_count} host(s), {settings.steps} steps, the same after: {dict(soak.met)}")
