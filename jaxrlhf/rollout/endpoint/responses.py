"""OpenAI's `/v1/responses`. It stores nothing, so each request holds the whole conversation."""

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
    **dict.fromkeys(
        ("previous_response_id", "conversation", "prompt"),
        "Nothing is stored, so send the whole conversation as `input`, with the `output` of earlier responses.",
    ),
    "background": "Leave it out, and wait for the response.",
    "top_logprobs": reading.NO_LOGPROBS,
}
_LOGPROBS = "message.output_text.logprobs"


def read(body: Json) -> Chat:
    reading.refuse_fields(body, _UNSUPPORTED)
    reading.require_plain_text(reading.optional(body, "text", dict, {}), "format")
    if _LOGPROBS in reading.optional(body, "include", list, []):
        raise Refusal(f"`{_LOGPROBS}` is not supported. {reading.NO_LOGPROBS}")
    return Chat(
        messages=reading.conversation(_read_messages(body)),
        tools=[_read_tool(tool) for tool in reading.objects(body, "tools")],
        may_call=reading.may_call(body.get("tool_choice")),
        parallel_calls=reading.optional(body, "parallel_tool_calls", bool, True),
        max_tokens=reading.token_limit(body, "max_output_tokens"),
        variables=reading.variables(body),
        sampling=reading.sampling(body),
    )


def _read_tool(tool: Json) -> Json:
    reading.require_function(tool, "function")
    return reading.tool_schema(tool, "parameters")


def _read_messages(body: Json) -> list[Message]:
    messages = []
    instructions = reading.optional(body, "instructions", str)
    if instructions:
        messages.append(turn("system", instructions))
    if isinstance(body.get("input"), str):
        return [*messages, turn("user", body["input"])]
    for piece in map(_read_item, reading.objects(body, "input")):
        if messages and _are_one_turn(messages[-1], piece):
            messages[-1] = _joined(messages[-1], piece)
        else:
            messages.append(piece)
    return messages


def _read_item(item: Json) -> Message:
    match reading.optional(item, "type", str, "message"):
        case "message" if reading.role(item) == "tool":
            raise Refusal("A message has the role 'tool'. Send a tool's result as a `function_call_output`.")
        case "message":
            return turn(reading.role(item), reading.text(item, "content"))
        case "reasoning":
            return reading.assistant("", reading.text(item, "content") or reading.text(item, "summary"), [])
        case "function_call":
            return reading.assistant("", "", [reading.encoded_call(reading.required(item, "call_id", str), item)])
        case "function_call_output":
            return reading.tool_result(reading.required(item, "call_id", str), reading.text(item, "output"))
        case kind:
            raise Refusal(
                f"An item of type {kind!r:.60} is not supported. "
                "Send whole items of these types: message, reasoning, function_call, function_call_output."
            )


def _are_one_turn(first: Message, second: Message) -> bool:
    """A turn's reasoning, its text and each of its calls are items of their own. Text without calls ends a turn."""
    has_calls = "tool_calls" in first or "tool_calls" in second
    has_ended = first["content"] and not has_calls
    return first["role"] == second["role"] == "assistant" and not has_ended


def _joined(*pieces: Message) -> Message:
    content = "".join(piece["content"] for piece in pieces)
    reasoning = "".join(piece.get("reasoning_content", "") for piece in pieces)
    calls = [call for piece in pieces for call in piece.get("tool_calls", ())]
    return reading.assistant(content, reasoning, calls)


def write(reply: Reply, model: str) -> Json:
    is_cut = reply.finish == "length"
    status = "incomplete" if is_cut else "completed"
    return {
        "id": writing.new_id("resp_"),
        "object": "response",
        "created_at": int(time.time()),
        "model": model,
        "status": status,
        "error": None,
        "incomplete_details": {"reason": "max_output_tokens"} if is_cut else None,
        "output": [item | {"status": status} for item in _items(reply.message)],
        "parallel_tool_calls": True,
        "tool_choice": "auto",
        "tools": [],
        "usage": {
            "input_tokens": reply.prompt_tokens,
            "input_tokens_details": {"cached_tokens": 0, "cache_write_tokens": 0},
            "output_tokens": reply.completion_tokens,
            "output_tokens_details": {"reasoning_tokens": 0},
            "total_tokens": reply.prompt_tokens + reply.completion_tokens,
        },
    }


def _items(message: Message) -> Iterator[Json]:
    calls = message.get("tool_calls", ())
    reasoning = message.get("reasoning_content")
    if reasoning:
        part: Json = {"type": "reasoning_text", "text": reasoning}
        yield {"type": "reasoning", "id": writing.new_id("rs_"), "summary": [], "content": [part]}
    if message["content"] or not calls:
        part = {"type": "output_text", "text": message["content"], "annotations": []}
        yield {"type": "message", "id": writing.new_id("msg_"), "role": "assistant", "content": [part]}
    for call in calls:
        item = {"type": "function_call", "id": writing.new_id("fc_"), "call_id": call["id"]}
        yield item | writing.encoded_function(call)


def stream(answer: Json, body: Json) -> Iterator[str]:
    for number, (kind, fields) in enumerate(_events(answer)):
        yield writing.named_event({"type": f"response.{kind}", "sequence_number": number} | fields)


def _events(answer: Json) -> Iterator[tuple[str, Json]]:
    begun: Json = answer | {"status": "in_progress", "incomplete_details": None, "output": [], "usage": None}
    yield "created", {"response": begun}
    yield "in_progress", {"response": begun}
    for index, item in enumerate(answer["output"]):
        place = {"output_index": index, "item_id": item["id"]}
        is_call = item["type"] == "function_call"
        emptied: Json = {"arguments": ""} if is_call else {"content": []}
        yield "output_item.added", {"output_index": index, "item": item | emptied | {"status": "in_progress"}}
        if is_call:
            yield from _call_events(item, place)
        else:
            yield from _text_events(item["content"][0], place)
        yield "output_item.done", {"output_index": index, "item": item}
    yield answer["status"], {"response": answer}


def _call_events(call: Json, place: Json) -> Iterator[tuple[str, Json]]:
    yield "function_call_arguments.delta", place | {"delta": call["arguments"]}
    yield "function_call_arguments.done", place | {"name": call["name"], "arguments": call["arguments"]}


def _text_events(part: Json, place: Json) -> Iterator[tuple[str, Json]]:
    place = place | {"content_index": 0}
    yield "content_part.added", place | {"part": part | {"text": ""}}
    yield f"{part['type']}.delta", place | {"delta": part["text"], "logprobs": []}
    yield f"{part['type']}.done", place | {"text": part["text"], "logprobs": []}
    yield "content_part.done", place | {"part": part}
