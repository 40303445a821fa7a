"""A whole run with its model and its folder in a bucket."""

import dataclasses
import pickle
from pathlib import Path

import numpy as np
import pytest
import safetensors.numpy

import jaxrlhf
from jaxrlhf import cli, config, export
from tests.buckets.server import Refusal
from tests.harness import OPTIMIZER, command, offline_config, untimed
from tests.tiny import load_torch, read_jsonl


def assert_same_weights(*folders):
    ours, theirs = (safetensors.numpy.load_file(Path(folder) / "model.safetensors") for folder in folders)
    np.testing.assert_equal(ours, theirs)


@pytest.mark.slow
@pytest.mark.usefixtures("few_devices")
def test_a_run_killed_while_saving_resumes_and_exports_what_a_local_run_does(store, zoo, tmp_path, log_lines):
    local = offline_config(config.SFT, zoo, tmp_path, steps=6, checkpoint=config.Checkpoint(2, keep=2))
    store.upload(Path(zoo()), "model")
    model = config.Model("gs://bucket/model", optimizer=OPTIMIZER)
    remote = dataclasses.replace(local, run_dir="gs://bucket/run", model=model)
    (tmp_path / "remote.py").write_text(f"import pickle\nget_config = lambda: pickle.loads({pickle.dumps(remote)!r})")

    def kill_before_the_commit(method, name):
        if (method, name) == ("PUT", "run/checkpoints/4/commit_success.txt"):
            process.kill()
            raise Refusal(None)

    store.before = kill_before_the_commit
    process = command("train", "--config", tmp_path / "remote.py", wait=False)
    try:
        _, errors = process.communicate(timeout=300)
    finally:
        process.kill()
    assert process.returncode == -9, errors
    store.before = lambda method, name: None
    assert "run/.lock" in store.objects and store.names("run/checkpoints/4/arrays/")
    assert len(store.objects["run/metrics.jsonl"].content.splitlines()) >= 4

    store.put("run/export/model-00001-of-00002.safetensors", b"from an earlier export")
    assert str(jaxrlhf.run(remote)) == "gs://bucket/run/export"
    assert "Resuming after step 2." in log_lines and "run/.lock" not in store.objects
    assert {name.partition("/")[0] for name in store.names("run/checkpoints/")} == {"4", "6"}
    expected, copy = jaxrlhf.run(local), store.download("run", tmp_path / "copy")
    assert untimed(read_jsonl(copy / "metrics.jsonl")) == untimed(read_jsonl(tmp_path / "run/metrics.jsonl"))
    assert store.names("run/export/") == sorted(file.name for file in expected.iterdir())
    assert_same_weights(copy / "export", expected)

    for run, out in (("gs://bucket/run", tmp_path / "down"), (tmp_path / "run", "gs://bucket/up")):
        arguments = ["--run", str(run), "--out", str(out)]
        assert cli.run_command(export.main, arguments) == 0
        assert cli.run_command(export.main, arguments) == 2  # Nothing is overwritten.
    for folder in (tmp_path / "down", store.download("up", tmp_path / "up")):
        assert_same_weights(folder, expected)
        load_torch(folder)
