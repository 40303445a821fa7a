"""Writes the parts of an answer that several APIs share."""

import json
import uuid

from jaxrlhf.rollout.endpoint.chat import ContextFull
from jaxrlhf.rollout.endpoint.reading import Json


def new_id(prefix: str) -> str:
    return prefix + uuid.uuid4().hex


def encoded_function(call: Json) -> Json:
    function = call["function"]
    return {"name": function["name"], "arguments": json.dumps(function["arguments"], ensure_ascii=False)}


def named_event(event: Json) -> str:
    return f"event: {event['type']}\ndata: {json.dumps(event)}\n\n"


def openai_error(status: int, message: str, code: str | None = None) -> Json:
    kind = "server_error" if status == 500 else "invalid_request_error"
    if status == 401:
        code = "invalid_api_key"
    return {"error": {"message": message, "type": kind, "param": None, "code": code}}


def openai_context_error(full: ContextFull) -> Json:
    message = (
        f"This model's maximum context length is {full.most} tokens. "
        f"However, your messages resulted in {full.tokens} tokens, which exceeds the context window."
    )
    return openai_error(400, message, "context_length_exceeded")
