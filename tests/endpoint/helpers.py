import functools
import linecache
import re
import ssl
from pathlib import Path

from jaxrlhf.rollout.endpoint.chat import Reply

KEY = "the-episodes-key"
MODEL = "owner/model"
QUESTION = {"role": "user", "content": "What is 2 + 3?"}
TLS = ssl.SSLContext(ssl.PROTOCOL_TLS_CLIENT)  # Or each client would read the system's certificates.


class Script:
    """A replier. Each of `replies` is a `Reply`, an exception to raise, or an async function that gives one."""

    def __init__(self):
        self.url = None
        self.replies = []
        self.chats = []

    async def __call__(self, chat):
        self.chats.append(chat)
        reply = self.replies.pop(0)
        if isinstance(reply, Exception):
            raise reply
        return await reply(chat) if callable(reply) else reply


def call(call_id, name="add", **arguments):
    return {"id": call_id, "type": "function", "function": {"name": name, "arguments": arguments}}


def says(content, finish="stop", stop_string=None, **fields):
    message = {"role": "assistant", "content": content} | fields
    return Reply(message, "tool_calls" if "tool_calls" in fields else finish, 11, 7, stop_string)


def result(call_id, content):
    return {"role": "tool", "content": content, "tool_call_id": call_id}


@functools.cache
def manual():
    """What the examples in docs/reference/endpoint.md define."""
    page = (Path(__file__).parents[2] / "docs/reference/endpoint.md").read_text()
    source = "\n".join(re.findall(r"```python\n(.*?)```", page, re.DOTALL))
    linecache.cache["<manual>"] = (len(source), None, source.splitlines(True), "<manual>")  # smolagents reads it.
    names = {"__name__": __name__}
    exec(compile(source, "<manual>", "exec"), names)
    return names
