"""How models write tool calls, as Transformers' response templates.

Its parser takes a call that is never closed for a whole one. So each of these names the group that closes a call, and
its transform fails without it.
"""

from typing import Any

ResponseTemplate = dict[str, Any]

_NAMED = {"function": {"name": "{name}", "arguments": "{content}"}}
_CLOSED = {"closed": "{closed}"}
_THINKING = {"open": "<think>", "close": "</think>"}


def _format(calls: dict[str, Any], reasoning: dict[str, Any] = _THINKING, **content: str) -> ResponseTemplate:
    texts = {"reasoning_content": reasoning, "content": content}
    fields = {name: field | {"repeats": True, "join": "\n"} for name, field in texts.items()}
    return {"start_anchor_pattern": r"\A", "fields": fields | {"tool_calls": {"repeats": True} | calls}}


def _tagged_arguments(pattern: str) -> dict[str, Any]:
    return {"content": "xml-inline", "content_args": {"tag_pattern": pattern}, "transform": _NAMED | _CLOSED}


CALL_FORMATS = {
    "Hermes-style JSON": _format(
        {
            "open": "<tool_call>",
            "close_pattern": "(?P<closed></tool_call>)",
            "content": "json",
            "transform": {"function": "{content}"} | _CLOSED,
        }
    ),
    "Qwen's XML": _format(
        {
            "open_pattern": r"<tool_call>\s*(?:<function=(?P<name>[^>\n]+)>)?",
            "close_pattern": r"(?<=(?:</parameter>|<function=[^>\n]+>)\s*)</function>\s*(?P<closed></tool_call>)",
            **_tagged_arguments(r"<parameter=(?P<key>[^>\n]+)>\n?(?P<value>.*?)\n?</parameter>"),
        }
    ),
    "GLM": _format(
        {
            "open_pattern": r"<tool_call>\s*(?P<name>[^<\s]*)",
            "close_pattern": r"(?<=(?:</arg_value>|<tool_call>\s*[^<\s]+)\s*)(?P<closed></tool_call>)",
            **_tagged_arguments(r"<arg_key>(?P<key>.*?)</arg_key>\s*<arg_value>(?P<value>.*?)</arg_value>"),
        }
    ),
    "Llama 3": _format(
        {
            "open_pattern": r'\A\s*(?:<\|python_tag\|>\s*)?(?=\{\s*(?:"type":\s*"function",\s*)?"name":)',
            "content": "json",
            "transform": {"function": {"name": "{content.name}", "arguments": "{content.parameters}"}},
        }
    ),
    "Mistral": _format(
        {
            "open_pattern": r"\[TOOL_CALLS\]\s*(?:(?P<name>[^\[\s]+)(?:\[CALL_ID\]\w*)?\[ARGS\])?",
            "close_pattern": r"(?=\[TOOL_CALLS\])",
            "content": "json",
            "transform": _NAMED,
        },
        {"open": "[THINK]", "close": "[/THINK]"},
    ),
    "Mistral's list": _format(
        {"open": "[TOOL_CALLS]", "content": "json", "repeats": False, "transform": {"function": "{content}"}}
    ),
    "gpt-oss": _format(
        {
            "open_pattern": r"(?:<\|channel\|>\w+)? ?to=(?:functions\.)?(?P<name>[\w.-]+).*?<\|message\|>",
            "close": "<|call|>",
            "content": "json",
            "transform": _NAMED,
        },
        {"open": "<|channel|>analysis<|message|>", "close": "<|end|>"},
        open_pattern=r"<\|channel\|>(?:final|commentary)<\|message\|>",
        close="<|end|>",
    ),
}
