import numpy as np
import pytest
from hypothesis import given
from hypothesis import strategies as st

from jaxrlhf import config
from jaxrlhf.data import tokenizing
from jaxrlhf.data.layouts import parse_row
from jaxrlhf.data.skipping import BadRow
from jaxrlhf.data.tokenizer import Tokenizer
from jaxrlhf.errors import UserError
from tests.data.helpers import chat, seeded, targets, template_ids, tiny_tokenizer

pieces = st.sampled_from(["the", "cat", "hello", "assistant", "user", " ", "\n", "\n\n", ",", "é", "猫"])
texts = st.lists(pieces, min_size=1, max_size=6).map("".join).filter(str.strip)
exchanges = st.lists(st.tuples(texts, texts), min_size=1, max_size=3).map(lambda pairs: sum(pairs, ()))


def prompt_of(record, tokenizer, **options):
    return tokenizing.to_prompt(parse_row(record), config.Source("rows", **options), tokenizer)


def demonstration_of(record, tokenizer, **options):
    (tokens,) = tokenizing.to_demonstrations(parse_row(record), config.Source("rows", **options), tokenizer, 999)
    return tokens


@pytest.mark.parametrize("style", ["bytes", "sentencepiece"])
@pytest.mark.parametrize(
    ("template", "written"),
    [
        ("tagged", lambda reply: f"{reply}<|close|>"),
        ("trimming", lambda reply: f"{reply.strip()}<|close|>"),
        ("bracketed", lambda reply: f" {reply}</s>"),
        (None, lambda reply: f" {reply}</s>"),
    ],
)
def test_targets_are_each_reply_and_its_terminator(style, template, written):
    tokenizer = tiny_tokenizer(style, template)

    @seeded
    @given(exchanges)
    def check(contents):
        turns = chat(*contents)
        tokens, prompt = demonstration_of(turns, tokenizer), prompt_of(turns, tokenizer)
        assert prompt.ids == template_ids(tokenizer, turns[:-1], add_generation_prompt=True)
        assert tokens.ids[: len(prompt.ids)].tolist() == prompt.ids
        assert not tokens.loss_mask[len(prompt.ids) - 1] and tokens.loss_mask[len(prompt.ids)]

        whole = template_ids(tokenizer, turns)
        assert tokenizer.hf.decode(tokens.ids.tolist()) == tokenizer.hf.decode(whole)
        if whole[: len(prompt.ids)] == prompt.ids:
            assert tokens.ids.tolist() == whole

        found, expected = targets(tokenizer, tokens), [written(reply) for reply in contents[1::2]]
        assert found[-1] == expected[-1]
        firsts = tokenizer.hf.convert_ids_to_tokens(
            tokens.ids[1:][tokens.loss_mask[1:] > tokens.loss_mask[:-1]].tolist()
        )
        for text, reply, first in zip(found, expected, firsts, strict=True):
            # Inside the prompt, a reply's first token may also hold the end of its header.
            assert text.endswith(reply) and len(text) - len(reply) < len(first)

    check()


def test_a_template_that_rewrites_earlier_turns():
    tokenizer = tiny_tokenizer(template="reasoning")
    for last, written in [("d", "<think></think>d"), ("<think>so</think>d", "<think>so</think>d")]:
        turns = chat("a", "<think>hm</think>b", "c", last)
        tokens = demonstration_of(turns, tokenizer)
        assert tokens.ids.tolist() == template_ids(tokenizer, turns)
        assert targets(tokenizer, tokens) == [f"{written}<|close|>"]  # Without its reasoning, "b" is a guess.
    assert targets(tokenizer, demonstration_of(chat("a", "b", "c", "d"), tokenizer))[0] == "b<|close|>"


def test_a_template_that_moves_the_system_prompt_to_the_last_question():
    template = (
        "{% for m in messages[1:] %}{% if m.role == 'assistant' %}{{ m.content }}</s>{% else %}"
        "[{{ messages[0].content if loop.revindex <= 2 }}{{ m.content }}]{% endif %}{% endfor %}"
    )
    tokenizer = tiny_tokenizer(template=template)
    tokens = demonstration_of(chat("a", "b", "c", "d", system="S"), tokenizer)
    assert tokenizer.hf.decode(tokens.ids.tolist()) == "[a]b</s>[Sc]d</s>"
    assert targets(tokenizer, tokens) == ["b</s>", "d</s>"]


def test_a_tool_call_is_a_target_and_its_result_is_not():
    template = (
        "{% for m in messages %}<|open|>{{ m.role }}\n{{ m.tool_calls | tojson if m.tool_calls else m.content }}"
        "<|close|>{% endfor %}{% if add_generation_prompt %}<|open|>assistant\n{% endif %}"
    )
    tokenizer = tiny_tokenizer(template=template)
    call = {"role": "assistant", "content": None, "tool_calls": ["clock"]}
    turns = [*chat("time?"), call, {"role": "tool", "content": "9"}, {"role": "assistant", "content": "nine"}]
    assert targets(tokenizer, demonstration_of(turns, tokenizer)) == ['["clock"]<|close|>', "nine<|close|>"]


def test_eos_ends_the_reply_if_the_template_has_no_terminator():
    tokenizer = tiny_tokenizer(template="unterminated")
    assert targets(tokenizer, demonstration_of(chat("a", "b", "c", "d"), tokenizer)) == [" b", " d</s>"]


def test_no_target_is_an_error():
    tokenizer = tiny_tokenizer(template="{{ messages[0].content }}")
    with pytest.raises(BadRow, match="no target"):
        demonstration_of(chat("a", "b"), tokenizer)
    with pytest.raises(BadRow, match="no response"):
        demonstration_of({"prompt": "a"}, tokenizer)


@pytest.mark.parametrize("style", ["bytes", "bos", "bos_and_eos", "sentencepiece"])
def test_without_a_template_prompt_and_completion_are_joined(style):
    tokenizer = tiny_tokenizer(style)

    @seeded
    @given(texts, texts)
    def check(prompt, completion):
        record = {"prompt": prompt, "completion": completion}
        ids, tokens = prompt_of(record, tokenizer).ids, demonstration_of(record, tokenizer)
        assert ids == [id_ for id_ in tokenizer.hf(prompt).input_ids if id_ != 1]
        assert tokens.ids[~tokens.loss_mask].tolist() == ids
        assert targets(tokenizer, tokens) == [completion + "</s>"]

    check()


@pytest.mark.parametrize("style", ["bos", "bos_and_eos", "sentencepiece"])
@pytest.mark.parametrize("template", ["trimming", None])
def test_one_bos_on_every_path(style, template):
    for record in [{"text": "the cat"}, {"text": "<s>the cat"}, {"prompt": "a", "response": "b"}, chat("a", "b")]:
        tokenizer = tiny_tokenizer(style, template)
        for ids in (prompt_of(record, tokenizer).ids, demonstration_of(record, tokenizer).ids.tolist()):
            assert ids[0] == 0 and ids.count(0) == 1


@pytest.mark.parametrize(("style", "start"), [("bytes", []), ("bos", [0])])
def test_long_text_is_split_so_that_each_token_is_a_target_once(style, start):
    tokenizer = tiny_tokenizer(style, "tagged")

    @seeded
    @given(texts, st.integers(2, 8))
    def check(text, limit):
        parts = tokenizing.to_demonstrations(parse_row({"text": text}), config.Source("rows"), tokenizer, limit)
        assert np.concatenate([p.ids[p.loss_mask] for p in parts]).tolist() == [*tokenizer.hf(text).input_ids[1:], 1]
        assert all(len(part.ids) <= limit and part.ids[: len(start)].tolist() == start for part in parts)

    check()


def test_what_a_prompt_carries_for_rewards():
    tokenizer, options = tiny_tokenizer(template="tagged"), {"system_prompt": "actor", "reward_prompt": "judge"}
    prompt = prompt_of({"question": "a", "Answer": "4"}, tokenizer, **options)
    assert prompt.ids == template_ids(tokenizer, chat("a", system="actor"), add_generation_prompt=True)
    assert (prompt.content, prompt.reward_turns) == ("a", chat("a", system="judge"))
    assert prompt.columns == {"Answer": "4", "answer": "4"}

    own = prompt_of(chat("a", "b", system="own"), tokenizer, **options)
    assert (own.content, own.reward_turns) == (chat("a", system="own"), chat("a", system="judge"))
    assert prompt_of(chat("a"), tokenizer, system_prompt="actor").reward_turns == chat("a", system="actor")
    assert prompt_of({"prompt": "a"}, tiny_tokenizer()).reward_turns == chat("a")
    assert prompt_of({"prompt": "a", "chosen": "b", "rejected": "c"}, tokenizer).columns == {}
    with pytest.raises(UserError, match="raw text has no turns"):
        prompt_of({"text": "a"}, tokenizer, **options)
    for raw in (
        prompt_of({"text": "a"}, tokenizer, system_prompt="Be kind."),
        prompt_of({"prompt": "a"}, tokenizer, chat=False),
    ):
        assert (raw.ids, raw.reward_turns) == (tokenizer.hf("a").input_ids, None)


def test_pairs_that_part_before_the_last_turn():
    tokenizer, source = tiny_tokenizer(template="tagged"), config.Source("rows")
    sides = chat("a", "b", "c", "d", "e", "f"), chat("a", "b", "c", "")
    row = parse_row({"chosen": sides[0], "rejected": sides[1], "Gap": "0.5"})
    dpo = tokenizing.to_dpo_pair(row, source, tokenizer, None)
    assert targets(tokenizer, dpo.chosen) == ["d<|close|>", "f<|close|>"]
    assert targets(tokenizer, dpo.rejected) == ["<|close|>"]

    reward = tokenizing.to_reward_pair(row, source, tokenizer, "gap")
    assert reward.margin == 0.5
    for tokens, turns in zip((reward.chosen, reward.rejected), sides, strict=True):
        assert tokens.ids.tolist() == template_ids(tokenizer, turns)
        assert np.flatnonzero(tokens.loss_mask).tolist() == [len(tokens.ids) - 1]


@pytest.mark.parametrize("margin", [None, "0,5", "nan", [1]])
def test_a_margin_must_be_a_number(margin):
    row = parse_row({"prompt": "a", "chosen": "b", "rejected": "c", "gap": margin})
    with pytest.raises(BadRow, match="`gap`"):
        tokenizing.to_reward_pair(row, config.Source("rows"), tiny_tokenizer(), "gap")


@pytest.mark.parametrize(
    ("record", "options", "items"),
    [
        ({"text": "a"}, {}, ["a"]),
        ({"prompt": "a", "completion": "b"}, {}, [chat("a", "b")]),
        ({"prompt": "a", "completion": " b"}, {"chat": False}, ["a b"]),
        (chat("a", "b"), {"reward_prompt": "judge"}, [chat("a", "b", system="judge")]),
        ({"prompt": "a", "chosen": "b", "rejected": "c"}, {}, [chat("a", "b"), chat("a", "c")]),
        ({"chosen": "a b", "rejected": "a c"}, {}, ["a b", "a c"]),
    ],
)
def test_items_to_score(record, options, items):
    assert tokenizing.to_scored_items(parse_row(record), config.Source("rows", **options), tiny_tokenizer()) == items


@pytest.mark.hub
@pytest.mark.parametrize(
    ("name", "expected"),
    [
        ("HuggingFaceTB/SmolLM2-135M-Instruct", ["Hi<|im_end|>", "Hi 猫<|im_end|>"]),
        ("distilbert/distilgpt2", [" Hi<|endoftext|>", " Hi 猫<|endoftext|>"]),
    ],
)
def test_real_tokenizers(name, expected):
    tokenizer, turns = Tokenizer.load(name), chat("Hi", "Hi", "Hi", "Hi 猫")
    tokens = demonstration_of(turns, tokenizer)
    assert tokens.ids.tolist() == template_ids(tokenizer, turns)
    assert targets(tokenizer, tokens) == expected
    assert tokenizer.turn_end_ids() == [tokenizer.hf.eos_token_id]
