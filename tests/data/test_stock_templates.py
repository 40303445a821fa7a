"""Generated conversations through every chat template that TRL ships, against Transformers' own rendering."""

import datetime
import itertools
import json
import random
import re
import types

import pytest

from jaxrlhf import config
from jaxrlhf.data import masks, tokenizing
from jaxrlhf.data.layouts import parse_row
from jaxrlhf.data.skipping import BadRow
from jaxrlhf.data.tokenizer import TemplateRefusal
from jaxrlhf.data.tool_fields import with_tool_fields
from tests.data.helpers import targets
from tests.data.stock import NAMES, stock_tokenizer

TIDE = {"type": "object", "properties": {"port": {"type": "string", "description": "Where"}}, "required": ["port"]}
TOOLS = [{"type": "function", "function": {"name": "tide", "description": "GIVEN0x", "parameters": TIDE}}]


@pytest.fixture(autouse=True)
def fixed_date(monkeypatch):
    """Ours is fixed, so that a run's ids do not change at midnight."""
    clock = types.SimpleNamespace(now=lambda: datetime.date(2024, 7, 26))
    monkeypatch.setattr("transformers.utils.chat_template_utils.datetime", clock)


def conversation(draw, thinks, calls):
    """Each text is a word of its own: GIVEN for what the model reads, and SAID or THOUGHT for what it writes."""
    numbers = itertools.count(1)

    def word(kind):
        return f"{kind}{next(numbers)}x" + draw.choice(["", " and more", "\nin two lines", " é猫"])

    def reply(content, **fields):
        if thinks and draw.random() < 0.6:
            if content and draw.random() < 0.5:
                content = f"<think>\n{word('THOUGHT')}\n</think>\n\n{content}"
            else:
                fields["reasoning_content"] = word("THOUGHT")
        return {"role": "assistant", "content": content, **fields}

    turns = [{"role": "system", "content": word("GIVEN")}] if draw.random() < 0.3 else []
    for _ in range(draw.randint(1, 3)):
        turns.append({"role": "user", "content": word("GIVEN")})
        for _ in range(draw.randint(0, 2) if calls else 0):
            function, id_ = {"name": "tide", "arguments": {"port": word("SAID")}}, f"call{len(turns):05}"
            turns.append(reply("", tool_calls=[{"type": "function", "id": id_, "function": function}]))
            turns.append({"role": "tool", "name": "tide", "tool_call_id": id_, "content": word("GIVEN")})
        turns.append(reply(word("SAID")))
    ends_in_call = turns[-2]["role"] == "tool" and draw.random() < 0.4
    return turns[:-2] if ends_in_call else turns


def transformers_texts(tokenizer, turns, tools):
    """One for each spelling of the same conversation: templates differ in the one that they can read."""

    def spelt(turn, key, moves_inline, empty, as_json):
        turn = dict(turn)
        if moves_inline and (inline := re.match(r"<think>\n(.*)\n</think>\n\n(.*)", turn["content"], re.DOTALL)):
            turn["reasoning_content"], turn["content"] = inline.groups()
        if "reasoning_content" in turn:
            turn[key] = turn["reasoning_content"]
        if "tool_calls" in turn:
            [call] = turn["tool_calls"]
            arguments = call["function"]["arguments"]
            function = call["function"] | {"arguments": json.dumps(arguments, ensure_ascii=False)}
            turn |= {"content": empty, "tool_calls": [call | {"function": function} if as_json else call]}
        return turn

    keys = ["reasoning_content", "thinking", "reasoning", "tool_plan"]
    for spelling in itertools.product(keys, [False, True], ["", None], [False, True]):
        try:
            spelt_turns = [spelt(turn, *spelling) for turn in turns]
            spelt_turns = with_tool_fields(tokenizer.hf.chat_template, spelt_turns, tools)
            yield tokenizer.hf.apply_chat_template(spelt_turns, tools, tokenize=False)
        except Exception:
            continue


def words(kind, text):
    return set(re.findall(rf"{kind}\d+x", text))


@pytest.mark.parametrize("name", NAMES)
def test_only_what_the_assistant_writes_has_loss_and_none_of_it_is_lost_uncounted(name):
    tokenizer, draw = stock_tokenizer(name), random.Random(name)
    for thinks, calls in [*itertools.product([False, True], repeat=2)] * 5:
        turns, tools = conversation(draw, thinks, calls), TOOLS if calls and draw.random() < 0.5 else None
        row = parse_row({"messages": turns, "tools": tools})
        try:
            [tokens] = tokenizing.to_demonstrations(row, config.Source("rows"), tokenizer, 10**6)
        except (BadRow, TemplateRefusal) as refusal:
            assert "chat template" in str(refusal)
            if not (thinks or calls):  # Only with cause: the template raises an error, or reads no plain strings.
                wanted = words("(?:GIVEN|SAID)", json.dumps(turns))
                assert not any(
                    wanted <= words("(?:GIVEN|SAID)", text) for text in transformers_texts(tokenizer, turns, None)
                )
            continue
        text, runs = tokenizer.hf.decode(tokens.ids), targets(tokenizer, tokens)
        learnt = "".join(runs)

        assert words("GIVEN", text) == words("GIVEN", json.dumps([turns, tools]))
        assert not words("GIVEN", learnt)
        assert not any(re.match(r"\W*(assistant|model|user)\b", run, re.IGNORECASE) for run in runs), runs
        replies = [words("(?:SAID|THOUGHT)", json.dumps(turn)) for turn in turns if turn["role"] == "assistant"]
        for written in replies:
            is_counted = masks.STRIPPED in row.notes and written is not replies[-1]
            is_left_out = not words("THOUGHT", text) & written and not words("SAID", learnt) & written
            assert written <= words("(?:SAID|THOUGHT)", learnt) or (is_counted and is_left_out), text

        if masks.RESTORED in row.notes:  # The last turn is ours, and all before it is the template's.
            text = text[: max(text.rfind(given) for given in words("GIVEN", text))]
        elif tokenizer.turn_end_id(is_last=True) is None:  # So is the end token, where the template has none.
            text = tokenizer.hf.decode(tokens.ids[:-1])
        else:
            assert text in transformers_texts(tokenizer, turns, tools)
        assert any(theirs.startswith(text) for theirs in transformers_texts(tokenizer, turns, tools)), text
