import dataclasses
import json

import pytest

from jaxrlhf import UserError, config
from jaxrlhf.data.display import preview_lines
from jaxrlhf.data.examples import Pair, Prompt, Tokens
from jaxrlhf.data.order import Stream
from jaxrlhf.data.stage_data import load_stage_data
from jaxrlhf.data.tokenizer import Tokenizer
from jaxrlhf.storage.recorded_settings import plain
from jaxrlhf.training.model_card import template_defaults
from jaxrlhf.verifiers import FinalAnswer
from tests.data.helpers import chat, tiny_tokenizer, write_rows
from tests.data.stock import stock_tokenizer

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


def rows(prompts):
    return config.Source([{"prompt": f"#{n}#", "chosen": "a", "rejected": "b"} for n in prompts])


def load_dpo(train, held_out, began_with=None):
    """The prompts' numbers on both sides, and the data."""
    stage = config.DPO("run", model=MODEL, data=list(map(rows, train)), eval_data=rows(held_out), eval_fraction=0.5)
    data = load_stage_data(stage, tokenizer := tiny_tokenizer(), 999, began_with=began_with)
    return prompt_numbers(data.train, tokenizer), prompt_numbers(data.held_out, tokenizer), data


def test_prompts_of_eval_data_are_taken_out_of_training_and_counted(log_lines):
    train, held_out, data = load_dpo([[1, 2, 2], [3]], [2, 3, 4])
    assert (train, held_out, data.overlap_metrics) == ([1], [2, 3, 4], {})
    assert "2 of 3 examples are taken out of training" in log_lines[-2] and "1 of 1 examples" in log_lines[-1]
    assert isinstance(data.train[0][0], Pair)
    assert len(Stream([rows([1]), rows([3])], data.train, seed=0, mixing="batch").take(0, 4)) == 4


def test_where_nothing_would_be_left_the_score_is_not_called_held_out(log_lines):
    train, _, data = load_dpo([[1, 2]], [1, 2, 3])
    assert (train, data.overlap_metrics) == ([1, 2], {"trained_on": 2})
    assert "held out" not in " ".join([*log_lines, *preview_lines(data, tiny_tokenizer(), 0)])


def test_a_stored_run_keeps_its_rows_whatever_it_is_evaluated_on():
    first = load_dpo([[1, 2, 3]], [3])[2]
    train, _, resumed = load_dpo([[1, 2, 3]], [1], json.loads(json.dumps(first.choices)))
    assert (train, resumed.fingerprint, resumed.trained_on) == ([1, 2], first.fingerprint, 1)
    train, _, older = load_dpo([[1, 2, 3]], [3], began_with={})
    assert (train, older.trained_on) == ([1, 2, 3], 1) and load_dpo([[1, 2, 3]], [3], older.choices)[0] == train


def test_an_environment_s_rows_differ_by_their_columns_and_pretraining_spares_held_out_prompts():
    games = [{"prompt": prompt, "seed": seed} for prompt in ("Play.", "Go.") for seed in (1, 2)]
    settings = {"data": games, "eval_data": games[:1], "rollout": config.Rollout(environment=object)}
    data = load_stage_data(config.PPO("run", actor=MODEL, **settings), tiny_tokenizer(), 999, [{None: []}] * 2)
    assert [(prompt.content, prompt.columns["seed"]) for prompt in data.train[0]] == [
        ("Play.", 2),
        ("Go.", 1),
        ("Go.", 2),
    ]
    settings = {"data": rows([1]), "eval_data": rows([2]), "pretrain": config.Pretrain([rows([1, 2])])}
    data = load_stage_data(config.PPO("run", actor=MODEL, rewards=len, **settings), tiny_tokenizer(), 999)
    assert (len(data.pretrain[0]), data.trained_on) == (1, 0)


def test_a_source_that_is_nearly_all_too_long_stops_a_new_run():
    def load(began_with=None, **options):
        source = config.Source([{"prompt": "x" * size} for size in [1] + [40] * 9], **options)
        stage = config.GRPO(
            "run",
            actor=MODEL,
            data=source,
            rewards=len,
            rollout=config.Rollout(max_prompt_tokens=9, samples_per_prompt=2),
        )
        return load_stage_data(stage, tiny_tokenizer(), 999, began_with=began_with)

    with pytest.raises(UserError, match=r"(?s)9 of 10 rows are too long for Rollout\.max_prompt_tokens.*it has 40"):
        load()
    assert len(load(max_long_fraction=0.9).train[0]) == len(load(began_with={}).train[0]) == 1


def test_a_row_s_tools_are_shown_beside_an_environment_or_else_reported_as_unused(log_lines):
    def load(schemas, began_with=None, **rollout):
        data = [{"prompt": "Go.", "tools": [{"name": "own_tool"}]}]
        stage = config.PPO("run", actor=MODEL, data=data, rewards=len, rollout=config.Rollout(**rollout))
        [[prompt]] = load_stage_data(stage, tokenizer, 9999, [{None: schemas}], began_with).train
        return "own_tool" in tokenizer.spell(prompt.ids), "in the tokens: `prompt`, `tools`" in log_lines[-1]

    tokenizer = stock_tokenizer("qwen2_5")
    assert load([], {}, environment=object) == (False, False)
    assert load([{"function": {"name": "len"}}], tools=[len]) == (False, False)
    assert load([], environment=object) == (True, True)


@pytest.mark.parametrize("row", [{"prompt": "a", "completion": "b"}, {"messages": chat("a", "b")}])
def test_a_chat_model_without_its_template_is_refused(row, tmp_path):
    def load(name, ends, began_with=None, row=row, **options):
        hf.save_pretrained(tmp_path / name)
        (tmp_path / name / "generation_config.json").write_text(json.dumps({"eos_token_id": ends}))
        tokenizer = Tokenizer.load(tmp_path / name, **options)
        data = load_stage_data(config.SFT("run", model=MODEL, data=[row]), tokenizer, 999, began_with=began_with)
        return tokenizer.decode(data.train[0][0].ids)

    hf = tiny_tokenizer().hf
    hf.add_tokens(["<|im_end|>"], special_tokens=True)
    turn_ends = [1, hf.convert_tokens_to_ids("<|im_end|>")]
    with pytest.raises(UserError, match=r"stops on <\|im_end\|>.*chat_template"):
        load("model", turn_ends)
    with pytest.raises(UserError, match="its name says so"):
        load("Cat-1B-Instruct", 1)
    assert load("model", turn_ends, chat_template="plain") == "User: a\n\nAssistant: b"
    assert load("model", turn_ends, row={"text": "ab"}) == "ab"
    assert load("model", turn_ends, began_with={}) == load("model", 1) == load("cat-1b-pt", turn_ends)
    (tmp_path / "model/jaxrlhf.json").write_text("{}")  # The export of a student, with its teacher's stop token.
    assert load("model", turn_ends) == load("model", 1)


def test_an_export_s_template_variables_are_those_of_all_rows_of_the_largest_source():
    def source(*variables, **options):
        rows = [{"messages": chat("a", "b"), "chat_template_kwargs": each} for each in variables]
        return config.Source(rows, **options)

    def defaults(*sources):
        stage = config.SFT("run", model=MODEL, data=sources)
        prompting = load_stage_data(stage, tiny_tokenizer(), 999).prompting
        return template_defaults({"config": plain(stage), "prompting": json.loads(json.dumps(prompting))})

    off, on = {"enable_thinking": False}, {"enable_thinking": True}
    assert defaults(source(off | {"user": "a"}, off | {"user": "b"})) == off
    assert defaults(source(off, off, chat_template_kwargs=on)) == off
    assert defaults(source(off, on)) == defaults(source(off), source({}, {})) == {}
    assert defaults(source({}), source(off), config.Source([{"text": "ab"}] * 2)) == off


@pytest.mark.parametrize("call", [{"name": " "}, {"name": "f", "arguments": '{"a": NaN}'}])
def test_a_call_that_no_episode_would_run_is_not_trained_on(call):
    row = {"messages": [*chat("Go."), {"role": "assistant", "tool_calls": [call]}]}
    with pytest.raises(UserError, match=r"a tool call (has no name|is not valid JSON)"):
        load_stage_data(config.SFT("run", model=MODEL, data=[row]), stock_tokenizer("qwen2_5"), 9999)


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
    assert len(log_lines) == 8  # The template, the long row, and each source's rows and columns once.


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
