import dataclasses

import pytest

from jaxrlhf import UserError, config
from jaxrlhf.data.examples import Pair, Prompt, Tokens
from jaxrlhf.data.stage_data import load_stage_data
from jaxrlhf.verifiers import FinalAnswer
from tests.data.helpers import chat, tiny_tokenizer, write_rows

MODEL = config.Model("unused")


def prompt_numbers(datasets, tokenizer):
    return [int(tokenizer.decode(pair.chosen.ids).split("#")[1]) for dataset in datasets for pair in dataset]


def test_no_prompt_is_on_both_sides_of_the_split_in_any_source_or_layout(tmp_path):
    strings = [{"prompt": f"#{n}#", "chosen": "a", "rejected": reply} for n in range(20) for reply in "bc"]
    turns = [{"chosen": chat(f"#{n}#", "d"), "rejected": chat(f"#{n}#", "e")} for n in range(20)]
    sources = [write_rows(tmp_path / "a.jsonl", strings), write_rows(tmp_path / "b.jsonl", turns, system_prompt="s")]
    stage, tokenizer = config.RewardTraining("run", model=MODEL, data=sources, eval_fraction=0.25), tiny_tokenizer()
    data, again, other = (load_stage_data(dataclasses.replace(stage, seed=seed), tokenizer, 999) for seed in (0, 0, 1))
    train, held_out = prompt_numbers(data.train, tokenizer), prompt_numbers(data.held_out, tokenizer)
    assert (len(train), len(held_out)) == (45, 15) and not set(train) & set(held_out)
    assert held_out == prompt_numbers(again.held_out, tokenizer) != prompt_numbers(other.held_out, tokenizer)
    assert data.fingerprint == again.fingerprint != other.fingerprint


def test_eval_data_replaces_the_split_and_may_change_on_resume(tmp_path, log_lines):
    rows = [{"prompt": prompt, "chosen": "a", "rejected": "b"} for prompt in "xyz"]
    stage = config.DPO("run", model=MODEL, data=[write_rows(tmp_path / "a.jsonl", rows[:2])])
    evaluated = dataclasses.replace(stage, eval_fraction=0.5, eval_data=[write_rows(tmp_path / "b.jsonl", rows[1:])])
    plain, data = (load_stage_data(each, tiny_tokenizer(), 999) for each in (stage, evaluated))
    assert [len(dataset) for dataset in data.train + data.held_out] == [2, 2] and plain.held_out == []
    assert isinstance(data.train[0][0], Pair) and data.fingerprint == plain.fingerprint
    assert log_lines[-1] == "1 of the 2 examples of eval_data have a prompt that is trained on."


def test_a_single_prompt_is_trained_on_and_a_reward_model_gets_a_template(tmp_path, log_lines):
    source = write_rows(tmp_path / "a.jsonl", [{"prompt": "x", "chosen": "a", "rejected": "b"}])
    tokenizer = tiny_tokenizer()
    data = load_stage_data(config.RewardTraining("run", model=MODEL, data=[source]), tokenizer, 999)
    assert tokenizer.hf.decode(data.train[0][0].chosen.ids.tolist()) == "User: x\n\nAssistant: a</s>"
    assert data.held_out == [] and log_lines[-1].startswith("Nothing is held out")


def test_an_online_stage_has_its_own_limits_and_one_template_for_all_sources(tmp_path, log_lines):
    prompts = write_rows(tmp_path / "a.jsonl", [{"prompt": "x"}, {"prompt": "x" * 30}])
    stage = config.PPO(
        "run",
        actor=MODEL,
        data=[prompts, write_rows(tmp_path / "b.jsonl", [chat("x")])],
        rewards=[config.RewardFunction(len)],
        rollout=config.Rollout(max_prompt_tokens=30),
        pretrain=config.Pretrain([write_rows(tmp_path / "c.jsonl", [{"text": "x" * 6}])], max_tokens=5),
    )
    data = load_stage_data(stage, tiny_tokenizer(), 999)
    (first,), (second,) = data.train
    assert isinstance(first, Prompt) and first.ids == second.ids
    assert isinstance(data.pretrain[0][0], Tokens) and data.pretrain[0].lengths.tolist() == [5, 3]
    assert len(log_lines) == 7  # The template, and each source's rows and columns once.


def test_an_offline_stage_warns_of_text_that_it_does_not_train_on(tmp_path, log_lines):
    row = {"prompt": "a", "completion": "b", "rationale": "because", "id": 7}
    load_stage_data(
        config.SFT("run", model=MODEL, data=[write_rows(tmp_path / "a.jsonl", [row])]), tiny_tokenizer(), 999
    )
    assert "Columns in the tokens: `prompt`, `completion`; unused: `rationale`, `id`." in log_lines[-2]
    assert "the text in `rationale` is not trained on" in log_lines[-1]


def grpo(source, *functions):
    return config.GRPO("run", actor=MODEL, data=[source], rewards=[config.RewardFunction(fn) for fn in functions])


def test_an_online_stage_tells_the_columns_that_rewards_read_from_the_rest(tmp_path, log_lines):
    source = write_rows(tmp_path / "a.jsonl", [{"question": "a", "answer": "4", "level": "easy", "author": "x"}])
    load_stage_data(grpo(source, FinalAnswer(), lambda completions, level: level), tiny_tokenizer(), 999)
    assert log_lines[-1].endswith("in the tokens: `question`; only for rewards: `answer`, `level`; unused: `author`.")


@pytest.mark.parametrize("reference", [{"value": "4"}, "We add them, and then we go on. " * 9, r"\boxed{4"])
def test_a_reference_that_cannot_be_read_is_refused_with_the_data(reference, tmp_path):
    source = write_rows(tmp_path / "a.jsonl", [{"prompt": "a", "answer": answer} for answer in ("4", reference)])
    with pytest.raises(UserError, match="column 'answer', kept row 2: FinalAnswer finds no answer"):
        load_stage_data(grpo(source, FinalAnswer()), tiny_tokenizer(), 999)
