"""OpenAI's `/v1/chat/completions`."""

import json
import time
from collections.abc import Iterator

from jaxrlhf.data.examples import Message
from jaxrlhf.data.messages import turn
from jaxrlhf.rollout.endpoint import reading, writing
from jaxrlhf.rollout.endpoint.chat import Chat, Refusal, Reply
from jaxrlhf.rollout.endpoint.reading import Json

error = writing.openai_error
context_error = writing.openai_context_error

_UNSUPPORTED = {
    "audio": "Only text is trained on, so leave it out.",
    "functions": "Give them as `tools`.",
    "function_call": "Use `tools` and `tool_calls`.",
    "logprobs": reading.NO_LOGPROBS,
    "web_search_options": "Give the search as a function that the agent runs.",
    **dict.fromkeys(("continue_final_message", "prefix"), reading.NO_PREFILL),
    **dict.fromkeys(
        ("structured_outputs", "guided_json", "guided_regex", "guided_choice", "guided_grammar"),
        "Output that is forced into a format cannot be trained on, so ask for the format in the prompt.",
    ),
}


def read(body: Json) -> Chat:
    reading.refuse_fields(body, _UNSUPPORTED)
    reading.require_plain_text(body, "response_format")
    reading.optional(body, "stream_options", dict)
    if reading.optional(body, "n", int, 1) != 1:
        raise Refusal("`n` must be 1, as an episode is trained on one reply to a request. Send a request for each.")
    return Chat(
        messages=reading.conversation([_read_message(message) for message in reading.objects(body, "messages")]),
        tools=[_read_tool(tool) for tool in reading.objects(body, "tools")],
        may_call=reading.may_call(body.get("tool_choice")),
        parallel_calls=reading.optional(body, "parallel_tool_calls", bool, True),
        max_tokens=reading.token_limit(body, "max_completion_tokens") or reading.token_limit(body, "max_tokens"),
        stop=reading.stop_strings(body, "stop"),
        variables=reading.variables(body),
        sampling=reading.sampling(body),
    )


def _read_tool(tool: Json) -> Json:
    reading.require_function(tool, "function")
    return reading.tool_schema(reading.required(tool, "function", dict), "parameters")


def _read_message(message: Json) -> Message:
    reading.refuse_fields(message, _UNSUPPORTED)
    role = reading.role(message)
    content = reading.text(message, "content")
    if role == "tool":
        return reading.tool_result(reading.required(message, "tool_call_id", str), content)
    if role != "assistant":
        return turn(role, content)
    calls = [
        reading.encoded_call(reading.required(call, "id", str), reading.required(call, "function", dict))
        for call in reading.objects(message, "tool_calls")
    ]
    reasoning = reading.text(message, "reasoning_content") or reading.text(message, "reasoning")
    return reading.assistant(content, reasoning, calls)


def write(reply: Reply, model: str) -> Json:
    message = dict(reply.message)
    calls = message.pop("tool_calls", None)
    if calls:
        message["content"] = message["content"] or None
        message["tool_calls"] = [
            {"id": call["id"], "type": "function", "function": writing.encoded_function(call)} for call in calls
        ]
    return {
        "id": writing.new_id("chatcmpl-"),
        "object": "chat.completion",
        "created": int(time.time()),
        "model": model,
        "choices": [{"index": 0, "message": message, "finish_reason": reply.finish, "logprobs": None}],
        "usage": {
            "prompt_tokens": reply.prompt_tokens,
            "completion_tokens": reply.completion_tokens,
            "total_tokens": reply.prompt_tokens + reply.completion_tokens,
        },
    }


def stream(answer: Json, body: Json) -> Iterator[str]:
    def chunk(choices: list[Json], usage: Json | None = None) -> str:
        fields = {"object": "chat.completion.chunk", "choices": choices, "usage": usage}
        return f"data: {json.dumps(answer | fields)}\n\n"

    choice = answer["choices"][0]
    text = dict(choice["message"])
    calls = text.pop("tool_calls", [])
    deltas = [text] + [{"tool_calls": [{"index": index} | call]} for index, call in enumerate(calls)]
    for delta in deltas:
        yield chunk([{"index": 0, "delta": delta, "finish_reason": None}])
    yield chunk([{"index": 0, "delta": {}, "finish_reason": choice["finish_reason"]}])
    if reading.optional(body, "stream_options", dict, {}).get("include_usage"):
        yield chunk([], answer["usage"])
    yield "data: [DONE]\n\n"
