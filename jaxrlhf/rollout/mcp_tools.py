"""The tools of an MCP server, through the official client."""

import asyncio
import contextlib
import functools
import json
import os
import shlex
from typing import Any

from jaxrlhf import config
from jaxrlhf.errors import UserError
from jaxrlhf.redaction import redact, remember_secrets
from jaxrlhf.rollout.calling import EnvironmentFailed
from jaxrlhf.rollout.tools import CallError, Tool
from jaxrlhf.runtime import runner

_SECONDS_TO_CLOSE = 10


class Connection:
    """A connection to one server, which is open until `close`. All episodes of a host share it."""

    def __init__(self, options: config.MCP, timeout: float) -> None:
        try:
            import mcp
        except ImportError as error:
            raise UserError("config.MCP needs the MCP client: install jaxrlhf with the extra [mcp].") from error
        self._lost = mcp.ConnectionClosedError
        self._client = _client(options)
        self._closing = asyncio.Event()
        listed, failure = runner.Call(self._open, timeout).outcome.result()
        if failure is not None:
            raise UserError(f"Cannot list the tools of an MCP server in Rollout.tools: {_innermost(failure)}")
        self.tools = [self._tool(described) for described in listed]
        if not self.tools:
            self.close()
            raise UserError("An MCP server in Rollout.tools has no tools.")

    def close(self) -> None:
        async def let_go() -> None:
            self._closing.set()
            await self._held

        runner.wait([runner.start(let_go())], _SECONDS_TO_CLOSE)

    async def _open(self) -> list[Any]:
        listed = asyncio.get_running_loop().create_future()
        self._held = asyncio.create_task(self._hold(listed))
        try:
            await asyncio.wait([listed, self._held], return_when=asyncio.FIRST_COMPLETED)
        except asyncio.CancelledError:
            self._held.cancel()
            raise
        if listed.done():
            return listed.result()
        return self._held.result()  # It has ended without a list, so this raises its error.

    async def _hold(self, listed: asyncio.Future) -> Any:
        """Lists the tools, and then keeps the client open, as one task must both enter and leave it."""
        async with self._client as client:
            pages = [await client.list_tools()]
            while pages[-1].next_cursor:
                pages.append(await client.list_tools(cursor=pages[-1].next_cursor))
            listed.set_result([tool for page in pages for tool in page.tools])
            await self._closing.wait()

    def _tool(self, described: Any) -> Tool:
        function = {"name": described.name, "description": described.description or ""}
        schema = {"type": "function", "function": function | {"parameters": described.input_schema}}
        return Tool(schema, functools.partial(self._call, described.name))

    async def _call(self, name: str, /, **arguments: Any) -> str:
        result = None
        if not self._held.done():
            with contextlib.suppress(self._lost):
                result = await self._client.call_tool(name, arguments)
        if result is None:
            raise EnvironmentFailed(f"The connection to the MCP server of {name} is lost.")
        parts = [_as_text(part) for part in result.content]
        text = "\n".join(parts)
        if not parts and result.structured_content is not None:
            text = json.dumps(result.structured_content)
        if result.is_error:
            raise CallError(redact(text))
        return text


def _as_text(part: Any) -> str:
    """What the model cannot read, such as an image, is only named."""
    if part.type == "text":
        return part.text
    if part.type == "resource":
        return getattr(part.resource, "text", f"[resource {part.resource.uri}]")
    if part.type == "resource_link":
        link = f"[{part.name}]({part.uri})"
        return f"{link}: {part.description}" if part.description else link
    return f"[{part.type}]"


def _client(options: config.MCP) -> Any:
    import mcp
    from mcp.client.oauth import BearerAuth

    server: Any = options.server
    if options.is_url:
        token = os.environ.get(options.token_env or "")
        if options.token_env and not token:
            raise UserError(f"MCP.token_env names {options.token_env}, which is not set.")
        remember_secrets({"url": server, "access_token": token})
        return mcp.Client(server, auth=BearerAuth(token) if token else None, keep_open_on_network_error=True)
    if options.is_command:
        words = shlex.split(server) if isinstance(server, str) else server
        remember_secrets([shlex.join(words), options.env])
        command, *arguments = words or [""]
        server = mcp.StdioServerParameters(command=command, args=arguments, env=options.env)
    return mcp.Client(server)


def _innermost(error: BaseException) -> str:
    while isinstance(error, BaseExceptionGroup):
        error = error.exceptions[0]
    return redact(str(error) if isinstance(error, runner.TimedOut) else f"{type(error).__name__}: {error}")
