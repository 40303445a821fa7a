import pytest
from hypothesis import given
from hypothesis import strategies as st

from jaxrlhf.data.fields import LAYOUT_KEYS
from jaxrlhf.data.layouts import Row, parse_row
from jaxrlhf.data.skipping import BadRow
from tests.data.helpers import chat, seeded

texts = st.text(min_size=1, max_size=20).filter(str.strip)


def transcript(turns):
    return "".join(f"\n\n{'Human' if t['role'] == 'user' else 'Assistant'}: {t['content']}" for t in turns)


def sharegpt(turns):
    return [{"from": {"user": "human", "assistant": "gpt"}[t["role"]], "value": t["content"]} for t in turns]


@seeded
@given(texts, texts)
def test_every_layout_of_one_exchange_gives_the_same_turns(prompt, reply):
    turns = chat(prompt, reply)
    for record in [
        {"prompt": prompt, "completion": reply},
        {" Prompt": prompt, "RESPONSE": reply, "messages": None},
        {"question": prompt, "answer": reply},
        {"instruction": prompt, "input": "", "output": reply, "text": "as a template had it"},
        {"prompt": turns[:1], "completion": turns[1:]},
        {"messages": turns, "prompt": "a copy, which the conversation outranks"},
        {"messages": [turn | {"name": None} for turn in turns]},
        {"messages": [turn | {"content": [{"type": "text", "text": turn["content"]}]} for turn in turns]},
        {"conversations": sharegpt(turns)},
        turns,
    ]:
        row = parse_row(record)
        assert (row.prompt, row.replies) == (turns[:1], [turns[1:]])


@seeded
@given(st.lists(texts, min_size=1, max_size=5).filter(lambda items: len(items) % 2), texts, texts)
def test_every_layout_of_a_pair_gives_the_same_turns(history, good, bad):
    prompt, chosen, rejected = chat(*history), chat(*history, good), chat(*history, bad)
    records = [
        {"chosen": chosen, "rejected": rejected},
        {"prompt": prompt, "chosen": chosen, "rejected": rejected},
        {"prompt": history[0], "chosen": chosen, "rejected": rejected, "messages": chosen},
        {"prompt": prompt, "chosen": chosen[-1:], "rejected": rejected[-1:]},
        {"prompt": prompt, "chosen": good, "rejected": bad},
        {"conversations": sharegpt(prompt), "chosen": sharegpt(chosen)[-1], "rejected": sharegpt(rejected)[-1]},
    ]
    if not any(text.endswith("\r") for text in history):
        records.append({"chosen": transcript(chosen), "rejected": transcript(rejected)})
        records.append({"prompt": transcript(prompt) + "\n\nAssistant:", "chosen": " " + good, "rejected": " " + bad})
    for record in records:
        row = parse_row(record)
        assert (row.prompt, row.replies) == (prompt, [chosen[-1:], rejected[-1:]])


@seeded
@given(
    st.recursive(
        st.none() | st.booleans() | st.floats() | st.sampled_from(["", "user", "assistant", "Human: a\nAssistant:"]),
        lambda inner: st.lists(inner) | st.dictionaries(st.sampled_from([*LAYOUT_KEYS, "role", "content"]), inner),
        max_leaves=10,
    )
)
def test_any_json_is_a_row_or_a_bad_row(record):
    try:
        assert isinstance(parse_row(record), Row)
    except BadRow as why:
        assert why.reason


def test_transcripts_keep_empty_replies_and_repeated_speakers_and_may_part_early():
    row = parse_row(
        {"chosen": "\n\nHuman: a\n\nAssistant: b\n\nAssistant: ", "rejected": transcript(chat("a", "c", "d", "e"))}
    )
    assert row.prompt == chat("a")
    assert row.replies[0] == [{"role": "assistant", "content": "b"}, {"role": "assistant", "content": ""}]
    assert row.replies[1] == chat("a", "c", "d", "e")[1:]


def test_alpaca_input_and_a_system_column():
    row = parse_row({"system": "Be brief.", "instruction": "Add.", "input": "1 2", "output": "3", "id": 7})
    assert row.prompt == chat("Add.\n\n1 2", system="Be brief.")
    assert row.columns == {"output": "3", "id": 7}


def test_raw_pair_shares_whole_words():
    row = parse_row({"chosen": "The sky is blue", "rejected": "The sky is black"})
    assert (row.form, row.prompt[0]["content"]) == ("text", "The sky is")
    assert [reply[0]["content"] for reply in row.replies] == [" blue", " black"]


def test_without_chat_a_transcript_stays_raw_and_parts_at_a_reply():
    row = parse_row({"chosen": transcript(chat("a", "I do")), "rejected": transcript(chat("a", "I won't"))}, chat=False)
    assert (row.form, row.prompt[0]["content"]) == ("text", "\n\nHuman: a\n\nAssistant:")
    assert [reply[0]["content"] for reply in row.replies] == [" I do", " I won't"]


def test_an_empty_completion_is_not_replaced_by_the_answer():
    assert parse_row({"prompt": "a", "completion": "", "answer": "4"}).replies == [chat("a", "")[1:]]


def test_an_answer_that_is_no_reply_is_still_a_column():
    row = parse_row({"question": "Capital?", "answer": ["Bern", "Berne"]})
    assert (row.replies, row.columns) == ([], {"answer": ["Bern", "Berne"]})


@pytest.mark.parametrize(
    ("record", "reason"),
    [
        ({"ask": "a"}, r"no known layout.*\['ask'\]"),
        ({"prompt": " "}, "prompt is empty"),
        ({"prompt": True}, "not text"),
        ({"prompt": "a", "Prompt": "b"}, "differ only in case"),
        ({"prompt": "\ud83d"}, "surrogate"),
        ({"messages": "hello"}, "not a list of messages"),
        ([{"role": "narrator", "content": "a"}], "unknown role"),
        ([{"role": "user"}], "lacks its role or its content"),
        ({"chosen": chat("a", "b"), "rejected": chat("c", "d")}, "different prompts"),
        ({"chosen": chat("a", "b"), "rejected": chat("a")}, "has no response"),
        (7, "not an object"),
    ],
)
def test_bad_rows_say_why(record, reason):
    with pytest.raises(BadRow, match=reason):
        parse_row(record)
