"""Each route, through its API's own client, which checks every answer against the API's types."""

import copy
import json

import httpx
import pytest

from jaxrlhf.rollout.endpoint.chat import Chat, ContextFull, Refusal
from tests.endpoint.helpers import KEY, MODEL, QUESTION, TLS, call, result, says

PARAMETERS = {"type": "object", "properties": {"a": {"type": "integer"}}}
FUNCTION = {"name": "add", "description": "Adds.", "parameters": PARAMETERS}
SCHEMA = {"type": "function", "function": FUNCTION}
SYSTEM = {"role": "system", "content": "Be brief."}


def client_of(sdk, name, script, key):
    http_client = sdk.DefaultHttpxClient(verify=TLS)
    return getattr(sdk, name)(
        base_url=script.url, api_key=key, http_client=http_client, _strict_response_validation=True
    )


class Completions:
    path = "/chat/completions"
    tools = (SCHEMA,)
    endings = ("stop", "length", "tool_calls", "stop")

    def __init__(self, script, key=KEY):
        import openai

        self.sdk = openai
        self.client = client_of(openai, "OpenAI", script, key)

    def ask(self, messages, is_streamed=False, **fields):
        fields |= {"model": MODEL, "messages": messages}
        if not is_streamed:
            return self.client.chat.completions.create(**fields)
        with self.client.chat.completions.stream(**fields, stream_options={"include_usage": True}) as stream:
            self.streamed_text = "".join(event.delta for event in stream if event.type == "content.delta")
            return stream.current_completion_snapshot  # `get_final_completion` raises for a turn that was cut.

    def sent_back(self, answer):
        message = answer.choices[0].message
        return [message, *(result(made.id, "5") for made in message.tool_calls or ())]

    def ending(self, answer):
        return answer.choices[0].finish_reason

    def usage(self, answer):
        return answer.usage.prompt_tokens, answer.usage.completion_tokens


class Responses(Completions):
    path = "/responses"
    tools = ({"type": "function"} | FUNCTION,)
    endings = ("completed", "max_output_tokens", "completed", "completed")

    def ask(self, messages, is_streamed=False, **fields):
        fields |= {"model": MODEL, "input": messages}
        if not is_streamed:
            return self.client.responses.create(**fields)
        with self.client.responses.stream(**fields) as stream:
            events = list(stream)
        self.streamed_text = "".join(event.snapshot for event in events if event.type == "response.output_text.delta")
        return events[-1].response

    def sent_back(self, answer):
        ids = [item.call_id for item in answer.output if item.type == "function_call"]
        return [*answer.output, *({"type": "function_call_output", "call_id": id, "output": "5"} for id in ids)]

    def ending(self, answer):
        return answer.incomplete_details.reason if answer.status == "incomplete" else answer.status

    def usage(self, answer):
        return answer.usage.input_tokens, answer.usage.output_tokens


class Messages:
    path = "/messages"
    tools = ({"name": "add", "description": "Adds.", "input_schema": PARAMETERS},)
    endings = ("end_turn", "max_tokens", "tool_use", "stop_sequence")
    usage = Responses.usage

    def __init__(self, script, key=KEY):
        import anthropic

        self.sdk = anthropic
        self.client = client_of(anthropic, "Anthropic", script, key)

    def ask(self, messages, is_streamed=False, **fields):
        fields = {"model": MODEL, "messages": messages, "max_tokens": 9} | fields
        if not is_streamed:
            return self.client.messages.create(**fields)
        with self.client.messages.stream(**fields) as stream:
            self.streamed_text = "".join(stream.text_stream)
            return stream.get_final_message()

    def sent_back(self, answer):
        ids = [block.id for block in answer.content if block.type == "tool_use"]
        results = [{"type": "tool_result", "tool_use_id": id, "content": "5"} for id in ids]
        sent = [{"role": "assistant", "content": answer.content}]
        return [*sent, {"role": "user", "content": results}] if results else sent

    def ending(self, answer):
        return answer.stop_reason


@pytest.fixture(params=[Completions, Responses, Messages])
def api(request, script):
    return request.param(script)


streamed_or_not = pytest.mark.parametrize("is_streamed", [False, True], ids=["whole", "streamed"])
AWKWARD = ' é 😀 "\\u0041" \u2028\x85\r\n\ndata: [DONE]\n\n'


@streamed_or_not
def test_a_reply_that_is_sent_back_is_the_message_that_went_out(api, script, is_streamed):
    calls = [call("first", a=2, b=[1.5, None, {AWKWARD: AWKWARD}], c=10**30), call("second", "now")]
    replies = [
        says(AWKWARD),
        says(""),
        says("", tool_calls=calls),
        says("I add.", reasoning_content=AWKWARD, tool_calls=calls[:1]),
        says("", "length", reasoning_content="It was cut"),
    ]
    script.replies = [*copy.deepcopy(replies), says("")]
    sent = [QUESTION]
    expected = [QUESTION]
    for reply in replies:
        answer = api.ask(sent, is_streamed)
        assert not is_streamed or api.streamed_text == reply.message["content"]
        sent += [*api.sent_back(answer), QUESTION]
        results = [result(made["id"], "5") for made in reply.message.get("tool_calls", ())]
        expected += [reply.message, *results, QUESTION]
    api.ask(sent)
    assert script.chats[-1].messages == expected


@streamed_or_not
def test_an_answer_says_how_the_turn_ended_and_counts_its_tokens(api, script, is_streamed):
    script.replies = [says("5"), says("5", "length"), says("", tool_calls=[call("x")]), says("5", stop_string="END")]
    answers = [api.ask([QUESTION], is_streamed) for _ in range(4)]
    assert tuple(map(api.ending, answers)) == api.endings
    assert {api.usage(answer) for answer in answers} == {(11, 7)}
    assert getattr(answers[-1], "stop_sequence", "END") == "END"


def test_the_same_request_reads_alike_on_all_routes(script):
    script.replies = [says("5")] * 4
    shared = {"extra_body": {"chat_template_kwargs": {"think": False}, "temperature": 0, "top_p": 0.5, "top_k": None}}
    halves = [{"type": "text", "text": "What is "}, {"type": "text", "text": "2 + 3?"}]
    parted = [{"role": "user", "content": halves}]
    openai = shared | {"tools": Completions.tools, "tool_choice": "none"}
    Completions(script).ask([SYSTEM | {"role": "developer"}, *parted], **openai, max_tokens=9, stop="END", n=1)
    Completions(script).ask([SYSTEM, QUESTION], **openai, max_completion_tokens=9, stop=["END"])
    anthropic = shared | {"tools": Messages.tools, "tool_choice": {"type": "none"}}
    Messages(script).ask(parted, **anthropic, system="Be brief.", stop_sequences=["END"])
    openai["tools"] = Responses.tools
    Responses(script).ask(QUESTION["content"], **openai, instructions="Be brief.", max_output_tokens=9)
    expected = Chat([SYSTEM, QUESTION], [SCHEMA], False, 9, (), {"think": False}, {"temperature": 0, "top_p": 0.5})
    assert script.chats == [Chat(**vars(expected) | {"stop": ("END",)})] * 3 + [expected]


@pytest.mark.parametrize("kind", [Completions, Responses])
def test_on_openais_routes_a_turn_may_follow_the_assistants_own(script, kind):
    api = kind(script)
    replies = [says("One.", reasoning_content="Hm."), says("Two.", reasoning_content="So."), says("Three."), says("")]
    script.replies = list(replies)
    sent = [QUESTION]
    for _ in replies:
        sent += api.sent_back(api.ask(sent))
    assert script.chats[-1].messages == [QUESTION, *(reply.message for reply in replies[:3])]


def test_a_client_may_ask_for_one_call_in_a_reply(api, script):
    script.replies = [says("5")] * 2
    api.ask([QUESTION], tools=api.tools)
    if isinstance(api, Messages):
        api.ask([QUESTION], tools=api.tools, tool_choice={"type": "auto", "disable_parallel_tool_use": True})
    else:
        api.ask([QUESTION], tools=api.tools, tool_choice="auto", parallel_tool_calls=False)
    assert [(chat.may_call, chat.parallel_calls) for chat in script.chats] == [(True, True), (True, False)]


def test_the_model_is_listed(api):
    assert [model.id for model in api.client.models.list()] == [MODEL]


def test_errors_are_the_clients_own_and_are_not_retried(api, script, log_lines):
    script.replies = [ContextFull(900, 512), Refusal("No turns are left."), KeyError("a fault of ours")]
    with pytest.raises(api.sdk.BadRequestError) as full:
        api.ask([QUESTION], is_streamed=True)
    if isinstance(api, Messages):
        error = {"type": "invalid_request_error", "message": "prompt is too long: 900 tokens > 512 maximum"}
        assert full.value.body == {"type": "error", "error": error}
    else:
        assert full.value.code == "context_length_exceeded"
        assert "This model's maximum context length is 512 tokens" in full.value.body["message"]
    with pytest.raises(api.sdk.BadRequestError, match="No turns are left"):
        api.ask([QUESTION])
    with pytest.raises(api.sdk.InternalServerError, match="KeyError"):
        api.ask([QUESTION])
    assert "a fault of ours" in log_lines[-1]
    stranger = type(api)(script, "another-key")
    words = "authentication_error" if isinstance(api, Messages) else "invalid_api_key"
    for ask in (lambda: stranger.ask([QUESTION]), stranger.client.models.list):
        with pytest.raises(api.sdk.AuthenticationError) as refused:
            ask()
        assert words in refused.value.body.get("error", refused.value.body).values()
    assert len(script.chats) == 3


def user_sends(part):
    return [{"role": "user", "content": [part]}]


PREFILL = [QUESTION, {"role": "assistant", "content": "It is"}]
JSON_SCHEMA = {"type": "json_schema", "name": "sum", "schema": PARAMETERS}
REFUSED = {
    Completions: [
        ({"n": 2}, "`n` must be 1"),
        ({"tool_choice": "required"}, "did not choose"),
        ({"tool_choice": {"type": "function", "function": {"name": "add"}}}, "did not choose"),
        ({"response_format": {"type": "json_object"}}, "forced into a format"),
        ({"guided_regex": "[0-9]"}, "forced into a format"),
        ({"messages": user_sends({"type": "image_url", "image_url": {"url": "data:,"}})}, "only text"),
        ({"messages": PREFILL, "continue_final_message": True}, "did not begin"),
        ({"logprobs": True}, "rollouts/"),
        ({"messages": []}, "no messages"),
        ({"tools": [{"function": {"name": "add", "parameters": {"properties": 7}}}]}, "must be an object"),
        ({"tools": [{"function": {"name": "add", "parameters": {"$schema": []}}}]}, "must be a string"),
        ({"max_tokens": 0}, "at least 1"),
        ({"stop": [""]}, "not empty"),
        ({"temperature": "hot"}, "must be a number"),
    ],
    Responses: [
        ({"tool_choice": "required"}, "did not choose"),
        ({"text": {"format": JSON_SCHEMA}}, "forced into a format"),
        ({"input": user_sends({"type": "input_image", "image_url": "data:,"})}, "only text"),
        ({"input": [{"type": "item_reference", "id": "msg_1"}]}, "whole items"),
        ({"previous_response_id": "resp_1"}, "Nothing is stored"),
        ({"tools": [{"type": "web_search"}]}, "function that the agent runs"),
    ],
    Messages: [
        ({"tool_choice": {"type": "any"}}, "did not choose"),
        ({"tool_choice": {"type": "tool", "name": "add"}}, "did not choose"),
        ({"output_config": {"format": JSON_SCHEMA}}, "forced into a format"),
        ({"messages": user_sends({"type": "image", "source": {}})}, "only text"),
        ({"messages": PREFILL}, "did not begin"),
        ({"tools": [{"type": "bash_20250124", "name": "bash"}]}, "function that the agent runs"),
    ],
}


def test_what_cannot_be_trained_on_is_refused_with_the_reason(api, script):
    for fields, reason in REFUSED[type(api)]:
        with pytest.raises(api.sdk.BadRequestError, match=reason):
            api.ask([QUESTION], tools=api.tools, extra_body=fields)
    assert not script.chats


def damaged(value):
    """Copies, in each of which one part has another type or is left out."""
    yield from (None, 7, "x", [[]], {"x": {}})
    for key in value if isinstance(value, dict) else range(len(value)) if isinstance(value, list) else ():
        for part in damaged(value[key]):
            changed = copy.copy(value)
            changed[key] = part
            yield changed


def test_a_malformed_request_gets_400_or_reads_as_a_sound_one(api, script):
    reply = says("I add.", reasoning_content="Hm.", tool_calls=[call("x", a=2)])
    script.replies = [reply] * 1000
    sent = [QUESTION, *api.sent_back(api.ask([QUESTION]))]
    sent = json.loads(json.dumps(sent, default=lambda item: item.to_dict()))
    body = {"input" if isinstance(api, Responses) else "messages": sent, "tools": list(api.tools), "stream": True}
    body |= dict.fromkeys(("tool_choice", "stop", "stop_sequences", "max_tokens", "stream_options", "system", "text"))
    with httpx.Client(base_url=script.url, headers={"x-api-key": KEY}, verify=TLS, trust_env=False) as client:
        statuses = {client.post(api.path, json=changed).status_code for changed in damaged(body)}
        assert statuses == {200, 400}
        half_a_pair = json.dumps(body).replace("Hm.", "\\ud83d")
        for content in ("", "{", b"\xff{}", "[" * 100_000, '{"seed": NaN}', half_a_pair):
            assert client.post(api.path, content=content).status_code == 400
    for message in (message for chat in script.chats for message in chat.messages):
        assert isinstance(message["content"], str)
        assert all(isinstance(made["function"]["arguments"], dict) for made in message.get("tool_calls", ()))
