"""Files that have rotted or been edited, and disks that are full."""

import gc
import random
import shutil
import sys
from dataclasses import replace
from pathlib import Path

import jax
import numpy as np
import pytest
from etils import epath

import jaxrlhf
from jaxrlhf import RunError, config
from jaxrlhf.errors import DamagedCheckpoint
from jaxrlhf.runtime.mesh import make_mesh
from jaxrlhf.runtime.storage_failures import explaining_storage_failures, mute_orbax_tracebacks
from jaxrlhf.storage.checkpoints import Checkpoints
from jaxrlhf.storage.checksums import checksums
from jaxrlhf.threads import in_background
from tests.commands import run_here
from tests.harness import assert_same_run, damage, files_of, full_disk, offline_config, phrases, write_config
from tests.tiny import read_jsonl, write_jsonl

pytestmark = pytest.mark.usefixtures("few_devices")


def test_checksums_have_their_worked_value_on_any_mesh():
    def plainly(values):
        total = 0
        for position, bits in enumerate(values.view(np.uint32).ravel().tolist()):
            x = (bits + position * 0x9E3779B1) % 2**32
            x = (x ^ x >> 16) * 0x85EBCA6B % 2**32
            x = (x ^ x >> 13) * 0xC2B2AE35 % 2**32
            total += x ^ x >> 16
        return total % 2**32

    values = np.random.default_rng(0).standard_normal((2, 8, 6), np.float32)
    spec = jax.sharding.PartitionSpec(None, "fsdp", "tensor")
    split = jax.device_put(values, jax.sharding.NamedSharding(make_mesh(config.Mesh(fsdp=4, tensor=2)), spec))
    assert checksums(split) == checksums(values) == [plainly(layer) for layer in values]
    assert checksums(values[1], whole=True) == [plainly(values[1])] != checksums(values[1, ::-1], whole=True)
    large = np.random.default_rng(0).standard_normal((600, 300), np.float32)
    assert checksums(large) == checksums(jax.device_put(large))


def test_no_flipped_bit_in_any_file_gives_other_values_or_a_stray_traceback(tmp_path, monkeypatch):
    monkeypatch.setattr(sys, "unraisablehook", (strays := []).append)
    mute_orbax_tracebacks.__wrapped__()
    values = np.random.default_rng(0).standard_normal((2, 40, 40), np.float32)
    arrays, counters = {"actor": {"up": jax.numpy.array(values)}}, {"kl_factor": 1.25}
    shapes = jax.tree.map(lambda x: jax.ShapeDtypeStruct(x.shape, x.dtype, sharding=x.sharding), arrays)
    with Checkpoints(epath.Path(tmp_path)) as checkpoints:
        checkpoints.save(1, arrays, counters)
    rng, signs = random.Random(0), []
    for name, content in files_of(tmp_path).items():
        for _ in range(12 if content else 0):
            flipped = bytearray(content)
            flipped[rng.randrange(len(content))] ^= 1 << rng.randrange(8)
            (tmp_path / name).write_bytes(flipped)
            try:
                found, found_counters = checkpoints.restore(1, shapes)
            except DamagedCheckpoint as error:
                signs.append(str(error))
            else:
                np.testing.assert_array_equal(found["actor"]["up"], values)
                assert found_counters == counters
        (tmp_path / name).write_bytes(content)
    assert any("actor/up does not match" in sign for sign in signs) and any("its counters" in sign for sign in signs)
    gc.collect()
    assert not strays


@pytest.mark.slow
def test_a_damaged_checkpoint_is_kept_aside_and_the_run_goes_on_from_the_one_before(zoo, tmp_path, log_lines, capsys):
    settings = offline_config(config.SFT, zoo, tmp_path, steps=4, checkpoint=config.Checkpoint(1))
    run = tmp_path / "run"
    jaxrlhf.run(replace(settings, run_dir=tmp_path / "unbroken")), jaxrlhf.run(replace(settings, steps=3))
    for name in ("3", "2"):
        shutil.copytree(run / "checkpoints" / name, tmp_path / name)
        damage(run / "checkpoints" / name, "zeroed", part="weights")  # An export reads only those.
    before = files_of(run)
    with pytest.raises(RunError, match="There is no earlier one"):
        jaxrlhf.run(settings)
    assert files_of(run) == before
    assert run_here("export", "--run", run, "--out", tmp_path / "out") == 1 and not files_of(tmp_path / "out")
    assert "is damaged" in capsys.readouterr().err

    shutil.copytree(tmp_path / "2", run / "checkpoints/2", dirs_exist_ok=True)
    shutil.copytree(tmp_path / "3", run / "checkpoints/3", dirs_exist_ok=True)
    damage(run / "checkpoints/3", "flipped", random.Random(0))
    damaged = files_of(run / "checkpoints/3")
    jaxrlhf.run(settings)
    assert any("is damaged" in line and "damaged/3" in line for line in log_lines)
    assert "Resuming after step 2." in log_lines and files_of(run / "damaged/3") == damaged
    assert_same_run(run, tmp_path / "unbroken")


def test_prepared_data_that_is_zeroed_is_made_again(zoo, tmp_path, monkeypatch, capsys, log_lines):
    monkeypatch.setenv("JAXRLHF_CACHE", str(tmp_path / "cache"))
    file = write_config(tmp_path / "c.py", offline_config(config.SFT, zoo, tmp_path))
    assert run_here("preview", "--config", file, "--jsonl") == 0
    clean, [cached] = capsys.readouterr().out, tmp_path.glob("cache/data/*/examples.arrow")
    content = cached.read_bytes()
    cached.write_bytes(content[:1200] + bytes(200) + content[1400:])  # Only ids, so the file still parses.
    assert run_here("preview", "--config", file, "--jsonl") == 0
    assert capsys.readouterr().out == clean and any("is damaged, so it is made again" in line for line in log_lines)


@pytest.mark.slow
def test_edited_logs_a_full_disk_and_a_bad_cache_give_no_traceback(zoo, tmp_path, monkeypatch, capsys):
    def fails_with(status, words, *arguments):
        capsys.readouterr()
        assert run_here(*arguments) == status
        assert words in capsys.readouterr().err.partition("Error: ")[2]

    file, run = write_config(tmp_path / "c.py", offline_config(config.SFT, zoo, tmp_path, steps=2)), tmp_path / "run"
    assert run_here("train", "--config", file) == 0
    first, second = (run / "metrics.jsonl").read_text().splitlines()
    (run / "metrics.jsonl").write_text(f"{first}\nmy note\n{second}\n")
    fails_with(2, "metrics.jsonl, line 2", "train", "--config", file, "--config.steps=3")
    (run / "metrics.jsonl").write_bytes(f"\ufeff{first}\r\n\r\n{second}".encode())
    assert run_here("report", "--run", run) == run_here("train", "--config", file, "--config.steps=3") == 0
    assert [line["step"] for line in read_jsonl(run / "metrics.jsonl")] == [1, 2, 3]

    (out := tmp_path / "out").mkdir()
    prompts = write_jsonl(tmp_path / "prompts.jsonl", [{"text": text} for text in phrases(40)])
    generate = ("generate", "--model", zoo(), "--data", prompts, "--out", out / "o.jsonl", "--max-new-tokens", 2)
    for arguments in (generate, ("export", "--run", run, "--out", out)):
        with full_disk():
            fails_with(1, "A disk or bucket has failed", *arguments)
        assert not list(out.iterdir())

    monkeypatch.setenv("JAXRLHF_CACHE", str(Path(prompts, "cache")))
    fails_with(2, "Set JAXRLHF_CACHE", "train", "--config", file)


@pytest.mark.parametrize("stage", ['Error writing local file "x"', 'Failed writing: "x": Failed to write 9 bytes'])
def test_a_full_disk_at_any_stage_of_a_save_is_one_message(tmp_path, stage):
    def write():
        raise ValueError(f"OUT_OF_RANGE: {stage}: File too large [os_error_code='27']")

    checkpoints = Checkpoints(epath.Path(tmp_path))
    checkpoints._saving = in_background(write)
    with pytest.raises(RunError, match=r"disk or bucket has failed.*too large"), explaining_storage_failures():
        checkpoints.wait()
