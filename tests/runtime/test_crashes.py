"""Real processes that are killed, or run out of disk."""

import os
import random
import resource
import signal
import time
from dataclasses import replace

import pytest

from jaxrlhf import config
from jaxrlhf.stages.exports import export_checkpoint
from tests.harness import assert_same_run, command, offline_config, online_config, phrases, write_config
from tests.tiny import load_torch, read_jsonl, write_jsonl

pytestmark = [pytest.mark.slow, pytest.mark.usefixtures("few_devices")]
KILLS = int(os.environ.get("JAXRLHF_TEST_KILLS", "3"))


def wait_for(process, condition):
    deadline = time.monotonic() + 300
    while not condition():
        assert process.poll() is None, process.communicate()
        assert time.monotonic() < deadline
        time.sleep(0.001)


def test_a_run_that_is_killed_at_random_moments_ends_bit_for_bit_as_an_unbroken_one(zoo, tmp_path):
    second = write_jsonl(tmp_path / "second.jsonl", [{"prompt": text} for text in phrases(4, seed=3)])
    settings = online_config(
        config.PPO,
        zoo,
        tmp_path,
        steps=10 * KILLS + 10,
        kl=config.KL(0.1, target=0.01, horizon=20),
        normalize_rewards=True,
        critic_warmup_steps=2,
        checkpoint=config.Checkpoint(2, keep=1),
    )
    settings = replace(settings, data=[*settings.data, config.Source(second, weight=0.4)])
    file, run, rng = write_config(tmp_path / "c.py", settings), tmp_path / "run", random.Random(0)
    assert command("train", "--config", file, f"--config.run_dir={tmp_path / 'unbroken'}").returncode == 0

    def half_saved():
        return any(run.glob("checkpoints/*tmp*"))

    during_saves, saved = 0, [0]
    for kill in range(KILLS):
        with command("train", "--config", file, wait=False) as process:
            try:
                if kill % 5 == 4:  # While it starts or restores.
                    time.sleep(rng.uniform(2, 6))
                else:  # A save waits for the one before it, so by this step the run has got further.
                    target = f"step {saved[-1] + rng.randint(5, 7)}/"
                    assert any(line.startswith(target) for line in process.stderr), "It ended too early."
                    time.sleep(rng.uniform(0, 0.3))
                    if kill % 2:
                        wait_for(process, half_saved)
            finally:
                process.kill()
        assert process.returncode == -signal.SIGKILL
        during_saves += half_saved()
        saved.append(max([0, *(int(path.name) for path in run.glob("checkpoints/*") if path.name.isdecimal())]))
    print(f"The latest checkpoints after each kill: {saved[1:]}. {during_saves} kills left one half written.")
    assert during_saves and len(set(saved)) > KILLS / 2
    assert command("train", "--config", file).returncode == 0
    assert_same_run(run, tmp_path / "unbroken")


def test_a_full_disk_ends_the_run_with_its_only_checkpoint_whole(zoo, tmp_path):
    settings = offline_config(config.SFT, zoo, tmp_path, steps=1, checkpoint=config.Checkpoint(1, keep=1))
    file = write_config(tmp_path / "c.py", settings)
    assert command("train", "--config", file).returncode == 0
    exported = (tmp_path / "run/export/model.safetensors").read_bytes()

    def fill_disk():  # Writes then fail partway, as on a full disk. Only checkpoints and exports are this large.
        resource.setrlimit(resource.RLIMIT_FSIZE, (30_000, 30_000))

    result = command(
        "train",
        "--config",
        file,
        "--config.steps=4",
        preexec_fn=fill_disk,
        env={"JAX_ENABLE_COMPILATION_CACHE": "false"},
    )
    assert result.returncode == 1 and "step 2/4" in result.stderr and "too large" in result.stderr, result.stderr
    assert export_checkpoint(tmp_path / "run", tmp_path / "again") == 1 and load_torch(tmp_path / "again")
    assert (tmp_path / "again/model.safetensors").read_bytes() == exported
    assert command("train", "--config", file, "--config.steps=4").returncode == 0
    assert [line["step"] for line in read_jsonl(tmp_path / "run/metrics.jsonl")] == [1, 2, 3, 4]
