"""Anthropic's `/v1/messages`."""

import itertools
import json
from collections.abc import Iterator

from jaxrlhf.data.examples import Message
from jaxrlhf.data.messages import turn
from jaxrlhf.rollout.endpoint import reading, writing
from jaxrlhf.rollout.endpoint.chat import Chat, ContextFull, Refusal, Reply
from jaxrlhf.rollout.endpoint.reading import Json

_UNSUPPORTED = dict.fromkeys(("mcp_servers", "container"), "Give its tools as functions that the agent runs.")
_STOP_REASONS = {"stop": "end_turn", "length": "max_tokens", "tool_calls": "tool_use"}
_ERROR_TYPES = {
    400: "invalid_request_error",
    401: "authentication_error",
    403: "permission_error",
    404: "not_found_error",
    413: "request_too_large",
    500: "api_error",
}


def read(body: Json) -> Chat:
    reading.refuse_fields(body, _UNSUPPORTED)
    reading.require_plain_text(body, "output_format")
    reading.require_plain_text(reading.optional(body, "output_config", dict, {}), "format")
    messages = []
    system = reading.text(body, "system")
    if system:
        messages.append(turn("system", system))
    for message in reading.objects(body, "messages"):
        messages += _read_message(message)
    if messages and messages[-1]["role"] == "assistant":
        raise Refusal(f"The last message is the assistant's, which is a prefill. {reading.NO_PREFILL}")
    choice = reading.optional(body, "tool_choice", dict, {})
    return Chat(
        messages=reading.conversation(messages),
        tools=[_read_tool(tool) for tool in reading.objects(body, "tools")],
        may_call=reading.may_call(choice.get("type")),
        parallel_calls=not reading.optional(choice, "disable_parallel_tool_use", bool, False),
        max_tokens=reading.token_limit(body, "max_tokens"),
        stop=reading.stop_strings(body, "stop_sequences"),
        variables=reading.variables(body),
        sampling=reading.sampling(body),
    )


def _read_tool(tool: Json) -> Json:
    reading.require_function(tool, "custom")
    return reading.tool_schema(tool, "input_schema")


def _read_message(message: Json) -> list[Message]:
    role = reading.role(message)
    blocks = reading.parts(message, "content")
    if role == "tool":
        raise Refusal("A message has the role 'tool'. Send a tool's result as a `tool_result` in a user's message.")
    if role == "assistant":
        return [_read_assistant(blocks)]
    messages = []
    for are_results, adjacent in itertools.groupby(blocks, key=lambda block: block.get("type") == "tool_result"):
        if are_results:
            messages += [_read_result(block) for block in adjacent]
        else:
            messages.append(turn(role, "".join(map(reading.part_text, adjacent))))
    return messages or [turn(role, "")]


def _read_result(block: Json) -> Message:
    """Templates have no place for `is_error`, so the text alone tells the model."""
    return reading.tool_result(reading.required(block, "tool_use_id", str), reading.text(block, "content"))


def _read_assistant(blocks: list[Json]) -> Message:
    content = ""
    reasoning = ""
    calls = []
    for block in blocks:
        if block.get("type") == "thinking":
            reasoning += reading.required(block, "thinking", str)
        elif block.get("type") == "tool_use":
            call_id = reading.required(block, "id", str)
            name = reading.required(block, "name", str)
            calls.append(reading.tool_call(call_id, name, reading.optional(block, "input", dict, {})))
        else:
            content += reading.part_text(block)
    return reading.assistant(content, reasoning, calls)


def write(reply: Reply, model: str) -> Json:
    at_stop_string = reply.finish == "stop" and reply.stop_string is not None
    return {
        "id": writing.new_id("msg_"),
        "type": "message",
        "role": "assistant",
        "model": model,
        "content": list(_blocks(reply.message)),
        "stop_reason": "stop_sequence" if at_stop_string else _STOP_REASONS[reply.finish],
        "stop_sequence": reply.stop_string if at_stop_string else None,
        "usage": {"input_tokens": reply.prompt_tokens, "output_tokens": reply.completion_tokens},
    }


def _blocks(message: Message) -> Iterator[Json]:
    calls = message.get("tool_calls", ())
    reasoning = message.get("reasoning_content")
    if reasoning:
        yield {"type": "thinking", "thinking": reasoning, "signature": ""}
    if message["content"] or not calls:
        yield {"type": "text", "text": message["content"]}
    for call in calls:
        function = call["function"]
        yield {"type": "tool_use", "id": call["id"], "name": function["name"], "input": function["arguments"]}


def stream(answer: Json, body: Json) -> Iterator[str]:
    return map(writing.named_event, _events(answer))


def _events(answer: Json) -> Iterator[Json]:
    ending = {key: answer[key] for key in ("stop_reason", "stop_sequence")}
    begun: Json = answer | dict.fromkeys(ending) | {"content": [], "usage": answer["usage"] | {"output_tokens": 0}}
    yield {"type": "message_start", "message": begun}
    for index, block in enumerate(answer["content"]):
        kind = block["type"]
        if kind == "tool_use":
            emptied = block | {"input": {}}
            delta = {"type": "input_json_delta", "partial_json": json.dumps(block["input"])}
        else:
            emptied = block | {kind: ""}
            delta = {"type": f"{kind}_delta", kind: block[kind]}
        yield {"type": "content_block_start", "index": index, "content_block": emptied}
        yield {"type": "content_block_delta", "index": index, "delta": delta}
        yield {"type": "content_block_stop", "index": index}
    yield {"type": "message_delta", "delta": ending, "usage": answer["usage"]}
    yield {"type": "message_stop"}


def error(status: int, message: str) -> Json:
    return {"type": "error", "error": {"type": _ERROR_TYPES[status], "message": message}}


def context_error(full: ContextFull) -> Json:
    return error(400, f"prompt is too long: {full.tokens} tokens > {full.most} maximum")
