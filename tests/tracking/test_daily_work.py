"""The commands and the report on one whole run with a judge, a tool, an agent and an environment."""

import html
import io
import json
import re
import shutil
import sys

import jax
import pytest
import torch
import transformers

from jaxrlhf import chat, clean, cli, config, episodes, status
from jaxrlhf.commands.conversation import Conversation
from jaxrlhf.runtime import mesh
from jaxrlhf.tracking.report import page
from tests.tiny import END, load_torch
from tests.tracking.mixed_run import REASON, make_mixed_run

pytestmark = [pytest.mark.slow, pytest.mark.usefixtures("few_devices")]


@pytest.fixture(scope="module")
def run(zoo, tmp_path_factory):
    make_mesh = mesh.make_mesh
    with pytest.MonkeyPatch.context() as patch:
        patch.setattr(mesh, "make_mesh", lambda sizes, devices=None: make_mesh(sizes, jax.devices()[:1]))
        patch.setitem(page._environment.filters, "svg", lambda chart: "")
        return make_mixed_run(zoo, tmp_path_factory.mktemp("mixed"))


def test_the_report_has_each_source_turn_by_turn_and_every_warning(run):
    markup = (run / "report.html").read_text()
    text = " ".join(html.unescape(re.sub(r"<[^>]*>", " ", markup)).split())
    assert "<b>bold" not in markup and "<i>rambles" not in markup and "\x1b" not in markup
    for expected in (
        "3 warnings",
        "At the start. 4 of the 4 evaluated examples have a prompt that is trained on",
        "from the source 'sums'. 2 more like it, up to step 3",
        "Unscored 8.3% 3 of 36 training episodes",
        "sums Episodes 9 Share of the mix 25% Unscored 33.3%",
        "sums: 20 + 1 answer : 21",
        'add({"a": 20, "b": 2}) result of add 22 assistant 22',
        "An episode with no score",
        "a cat Branch 2 of 2 user Sum it up. assistant a cat",
        f"reason: judge/answer {REASON} Score: 2",
        "out of turns assistant · turn's reward -0.250",
    ):
        assert expected in text


def test_episodes_show_the_mask_the_branches_and_the_reasons(run, capsys):
    assert cli.run_command(episodes.main, ["--run", str(run)]) == 0
    text = capsys.readouterr().out
    assert (
        '"b": 2}}</tool_call><|end|>⟧\n  | <|turn|>tool\n  | 22<|end|>\n  | <|turn|>assistant\n  | ⟦22<|end|>⟧' in text
    )
    assert "Branch 2, prompt" in text and "by turn: -0.25, -0.25" in text and "Column answer:\n  | 21" in text
    assert f"⟦<b>bold</b> \\x1b[2J \\u27e7<|end|>⟧\nReason judge/answer:\n  | {REASON}" in text
    assert text.endswith("Unscored: 1.\n")
    [unscored] = episodes.episodes(run, unscored=True)
    followed = episodes.episodes(run, row=unscored["row"])
    assert [line["step"] for line in followed] == [0, 1, 1, 1, 2, 2, 2, 3, 3, 3, 3]


def test_status_and_clean(run, tmp_path):
    copy = shutil.copytree(run, tmp_path / "copy")
    before = status.status(copy)
    assert (before["state"], before["step"], len(before["warnings"])) == ("finished", 3, 3)
    assert clean.clean(copy) == [str(copy / "checkpoints/1"), str(copy / "checkpoints/2")]
    after = status.status(copy)
    assert after["state"] == "finished" and after["bytes"] < before["bytes"]


def greedy(model, ids, limit):
    return model.generate(torch.tensor([ids]), max_new_tokens=limit, do_sample=False)[0, len(ids) :].tolist()


def converse(monkeypatch, typed, *arguments):
    """The pieces that are printed."""
    pieces = []
    monkeypatch.setattr(cli, "print_text", lambda text, end="\n": pieces.append(text + end))
    monkeypatch.setattr(sys, "stdin", io.StringIO(typed))
    assert cli.run_command(chat.main, list(map(str, arguments))) == 0
    return pieces


def test_chat_streams_with_the_runs_prompt_and_sampling_and_equals_transformers(run, tmp_path, monkeypatch, capsys):
    copy = shutil.copytree(run, tmp_path / "copy")
    record = json.loads((copy / "config.json").read_text())
    for source in record["config"]["data"]:
        source["system_prompt"] = "Be good."
    (copy / "config.json").write_text(json.dumps(record))
    generation = copy / "export/generation_config.json"
    generation.write_text(json.dumps(json.loads(generation.read_text()) | {"temperature": 1e-4}))
    model, tokenizer = load_torch(run / "export"), transformers.AutoTokenizer.from_pretrained(run / "export")
    messages = [{"role": "system", "content": "Be good."}, {"role": "user", "content": "red cat"}]
    prompt = tokenizer.apply_chat_template(messages, add_generation_prompt=True)["input_ids"]
    first = greedy(model, prompt, 40)
    assert END not in first
    seam = tokenizer.encode("<|end|>\n<|turn|>user\ndog<|end|>\n<|turn|>assistant\n", add_special_tokens=False)
    second = greedy(model, prompt + first + seam, 40)

    typed = f"red cat\n\n{'cat ' * 600}\ndog\n/new\nred cat\n"
    pieces = converse(monkeypatch, typed, "--model", f"{copy}:3", "--max-new-tokens", 40)
    replies = [tokenizer.decode(ids, skip_special_tokens=True) for ids in (first, [], second, first)]
    assert "".join(pieces) == "\n".join(replies) + "\n"
    assert len(list(filter(None, pieces[: pieces.index("\n")]))) > 1
    remarks = capsys.readouterr().err
    assert "there is room for 512. Type /new" in remarks and "cut off at --max-new-tokens" in remarks


@pytest.mark.exhaustive
def test_a_base_model_continues_the_text_and_goes_on_after_ctrl_c(zoo):
    base = zoo(tokenizer={"template": None})
    tokenizer = transformers.AutoTokenizer.from_pretrained(base)
    prompt = tokenizer("red cat").input_ids
    expected = tokenizer.decode(prompt[1:] + greedy(load_torch(base), prompt, 30))
    conversation = Conversation(config.Model(base), None, cli.checked_sampling(0, None, None), None, False, 0)

    def interrupt(piece):
        if piece != "red cat":
            raise KeyboardInterrupt

    pieces = []
    with conversation.loaded():
        with pytest.raises(KeyboardInterrupt):
            conversation.answer("red cat", 30, interrupt)
        conversation.answer("red cat", 30, pieces.append)
    assert "".join(pieces) == expected
