"""Storage that fails in the middle of a run."""

import pytest

from jaxrlhf import config
from jaxrlhf.runtime.storage_failures import explaining_storage_failures
from tests.buckets.server import Refusal
from tests.commands import run_here
from tests.harness import command, offline_config, write_config
from tests.marks import exhaustive


@pytest.mark.slow
@pytest.mark.usefixtures("few_devices")
@pytest.mark.parametrize(
    "refused", ["checkpoints/2/arrays/", *exhaustive("metrics.jsonl", "checkpoints/2/counters"), "export/"]
)
def test_a_bucket_that_refuses_a_write_gives_one_message_and_the_run_resumes(store, zoo, tmp_path, refused):
    def refuse(method, name):
        is_under_way = "run/checkpoints/1/commit_success.txt" in store.objects
        if is_under_way and method == "PUT" and name.startswith(f"run/{refused}"):
            raise Refusal(403)

    options = {"run_dir": "gs://bucket/run", "steps": 3, "checkpoint": config.Checkpoint(1, keep=3)}
    file = write_config(tmp_path / "c.py", offline_config(config.SFT, zoo, tmp_path, **options))
    store.before = refuse
    result = command("train", "--config", file)
    assert result.returncode == 1 and "Traceback" not in result.stderr, result.stderr
    assert result.stderr.count("Error: A disk or bucket has failed") == 1
    store.before = lambda method, name: None
    assert run_here("train", "--config", file) == 0
    assert "run/export/model.safetensors" in store.objects


def test_an_error_from_elsewhere_keeps_its_traceback(tmp_path):
    with pytest.raises(FileNotFoundError), explaining_storage_failures():
        (tmp_path / "absent").read_text()


@pytest.mark.usefixtures("few_devices")
@pytest.mark.slow
def test_an_outage_is_not_taken_for_damage_and_damage_is_kept_aside(store, zoo, tmp_path, log_lines, capsys):
    def refuse_arrays(method, name):
        if name.startswith("run/checkpoints/2/arrays/") and "/d/" in name:
            raise Refusal(403)

    options = {"run_dir": "gs://bucket/run", "steps": 2, "checkpoint": config.Checkpoint(1)}
    file = write_config(tmp_path / "c.py", offline_config(config.SFT, zoo, tmp_path, **options))
    assert run_here("train", "--config", file) == 0
    store.put("run/export/README.md", b"mine")
    names, store.before = store.names("run/checkpoints/2/"), refuse_arrays
    assert run_here("train", "--config", file, "--config.steps=3") == 1
    assert "A disk or bucket has failed" in capsys.readouterr().err and not store.names("run/damaged/")

    store.before = lambda method, name: None
    largest = max((f"run/checkpoints/2/{name}" for name in names), key=lambda name: len(store.objects[name].content))
    store.put(largest, bytes(len(store.objects[largest].content)))
    assert run_here("train", "--config", file, "--config.steps=3") == 0
    assert "Resuming after step 1." in log_lines and store.objects["run/export/README.md"].content == b"mine"
    assert {name for name in names if name[-1:] not in "/"} <= set(store.names("run/damaged/2/"))
