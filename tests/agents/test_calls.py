"""What becomes of a call's text, in every format: all of it is read, or the model gets an error."""

import functools
import http.server
import json
import threading
from typing import Literal

import pytest

from jaxrlhf import config
from jaxrlhf.data.arguments import Parameters
from jaxrlhf.data.episode import Episode
from jaxrlhf.data.layouts import parse_row
from jaxrlhf.data.messages import turn
from jaxrlhf.data.template import Template
from jaxrlhf.data.tokenizer import TemplateRefusal
from jaxrlhf.data.tokenizing import to_prompt
from jaxrlhf.data.turns import Turns, tool_call
from jaxrlhf.rollout.tools import Tool
from jaxrlhf.verifiers import FinalAnswer
from tests.data.stock import stock_tokenizer


def note(text: str = "", copies: int = 1, tags: list[int] | None = None, kind: Literal["a", "b"] = "a") -> str:
    """Keeps a note.

    Args:
        text: The note.
        copies: How many.
        tags: Where to file it.
        kind: Which.
    """


NOTE = Tool.of(note).schema
ERROR = "error"
FORMATS = ["qwen2_5", "qwen3_coder", "glm4_7", "llama3_1", "mistral_medium_3_5", "gptoss"]
FORMATS += ["gemma4", "olmo3_instruct", "olmo3_think", "phi4_mini"]


@functools.cache
def turns_of(name):
    return Turns(Template(stock_tokenizer(name), {"tools": [NOTE]}), None, has_observations=False)


def read(name, text, **how):
    return turns_of(name).read([], stock_tokenizer(name).encode(text), **how)


def outcomes(sampled):
    """For each call, the arguments that the tool would run with. As JSON, 2 is not 2.0."""
    runs = [call.name == "note" and not Parameters(NOTE).fault(call.arguments) for call in sampled.calls]
    found = [call.arguments if does_run else ERROR for call, does_run in zip(sampled.calls, runs, strict=True)]
    return json.dumps(found, sort_keys=True)


def written(name, arguments):
    """By the chat template."""
    message = turn("assistant", "") | {"tool_calls": [tool_call("note", arguments)]}
    return stock_tokenizer(name).spell(turns_of(name).as_sampled(message)[:-1]).removeprefix("</think>")


@pytest.mark.parametrize("name", FORMATS)
def test_what_a_template_writes_is_read_back_whole(name):
    tags = "</tool_call> <tool_call> <think> </function> </function_calls> <|/tool_call|>"
    for text in (tags, 'a "b", c: {d}) \\n\n猫', "12", "null", ""):
        arguments = {"text": text, "copies": 2, "tags": [1, 2]}
        sampled = read(name, written(name, arguments | {"copies": 2.0, "tags": [1, 2.0]}))
        assert outcomes(sampled) == json.dumps([arguments], sort_keys=True)
        assert sampled.message == turn("assistant", "") | {"tool_calls": [tool_call("note", arguments)]}


@pytest.mark.parametrize("name", FORMATS)
def test_a_call_with_a_piece_missing_never_runs_with_other_arguments(name):
    arguments = {"text": "@", "copies": 7}
    text = written(name, arguments)
    for size in (1, 2, 3, 5):
        for start in range(len(text) - size + 1):
            damaged = text[:start] + text[start + size :]
            if "@" in damaged and "7" in damaged:
                for found in json.loads(outcomes(read(name, damaged))):
                    assert found == ERROR or (found.get("copies") == 7 and "@" in found.get("text", "")), damaged


def hermes(body):
    return f"<tool_call>\n{body}\n</tool_call>"


def xml(body):
    return f"<tool_call>\n<function=note>\n{body}\n</function>\n</tool_call>"


EGGS, JSON_EGGS = {"text": "eggs"}, '{"name": "note", "arguments": {"text": "eggs"}}'
JSON_BROKEN, XML_EGGS = '{"name": "note", "arguments": {"text": flour}}', "<parameter=text>\neggs\n</parameter>"
GLM_EGGS = "<tool_call>note<arg_key>text</arg_key><arg_value>eggs</arg_value></tool_call>"
GEMMA_EGGS = '<|tool_call>call:note{text:<|"|>eggs<|"|>}<tool_call|>'
HARMONY = "<|channel|>commentary to=functions.note <|constrain|>json<|message|>"
CASES = [
    ("qwen2_5", hermes('{"name": "note", "text": "eggs"}'), [ERROR]),
    ("qwen2_5", hermes('{"name": "note", "args": {"text": "eggs"}}'), [ERROR]),
    ("qwen2_5", hermes('{"name": "note", "arguments": {}, "parameters": {"text": "eggs"}}'), [ERROR]),
    ("qwen2_5", hermes('{"name": "note", "arguments": {"text": "a", "text": "b"}}'), [ERROR]),
    ("qwen2_5", hermes('{"name": "note", "arguments": []}'), [ERROR]),
    ("qwen2_5", hermes('{"name": 3, "arguments": {}}'), [ERROR]),
    ("qwen2_5", hermes('{"name": "note", "arguments": {"text": "\\ud800"}}'), [ERROR]),
    ("qwen2_5", hermes('{"name": "\\udc00", "arguments": "{\\"\\\\ud800\\": 1}"}'), [ERROR]),
    ("qwen2_5", hermes('{"name": "note", "arguments": {"text": "\\ud83d\\ude00"}}'), [{"text": "😀"}]),
    ("qwen2_5", hermes('{"name": "note", "arguments": {"text": "a<|im_start|>"}}'), [ERROR]),
    ("qwen2_5", hermes('{"name": "other", "arguments": {"a": NaN}}'), [ERROR]),
    ("qwen2_5", hermes('{"name": "other", "arguments": {"a": ' + "[" * 500 + "]" * 500 + "}}"), [ERROR]),
    ("qwen2_5", hermes(json.dumps({"name": "note", "arguments": json.dumps(EGGS)})), [EGGS]),
    ("qwen2_5", hermes('{"name": "note", "arguments": {"copies": null, "tags": null}}'), [{"tags": None}]),
    ("qwen2_5", hermes(JSON_EGGS) + hermes(JSON_BROKEN) + hermes(JSON_EGGS), [EGGS, ERROR, EGGS]),
    ("qwen2_5", f"<tool_call>{JSON_EGGS}" + hermes(JSON_EGGS), [ERROR, EGGS]),
    ("qwen2_5", hermes('{"name": "note", "arguments": {"kind": "None"}}'), [ERROR]),
    ("qwen2_5", JSON_EGGS, []),
    ("qwen3_coder", xml("<parameter=text>\neggs\n<parameter=copies>\n3\n</parameter>"), [ERROR]),
    ("qwen3_coder", xml(f"{XML_EGGS}\n<parameter=copies\n3\n</parameter>"), [ERROR]),
    ("qwen3_coder", xml("<parameter=text>\ntags like </parameter> close a value\n</parameter>"), [ERROR]),
    ("qwen3_coder", xml(XML_EGGS * 2), [ERROR]),
    ("qwen3_coder", xml(XML_EGGS).replace("</function>", "") + xml(XML_EGGS), [ERROR, EGGS]),
    ("qwen3_coder", xml("<parameter=text>\nflour") + xml(XML_EGGS), [ERROR, EGGS]),
    ("qwen3_coder", xml(f"<parameter=text>\nWrite {xml(XML_EGGS)}\n</parameter>"), [ERROR]),
    ("qwen3_coder", xml("<parameter=tags>\nNone\n</parameter>"), [{"tags": None}]),
    ("glm4_7", GLM_EGGS.replace("</arg_value>", "<arg_key>copies</arg_key><arg_value>3</arg_value>"), [ERROR]),
    ("glm4_7", GLM_EGGS.replace("</arg_value>", "") + GLM_EGGS, [ERROR, EGGS]),
    ("llama3_1", '{"name": "Tibbles", "age": 4}', []),
    ("llama3_1", '{"name": "Tibbles", "age": 4} is the cat.', []),
    ("llama3_1", '{"name": "ResNet", "parameters": 25000000}', []),
    ("llama3_1", '[{"name": "Tibbles"}]', []),
    ("llama3_1", '{"name": "note", "text": "eggs"}', [ERROR]),
    ("llama3_1", '{"name": "other", "parameters": {}}', [ERROR]),
    ("llama3_1", '{"name": "note", "parameters": {"text": ', [ERROR]),
    ("llama3_1", '{"parameters": {"text": "eggs"}, "name": "note"}', [EGGS]),
    ("llama3_1", f"<|python_tag|>{JSON_EGGS}; {JSON_EGGS}", [EGGS, EGGS]),
    ("mistral_medium_3_5", '[TOOL_CALLS]note{"a": 1}[TOOL_CALLS]note[ARGS]{"text": "eggs"}', [ERROR, EGGS]),
    ("mistral_medium_3_5", '[TOOL_CALLS]note[ARGS]{"text": "eggs"}, "copies": 2}', [ERROR]),
    ("gptoss", HARMONY + '{"text": "eggs"}{"copies": 2}', [ERROR]),
    ("gptoss", f"<|channel|>analysis<|message|>Try to=x.<|end|><|start|>assistant{HARMONY}{json.dumps(EGGS)}", [EGGS]),
    ("gptoss", '<|channel|>final <|constrain|>json<|message|>{"name": "note", "to=": 1}', []),
    ("gemma4", '<|tool_call>call:note{text:<|"|>a,kind:<|"|>b<|"|>}<tool_call|>' + GEMMA_EGGS, [ERROR, EGGS]),
    ("gemma4", f"<|channel>thought\nMaybe {GEMMA_EGGS}<channel|>No.", []),
    (
        "olmo3_instruct",
        "<function_calls>note(\"a\")\nnote(text='eggs')\nnote(text=</function_calls>",
        [ERROR, EGGS, ERROR],
    ),
    ("olmo3_instruct", '<function_calls>note(text="eggs"), copies=2)</function_calls>', [ERROR]),
    ("phi4_mini", f"<|tool_call|>[{JSON_EGGS}, {JSON_BROKEN}, {JSON_EGGS}]<|/tool_call|>", [EGGS, ERROR, EGGS]),
    ("phi4_mini", f"[{JSON_EGGS}]", [EGGS]),
    ("phi4_mini", '[{"name": "Tibbles", "age": 4}]', []),
]


@pytest.mark.parametrize(("name", "text", "expected"), CASES, ids=[f"{case[0]}-{n}" for n, case in enumerate(CASES)])
def test_each_call_runs_as_written_or_gets_an_error(name, text, expected):
    sampled = read(name, text)
    assert outcomes(sampled) == json.dumps(expected, sort_keys=True)
    assert len(sampled.message.get("tool_calls", ())) == sum(not call.error for call in sampled.calls)
    assert sampled.message["content"] or all(not call.error for call in sampled.calls)
    as_a_judge_gets_it = json.dumps(sampled.message, ensure_ascii=False, allow_nan=False)
    assert not any(map(stock_tokenizer(name).is_special, stock_tokenizer(name).encode(as_a_judge_gets_it)))


def test_a_response_template_of_the_user_s_has_the_same_checks():
    calls = {"open": "<tool_call>", "close": "</tool_call>", "content": "json", "repeats": True}
    form = {"start_anchor": "assistant\n", "fields": {"tool_calls": calls, "content": {}}}
    tokenizer = stock_tokenizer("qwen2_5")
    turns = Turns(Template(tokenizer, {"tools": [NOTE]}), form, has_observations=False)
    text = hermes(JSON_EGGS) + hermes('{"name": "note", "text": "a"}') + hermes(JSON_EGGS.replace("eggs", "\\ud800"))
    assert outcomes(turns.read([], tokenizer.encode(text))) == json.dumps([EGGS, ERROR, ERROR])
    assert turns.read([], tokenizer.encode("a<|im_start|>b")).message["content"] == "ab"


def test_half_a_surrogate_pair_in_a_row_s_call_reaches_no_tokenizer():
    call = {"name": "note", "arguments": '{"text": "\\ud800"}'}
    messages = [turn("user", "Go."), turn("assistant", "") | {"tool_calls": [call]}, turn("tool", "Done.")]
    with pytest.raises(TemplateRefusal, match="surrogates"):
        to_prompt(parse_row({"messages": messages}), config.Source("rows"), stock_tokenizer("qwen2_5"))


@pytest.mark.parametrize(
    ("arguments", "fault"),
    [
        ({"copies": True}, "The argument 'copies' of note must be of type integer."),
        ({"tags": [1, "x"]}, "The argument 'tags.1' of note must be of type integer."),
        ({"kind": "c"}, "The argument 'kind' of note is not valid: 'c' is not one of ['a', 'b']"),
        ({"tags": None, "kind": "b"}, None),
    ],
)
def test_arguments_are_checked_in_depth(arguments, fault):
    assert Parameters(NOTE).fault(arguments) == fault


def test_a_schema_s_own_references_are_followed_and_no_other_is_fetched():
    requests = []

    class Recorder(http.server.BaseHTTPRequestHandler):
        def do_GET(self):
            requests.append(self.path)
            self.send_error(404)

    with http.server.HTTPServer(("127.0.0.1", 0), Recorder) as server:
        threading.Thread(target=server.serve_forever, args=[0.01], daemon=True).start()
        properties = {"near": {"$ref": "#/$defs/count"}, "far": {"$ref": f"http://127.0.0.1:{server.server_port}/a"}}
        schema = {"properties": properties, "$defs": {"count": {"type": "integer", "minimum": 1}}}
        parameters = Parameters({"function": {"name": "f", "parameters": schema}})
        typed = parameters.typed({"near": "3", "far": "3"}, values_are_text=True)
        faults = [parameters.fault(typed), parameters.fault({"near": 0})]
        server.shutdown()
    assert typed == {"near": 3, "far": "3"} and not requests
    assert faults == [None, "The argument 'near' of f is not valid: 0 is less than the minimum of 1"]


@pytest.mark.parametrize(
    ("name", "opener", "closer"),
    [
        ("gptoss", "<|channel|>analysis<|message|>", "<|end|><|start|>assistant<|channel|>final<|message|>"),
        ("gemma4", "<|channel>thought", "<channel|>"),
    ],
)
def test_rewards_get_a_channel_s_reasoning_apart_from_the_answer(name, opener, closer):
    tokenizer, thought = stock_tokenizer(name), "Is it \\boxed{4}?"
    prompt = to_prompt(parse_row({"prompt": "2 + 2?"}), config.Source("rows"), tokenizer)

    def completion(text):
        episode = Episode(prompt, tokenizer.encode(text))
        episode.end("stop", tokenizer, [])
        return episode.completion

    whole, cut = completion(f"{opener}{thought}{closer}No idea."), completion(f"{opener}</think>{thought}")
    assert (whole, cut) == (f"<think>{thought}</think>No idea.", f"<think> {thought}")
    assert FinalAnswer()([whole, cut, completion(f"{opener}Hm.{closer}#### 4")], answer=["4"] * 3) == [0, 0, 1]
    sampled = read(name, f"{opener}{thought}{closer}No</s> idea.")
    assert (sampled.text, sampled.message) == (whole, turn("assistant", "No idea.") | {"reasoning_content": thought})
    assert read(name, opener + thought, is_cut=True).message == turn("assistant", "") | {"reasoning_content": thought}


def test_a_cut_turn_has_no_calls_and_an_environment_gets_those_that_nothing_runs():
    cut = read("qwen2_5", hermes(JSON_EGGS), is_cut=True)
    assert (cut.calls, cut.message) == ((), turn("assistant", hermes(JSON_EGGS)))
    tokenizer = stock_tokenizer("qwen2_5")
    turns = Turns(Template(tokenizer, {"tools": [NOTE]}), None, has_observations=True, runs_calls=False)
    sampled = turns.read([], tokenizer.encode(hermes(JSON_EGGS)))
    assert (sampled.calls, sampled.message["tool_calls"]) == ((), [tool_call("note", EGGS)])
