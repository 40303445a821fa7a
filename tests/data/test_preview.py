import json

import pytest

from jaxrlhf import cli, preview
from tests.data.helpers import chat, template_ids, tiny_tokenizer, write_rows

CONFIG = """
from jaxrlhf import config

def get_config():
    model, data = config.Model({folder!r}), [config.Source("rows.jsonl")]
    if {stage!r} == "GRPO":
        return config.GRPO("run", actor=model, data=data, rewards=[config.RewardFunction(len)])
    return getattr(config, {stage!r})("run", model=model, data=data)
"""


@pytest.fixture
def run(tmp_path, capsys):
    """Previews rows for a model folder that has no weights, and gives the exit status, stdout and stderr."""
    import transformers

    folder = tmp_path / "model"
    tiny_tokenizer(template="tagged").hf.save_pretrained(folder)
    transformers.GPT2Config(vocab_size=400, bos_token_id=0, eos_token_id=1).save_pretrained(folder)

    def run(stage, rows, *flags):
        write_rows(tmp_path / "rows.jsonl", rows)
        (tmp_path / "stage.py").write_text(CONFIG.format(folder=str(folder), stage=stage))
        return cli.run_command(preview.main, ["--config", str(tmp_path / "stage.py"), *flags]), *capsys.readouterr()

    return run


def test_jsonl_has_every_kept_row_in_file_order_held_out_ones_too(run):
    tokenizer = tiny_tokenizer(template="tagged")
    rows = [{"prompt": str(n), "chosen": "a", "rejected": "b"} for n in range(10)]
    status, out, _ = run("RewardTraining", rows, "--jsonl")
    sides = [[template_ids(tokenizer, chat(str(n), reply)) for reply in "ab"] for n in range(10)]
    assert status == 0
    assert [json.loads(line) for line in out.splitlines()] == [
        {"input_ids": pair, "loss_mask": [[0] * (len(ids) - 1) + [1] for ids in pair]} for pair in sides
    ]


@pytest.mark.parametrize("stage", ["SFT", "GRPO"])
def test_jsonl_is_the_same_for_equivalent_layouts(stage, run):
    out = run(stage, [{"question": "a", "answer": "b"}], "--jsonl")[1]
    assert out == run(stage, [chat("a", "b")], "--jsonl")[1]
    assert sum(json.loads(out)["loss_mask"]) == {"SFT": 2, "GRPO": 0}[stage]


def test_people_see_the_targets_and_no_control_characters(run):
    _, out, _ = run("SFT", [chat("a\x1b[2J", "b")] * 5, "--examples", "2")
    assert out.count("  | ⟦b<|close|>⟧") == 2 and "a\\x1b[2J" in out
    assert out.endswith("Examples: 5 to train on.\n")
    out = run("GRPO", [{"question": "a", "answer": "4"}])[1]
    assert "answer: '4'" in out and "Columns in the tokens: `question`; unused: `answer`." in out


def test_a_mistake_in_the_data_is_one_message(run):
    status, out, err = run("SFT", [{"ask": "a"}])
    assert (status, out) == (2, "") and "rows.jsonl, line 1: its keys are ['ask']" in err
