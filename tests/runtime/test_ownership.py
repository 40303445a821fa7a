"""A run deletes and exports only what it wrote."""

import json
import shutil
from dataclasses import replace

import pytest

import jaxrlhf
from jaxrlhf import UserError, config
from jaxrlhf.commands.export import export_checkpoint
from jaxrlhf.training.loop import Loop
from tests.harness import files_of, offline_config, phrases

pytestmark = pytest.mark.usefixtures("few_devices")


def put(folder, *names):
    for name in names:
        (folder / name).parent.mkdir(parents=True, exist_ok=True)
        (folder / name).write_text(f"the user's {name}")


@pytest.mark.parametrize(
    "name", ["rollouts/step_000003.jsonl", "evaluations/step_000000.jsonl", "report.html", "models/actor/config.json"]
)
def test_a_first_run_refuses_a_folder_in_which_it_would_replace_something(zoo, tmp_path, name):
    put(tmp_path / "run", name)
    with pytest.raises(UserError, match="is there, which a run would replace"):
        jaxrlhf.run(offline_config(config.SFT, zoo, tmp_path))
    assert list(files_of(tmp_path / "run")) == [name]


def test_a_users_files_stay_and_none_of_them_is_exported(zoo, tmp_path):
    settings, run = offline_config(config.SFT, zoo, tmp_path, steps=1), tmp_path / "run"
    put(run, *(names := ["notes.md", "rollouts/step_best.jsonl", "rollouts/step_9.jsonl", "models/base/config.json"]))
    (run / "checkpoints").mkdir()
    jaxrlhf.run(settings)
    later = ["export/README.md", "export/onnx/model.onnx", "checkpoints/copy_7/x", "models/actor/model.safetensors"]
    put(run, *later, "export/model-00001-of-00002.safetensors")
    first = (run / "export/model.safetensors").read_bytes()
    jaxrlhf.run(replace(settings, steps=2))
    assert all((run / name).read_text() == f"the user's {name}" for name in [*names, *later])
    assert [file.name for file in run.glob("export/*.safetensors")] == ["model.safetensors"]

    record = json.loads((run / "config.json").read_text())
    del record["models"]["actor"]["files"]  # As version 0.1.0 wrote it.
    (run / "config.json").write_text(json.dumps(record))
    export_checkpoint(run, tmp_path / "out")
    assert (tmp_path / "out/model.safetensors").read_bytes() == (run / "export/model.safetensors").read_bytes() != first


def test_nothing_of_an_aborted_start_reaches_the_export_of_another_model(zoo, tmp_path, monkeypatch):
    rows, run = [{"text": text} for text in phrases(8)], tmp_path / "run"
    settings = offline_config(config.SFT, zoo, tmp_path, rows=rows, steps=1)
    with monkeypatch.context() as patch, pytest.raises(ZeroDivisionError):
        patch.setattr(Loop, "train", lambda *_: 1 / 0)
        jaxrlhf.run(settings)
    assert (run / "models/actor/chat_template.jinja").exists()
    aborted = shutil.copytree(run, tmp_path / "aborted")
    jaxrlhf.run(replace(settings, model=config.Model(zoo(tokenizer={"template": None}))))
    assert not list(run.rglob("chat_template*"))

    inside = shutil.copytree(zoo(), aborted / "models/actor", dirs_exist_ok=True)
    before = files_of(aborted)
    with pytest.raises(UserError, match="holds a model"):
        jaxrlhf.run(replace(settings, run_dir=aborted, model=config.Model(inside)))
    assert files_of(aborted) == before
