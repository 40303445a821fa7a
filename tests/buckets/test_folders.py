"""Run folders and model folders in a bucket, without any training."""

import json
import sys
import types

import pytest

from jaxrlhf.errors import UserError
from jaxrlhf.hf.files import ModelFiles
from jaxrlhf.storage import run_folder
from jaxrlhf.storage.run_folder import RunFolder
from tests.buckets.server import Refusal

RUN = "gs://bucket/run"


def uploaded_steps(store):
    return [json.loads(line)["step"] for line in store.objects["run/metrics.jsonl"].content.splitlines()]


def test_metrics_go_up_at_checkpoints_and_on_an_error_and_a_resume_forgets_later_steps(store):
    folder = RunFolder(RUN)
    with pytest.raises(ZeroDivisionError), folder.locked():
        folder.rewind(0)
        for step in (1, 2, 3):
            folder.write_samples("rollouts", step, [{"reward": step}])
            folder.add_metrics({"step": step}, durably=step == 2)
        assert uploaded_steps(store) == [1, 2]
        raise ZeroDivisionError
    assert uploaded_steps(store) == [1, 2, 3]
    RunFolder(RUN).rewind(2)
    assert uploaded_steps(store) == [1, 2]
    assert store.names("run/rollouts/") == ["step_000001.jsonl", "step_000002.jsonl"]


def test_what_another_host_writes_is_seen_at_once(store):
    store.put("run/first", b"")
    folder = RunFolder(RUN)
    assert [file.name for file in folder.path.iterdir()] == ["first"]
    store.put("run/config.json", b'{"format_version": 1}')
    assert folder.read_record() == {"format_version": 1}


def test_a_model_that_changed_in_its_bucket_is_not_read_from_the_old_copy(store):
    for name in ("config.json", "adapter_config.json", "model.safetensors"):
        store.put(f"model/{name}", b'{"version": 1}')
    old = ModelFiles("gs://bucket/model")
    store.put("model/config.json", b'{"version": 2}')
    del store.objects["model/adapter_config.json"]
    new = ModelFiles("gs://bucket/model")
    assert [file.name for file in new.local.iterdir()] == ["config.json"]
    assert (old.read_json("config.json"), new.read_json("config.json")) == ({"version": 1}, {"version": 2})
    with pytest.raises(UserError, match="no model folder gs://bucket/mode"):
        ModelFiles("gs://bucket/mode")


@pytest.mark.parametrize("opener", [RunFolder, ModelFiles])
@pytest.mark.parametrize(
    ("path", "status", "message"),
    [
        ("gs://misspelt/run", 404, "no bucket named misspelt"),
        ("gs://", 404, "must be given as gs://BUCKET/FOLDER"),
        ("gcs://bucket/run", 404, "must be given as gs://BUCKET/FOLDER"),
        (RUN, 401, "Cannot reach gs://bucket/run .*Unauthorized"),
        (RUN, 403, "Cannot reach gs://bucket/run .*Forbidden"),
        (RUN, None, "Cannot reach gs://bucket/run .*disconnected"),
    ],
)
def test_a_bucket_that_cannot_be_used_gives_one_line(store, monkeypatch, caplog, opener, path, status, message):
    def refuse(method, name):
        raise Refusal(status)

    async def no_wait(seconds):
        pass

    store.before = refuse
    monkeypatch.setattr("gcsfs.retry.asyncio", types.SimpleNamespace(sleep=no_wait))
    with pytest.raises(UserError, match=message) as raised:
        opener(path)
    assert "\n" not in str(raised.value) and not caplog.records


def test_without_gcsfs_the_message_names_the_extra(monkeypatch):
    monkeypatch.setattr(run_folder, "fsspec_backend", type(run_folder.fsspec_backend)())  # One with no client yet.
    monkeypatch.delitem(sys.modules["fsspec.registry"]._registry, "gcs")
    monkeypatch.setitem(sys.modules, "gcsfs", None)
    with pytest.raises(UserError, match=r"pip install 'jaxrlhf\[gcs\]'"):
        RunFolder(RUN)


@pytest.mark.parametrize(
    ("seconds", "may_read", "warns"), [(604800, True, True), (0, True, False), (604800, False, False)]
)
def test_a_bucket_that_bills_deleted_checkpoints_gets_a_warning(store, log_lines, seconds, may_read, warns):
    def forbid(method, name):
        raise Refusal(403)

    store.settings["softDeletePolicy"] = {"retentionDurationSeconds": str(seconds)}
    folder = RunFolder(RUN)
    store.before = store.before if may_read else forbid
    folder.warn_of_soft_delete()
    assert ["for 7 more days" in line and "gs://bucket --clear-soft-delete" in line for line in log_lines] == [
        True
    ] * warns
