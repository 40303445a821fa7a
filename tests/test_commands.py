"""The commands, as a user runs them."""

import dataclasses
import json
import os
import pty
import subprocess
import sys

import jax
import numpy as np
import pytest
import torch

import jaxrlhf
from jaxrlhf import config
from jaxrlhf.config.describing import settings_of
from jaxrlhf.config.loading import SHIPPED_CONFIGS, load_config
from jaxrlhf.config.overrides import apply_overrides
from jaxrlhf.data.stage_data import load_stage_data
from jaxrlhf.hf.folder import open_model
from jaxrlhf.hf.pretrained import Pretrained
from jaxrlhf.runtime.context import Context
from jaxrlhf.training.loop import make_trainer
from tests.commands import run_here, shrunk
from tests.harness import command, offline_config, online_config, pair_rows, phrases, torch_logits, write_config
from tests.marks import EXHAUSTIVE
from tests.tiny import END, load_torch, make_tokenizer, read_jsonl, write_jsonl

pytestmark = pytest.mark.usefixtures("few_devices")


def test_train_shows_its_progress_leaves_a_whole_run_folder_and_export_reads_it(zoo, tmp_path):
    file = write_config(tmp_path / "c.py", online_config(config.PPO, zoo, tmp_path, steps=3))
    ours, terminal = pty.openpty()
    line = [sys.executable, "-m", "jaxrlhf", "train", "--config", file]
    env = os.environ | {"JAX_NUM_CPU_DEVICES": "1", "TERM": "xterm", "COLUMNS": "200"}
    with subprocess.Popen(line, stdout=subprocess.PIPE, stderr=terminal, text=True, env=env) as process:
        os.close(terminal)
        screen = b""
        with pytest.raises(OSError):  # That is how a terminal tells that the other side has closed it.
            while True:
                screen += os.read(ours, 4096) or os.read(-1, 1)
        output = process.stdout.read()
    os.close(ours)
    assert process.returncode == 0, screen
    assert all(word in screen.decode() for word in ("━━━", "3/3", "reward ", "KL ", " left"))
    assert output.count("Before (reward") == output.count("After  (reward") == 3
    assert output.endswith(f"The model is in {tmp_path / 'run/export'}\n")

    run = tmp_path / "run"
    assert {"checkpoints", "tensorboard", "report.html", "export"} <= {path.name for path in run.iterdir()}
    assert json.loads((run / "config.json").read_text()).keys() >= {"config", "versions", "format_version"}
    sample = read_jsonl(run / "rollouts/step_000001.jsonl")[0]
    assert sample.keys() >= {"prompt", "completion", "prompt_ids", "completion_ids", "logprobs", "reward", "finished"}
    promised = """reward/mean reward/odd_share kl/mean kl/coef actor/loss actor/grad_norm actor/entropy
        actor/clip_fraction critic/loss critic/grad_norm critic/explained_variance sampler/logprob_gap
        completion/length time/step time/generate perf/tokens_per_second perf/mfu perf/compilations"""
    metrics = read_jsonl(run / "metrics.jsonl")
    assert all(np.isfinite(line[name]) for line in metrics for name in promised.split())
    assert [line["perf/compilations"] > 0 for line in metrics] == [True, False, False]
    assert run_here("export", "--run", run, "--out", tmp_path / "half", "--dtype", "float16") == 0
    np.testing.assert_allclose(
        *(torch_logits(load_torch(path), [1, 9]) for path in (tmp_path / "half", run / "export")), atol=0.02
    )


@pytest.mark.parametrize(
    ("override", "message"),
    [
        ("rollout.max_tokens=3", "Did you mean 'max_new_tokens'?"),
        ("data[0].path=absent.jsonl", "No data file matches absent.jsonl"),
        ("critic.path=./absent", "There is no model folder ./absent"),
        ("reference.path=no such/model", "is not a folder, and the Hub gave no such model"),
        ("mesh.tensor=16", "JAX has 8 cpu device(s)"),
        ("run_dir=/dev/null", "is a file"),
    ],
)
def test_a_mistake_gets_one_message_and_status_2_before_any_weights_load(
    zoo, tmp_path, capsys, monkeypatch, override, message
):
    monkeypatch.setattr(Pretrained, "load", lambda *_: pytest.fail("Weights were loaded."))
    file = write_config(tmp_path / "c.py", online_config(config.PPO, zoo, tmp_path))
    assert run_here("train", "--config", file, f"--config.{override}") == 2
    printed = capsys.readouterr()
    assert message in printed.err and printed.err.count("Error") == 1 and not printed.out
    assert not (tmp_path / "run").exists()


def test_help_and_config_mistakes_need_neither_jax_nor_transformers():
    for arguments, status in ((["--help"], 0), (["--config", "ppo", "--help"], 0), (["--config", "pop"], 2)):
        result = command("train", *arguments, env={"PYTHONPROFILEIMPORTTIME": "1"})
        imported = {line.rpartition("|")[2].strip() for line in result.stderr.splitlines()}
        assert result.returncode == status and "jaxrlhf.cli" in imported and not imported & {"jax", "transformers"}


def help_of(capsys, *arguments):
    with pytest.raises(SystemExit, match="0"):
        run_here(*arguments)
    return " ".join(capsys.readouterr().out.split())


def test_help_alone_lists_the_shipped_configs_and_the_common_fields(capsys):
    text = help_of(capsys, "train", "--help")
    assert all(f" {path.stem} " in text for path in SHIPPED_CONFIGS.glob("*.py"))
    assert all(f"--config.{field.name}" in text for field in dataclasses.fields(config.Stage))
    assert "--config.seed=0 Decides data order" in text and "train --config ppo --help" in text


@pytest.mark.parametrize("line", [["train", "--join-timeout", "5"], ["plan"]])
def test_help_with_a_config_shows_each_field_with_its_value_and_meaning(capsys, line):
    text = help_of(capsys, *line, "-h", "--config", "ppo", "--config.steps", "7", "--config.critic.lora.rank=3")
    for shown in (
        "--config.steps=7 Rounds of sampling",
        "--config.critic.lora.rank=3 The adapters' rank.",
        "--config.rewards[0].label='POSITIVE' Give this class's probability.",
        "A Pretrain has data, weight,",
    ):
        assert shown in text


@pytest.mark.parametrize("name", sorted(path.stem for path in SHIPPED_CONFIGS.glob("*.py")))
def test_every_field_in_the_help_has_a_meaning_and_a_path_that_overrides_take(name):
    settings = load_config(name)
    for path, value, meaning in settings_of(settings):
        assert meaning, path
        if value == "None" or value[0].isdigit():
            assert apply_overrides(settings, [f"--config{path}={value}"]) == settings


def test_profile_leaves_a_trace(zoo, tmp_path):
    file = write_config(tmp_path / "c.py", offline_config(config.SFT, zoo, tmp_path, steps=2))
    assert run_here("train", "--config", file, "--profile") == 0
    [trace] = (tmp_path / "run/profile").rglob("*.xplane.pb")
    assert list(jax.profiler.ProfileData.from_file(str(trace)).planes)


def test_score_answers_every_row_in_order(zoo, tmp_path):
    turns = [{"role": "user", "content": "red cat"}, {"role": "assistant", "content": "good dog sings"}]
    rows = [
        {"messages": turns},
        {"nothing": 1},
        {"text": "blue bird"},
        {"prompt": "red cat", "chosen": "good dog sings", "rejected": "bad"},
    ]
    data, folder, tokenizer = write_jsonl(tmp_path / "in.jsonl", rows), zoo(head="score"), make_tokenizer()
    assert run_here("score", "--model", folder, "--data", data, "--out", tmp_path / "out.jsonl") == 0
    chat, bad, text, pair = read_jsonl(tmp_path / "out.jsonl")
    expected = [
        torch_logits(load_torch(folder, "score"), ids)[0]
        for ids in (tokenizer.apply_chat_template(turns)["input_ids"], tokenizer.encode("blue bird"))
    ]
    assert [chat["score"], text["score"], pair["chosen_score"]] == pytest.approx([*expected, expected[0]], abs=1e-4)
    assert bad["score"] is None and bad["error"] and abs(pair["rejected_score"] - pair["chosen_score"]) > 1e-3
    assert run_here("score", "--model", folder, "--data", data, "--out", data) == 2


@pytest.mark.slow
def test_generate_matches_transformers_and_keeps_the_best_of_n(zoo, tmp_path):
    texts, tokenizer = phrases(3), make_tokenizer()
    data = write_jsonl(tmp_path / "in.jsonl", [{"text": text} for text in texts])
    arguments = ("generate", "--model", zoo(), "--data", data, "--out", tmp_path / "out.jsonl", "--max-new-tokens", 5)
    assert run_here(*arguments, "--temperature", 0) == 0
    for text, line in zip(texts, read_jsonl(tmp_path / "out.jsonl"), strict=True):
        ids = tokenizer.encode(text)
        reply = load_torch(zoo()).generate(torch.tensor([ids]), max_new_tokens=5, eos_token_id=END)[0, len(ids) :]
        assert (line["prompt"], line["completion"]) == (text, tokenizer.decode(reply, skip_special_tokens=True))
    assert run_here(*arguments, "--samples", 4, "--reward-model", zoo(head="score")) == 0
    judge = load_torch(zoo(head="score"), "score")
    for line in read_jsonl(tmp_path / "out.jsonl"):
        replies = [sample["completion"] for sample in line["samples"]]
        scores = [torch_logits(judge, tokenizer.encode(line["prompt"] + reply))[0] for reply in replies]
        assert len(set(replies)) == 4 and line["completion"] == replies[np.argmax(scores)]
        assert line["score"] == pytest.approx(max(scores), abs=1e-4)


@pytest.mark.parametrize(("name", "head"), [("generate", "language"), ("score", "score")])
@pytest.mark.slow
def test_generate_and_score_take_a_kernel(zoo, tmp_path, log_lines, name, head):
    data, out = write_jsonl(tmp_path / "in.jsonl", [{"text": "red cat"}]), tmp_path / "out.jsonl"
    arguments = [name, "--model", zoo(head=head), "--data", data, "--out", out]
    arguments += ["--max-new-tokens", 2] if name == "generate" else []
    assert run_here(*arguments, "--attention", "cudnn") == 2
    assert run_here(*arguments, "--attention", "splash") == 0
    assert any("splash attention" in line for line in log_lines) and "error" not in read_jsonl(out)[0]


@pytest.mark.parametrize("name", sorted(path.stem for path in SHIPPED_CONFIGS.glob("*.py")))
@pytest.mark.parametrize("runs", [False, pytest.param(True, marks=EXHAUSTIVE)])
def test_every_shipped_config_works_on_tiny_models(zoo, tmp_path, name, runs):
    rows = write_jsonl(tmp_path / "rows.jsonl", [row | {"answer": "#### 4"} for row in pair_rows(20)])
    settings = dataclasses.replace(shrunk(load_config(name), zoo, rows), run_dir=tmp_path / "run", steps=2)
    if not runs:
        assert make_trainer(settings, Context.on_devices()).programs
        return
    jaxrlhf.run(settings)
    assert [line["skipped_updates"] for line in read_jsonl(tmp_path / "run/metrics.jsonl")] == [0, 0]


@pytest.mark.hub
@pytest.mark.parametrize("name", ["ppo", "grpo", "similarity"])
def test_the_quick_starts_keep_all_their_prompts(name):
    settings = load_config(name)
    folder = open_model(settings.actor)
    for source, dataset in load_stage_data(settings, folder.tokenizer, folder.vocab_size).whole:
        with open(source.path) as file:
            assert len(dataset) == len(file.readlines())
