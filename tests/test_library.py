"""jaxrlhf from Python: data in memory, callbacks, and the functions behind the commands."""

import json
import os
import subprocess
import sys
from dataclasses import replace

import datasets
import pytest

import jaxrlhf
from jaxrlhf import UserError, config
from jaxrlhf.config.overrides import apply_overrides
from jaxrlhf.export import export
from jaxrlhf.generate import generate
from jaxrlhf.preview import preview
from jaxrlhf.report import report
from jaxrlhf.score import score
from jaxrlhf.training.callbacks import Callbacks
from tests.commands import run_here
from tests.harness import assert_same_run, odd_share, offline_config, online_config, pair_rows, phrases
from tests.tiny import read_jsonl, write_jsonl

pytestmark = pytest.mark.usefixtures("few_devices")


def test_bare_names_functions_and_rows_mean_their_config_classes(tmp_path):
    rows = [{"prompt": "cat"}]
    bare = config.PPO(
        "run", actor="a/b", critic=tmp_path, data=rows, eval_data=["x", rows], rewards=[len, "c/d", "http://e"]
    )
    assert bare == config.PPO(
        "run",
        actor=config.Model("a/b"),
        critic=config.Critic(str(tmp_path)),
        data=[config.Source(rows)],
        eval_data=[config.Source("x"), config.Source(rows)],
        rewards=[config.RewardFunction(len), config.RewardModel("c/d"), config.RemoteReward("http://e")],
    )
    tuned = replace(bare, actor=config.Model("a/b", lora=config.LoRA(2)), rewards=len)
    assert apply_overrides(tuned, ["--config.actor=f/g"]).actor == config.Model("f/g", lora=config.LoRA(2))
    assert apply_overrides(
        replace(bare, rewards=config.RewardModel("a", weight=2)), ["--config.rewards=b"]
    ).rewards == (config.RewardModel("b", weight=2),)
    conversations = [[{"role": "user", "content": "cat"}]] * 2
    assert replace(bare, data=conversations).data == (config.Source(conversations),)
    table = datasets.Dataset.from_list(rows)
    for data, message in ((table.to_iterable_dataset(), "cannot be a stream"), (table.to_pandas(), "from_pandas")):
        with pytest.raises(UserError, match=message):
            config.Source(data)


def test_rows_in_memory_read_as_a_file_of_them_does_and_stay_as_they_are(zoo, tmp_path):
    def in_place(row):
        row["chosen"] += " cat"
        return row

    def shown(data, **options):
        settings = offline_config(config.DPO, zoo, tmp_path, data=config.Source(data, map_fn=in_place, **options))
        return preview(settings, examples=9).partition(" examples. ")[2]

    table, rows = datasets.Dataset.from_list(pair_rows(4)), pair_rows(4)
    expected = shown(write_jsonl(tmp_path / "pairs.jsonl", rows))
    assert shown(rows) == shown(table.with_format("numpy", ["gap"])) == expected and rows == pair_rows(4)
    assert shown(datasets.DatasetDict(train=table.select([0]), test=table), split="test") == expected
    rows[0]["prompt"] = "another"
    assert "another" in shown(rows)
    with pytest.raises(UserError, match=r"(?s)no known layout.*<list in memory>, row 5"):
        shown([*rows, {"chosen": ""}])


@pytest.mark.slow
def test_a_callback_ends_a_run_as_finished_and_more_steps_go_on_exactly(zoo, tmp_path, log_lines):
    rows, heard = [{"text": text} for text in phrases(10)], []
    settings = online_config(config.GRPO, zoo, tmp_path, data=rows, rewards=odd_share, eval_fraction=0.2, steps=3)
    callbacks = [lambda step: step == 2, lambda s, m: heard.append(m) or 1]
    exported = jaxrlhf.run(settings, callbacks=callbacks)
    lines = jaxrlhf.read_metrics(settings.run_dir)
    assert lines == read_jsonl(tmp_path / "run/metrics.jsonl") and [line["step"] for line in lines] == [1, 2]
    assert all(told.items() <= line.items() and "reward/mean" in told for told, line in zip(heard, lines, strict=True))
    assert "eval/reward" in lines[1] and json.loads((exported / "jaxrlhf.json").read_text())["step"] == 2
    weights = (exported / "model.safetensors").read_bytes()
    assert (export(settings.run_dir, tmp_path / "out", step=2) / "model.safetensors").read_bytes() == weights
    assert "Reward" in report(settings.run_dir).read_text()

    assert jaxrlhf.run(settings, callbacks=callbacks) == exported and "A callback has ended" in " ".join(log_lines)
    (exported / "jaxrlhf.json").unlink()  # As if it had been killed before its export.
    jaxrlhf.run(settings)
    assert len(heard) == len(jaxrlhf.read_metrics(settings.run_dir)) == 2 and (exported / "jaxrlhf.json").exists()
    with pytest.raises(UserError, match="the content of the data differs"):
        jaxrlhf.run(replace(settings, data=rows[1:]))

    longer = replace(settings, steps=4, eval_every=2)
    (
        jaxrlhf.run(longer),
        jaxrlhf.run(replace(longer, run_dir=tmp_path / "unbroken", data=datasets.Dataset.from_list(rows))),
    )
    assert_same_run(tmp_path / "run", tmp_path / "unbroken")


def test_callbacks_take_what_they_name():
    def patient(metrics, patience=3):
        return metrics["loss"] < patience

    for fn in (patient, lambda metrics, step: step == 5, lambda a, b: a == 5, lambda **given: given["step"] == 5):
        assert Callbacks([fn]).end_run(5, {"loss": 1.0}) and not Callbacks(fn).end_run(4, {"loss": 9.0})
    with pytest.raises(UserError, match=r"callback <lambda> needs 'state'.*step, metrics"):
        Callbacks([lambda state: None])


@pytest.mark.slow
def test_generate_and_score_give_the_lines_of_their_commands(zoo, tmp_path):
    file, out = write_jsonl(tmp_path / "in.jsonl", rows := [{"prompt": "cat"}, {"prompt": ""}]), tmp_path / "out.jsonl"
    assert (
        run_here("generate", "--model", zoo(), "--data", file, "--out", out, "--max-new-tokens", 4, "--samples", 2) == 0
    )
    assert (
        generate(zoo(), ["cat", ""], max_new_tokens=4, samples=2) == read_jsonl(out) and "error" in read_jsonl(out)[1]
    )
    assert run_here("score", "--model", zoo(head="score"), "--data", file, "--out", out) == 0
    assert score(zoo(head="score"), rows) == read_jsonl(out)


@pytest.mark.slow
def test_in_a_notebook(zoo, tmp_path, monkeypatch):
    from jupyter_client.manager import start_new_kernel

    monkeypatch.setenv("JUPYTER_RUNTIME_DIR", str(tmp_path))
    monkeypatch.setenv("IPYTHONDIR", str(tmp_path))
    monkeypatch.setenv("JAX_NUM_CPU_DEVICES", "1")
    cell = f"""
import jaxrlhf, sys
from jaxrlhf import config
assert sys.executable == {sys.executable!r}
async def short(completions):
    return [-len(text) for text in completions]
rollout = config.Rollout(2, samples_per_prompt=2, max_new_tokens=4)
rewards = [short, config.RewardFunction(lambda completion_ids: list(map(len, completion_ids)), isolate=True)]
stage = config.GRPO({str(tmp_path / "run")!r}, actor={zoo()!r},
    data=[dict(text="cat")], rewards=rewards, rollout=rollout, steps=2)
print(jaxrlhf.run(stage).name, len(jaxrlhf.read_metrics(stage.run_dir)))
"""
    manager, client = start_new_kernel(startup_timeout=300)
    outputs = []
    try:
        reply = client.execute_interactive(cell, timeout=600, output_hook=outputs.append)
    finally:
        client.stop_channels(), manager.shutdown_kernel(now=True)
    assert reply["content"]["status"] == "ok", reply["content"]
    bars = [output["content"] for output in outputs if output["msg_type"].endswith("display_data")]
    assert [bar["data"]["text/html"].split(">")[0] for bar in bars] == [
        f'<progress value="{n}" max="2"' for n in range(3)
    ]
    assert len({bar["transient"]["display_id"] for bar in bars}) == 1
    text = "".join(output["content"]["text"] for output in outputs if output["msg_type"] == "stream")
    assert "export 2" in text and "step 1/2" not in text and "\x1b[?25" not in text


def test_a_script_without_pytorch_is_not_told_that_models_are_unavailable():
    def console_of(imports):
        script = f"import sys; sys.modules['torch'] = None; import {imports}"
        variables = {name: value for name, value in os.environ.items() if not name.startswith("TRANSFORMERS_")}
        return subprocess.run([sys.executable, "-c", script], env=variables, capture_output=True, check=True).stderr

    assert b"PyTorch" in console_of("transformers")
    assert b"PyTorch" not in console_of(
        "jaxrlhf; assert jaxrlhf.Episode and 'jax' not in sys.modules; import transformers"
    )
