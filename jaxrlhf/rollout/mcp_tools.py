"""The tools of an MCP server, through the official client."""

import asyncio
import concurrent.futures
import contextlib
import functools
import json
import os
import shlex
from typing import Any

from jaxrlhf import config
from jaxrlhf.errors import UserError
from jaxrlhf.rollout import calling
from jaxrlhf.rollout.tools import CallError, Tool

_SECONDS_TO_CLOSE = 10


class Connection:
    """Open from the start until `close`. All episodes of a host share it."""

    def __init__(self, options: config.MCP, timeout: float) -> None:
        try:
            import mcp
        except ImportError as error:
            raise UserError("config.MCP needs the MCP client: install jaxrlhf with the extra [mcp].") from error
        self._closing, self._lost = asyncio.Event(), mcp.ConnectionClosedError
        listed: concurrent.futures.Future = concurrent.futures.Future()
        self._held = calling.start(self._hold(_client(options), listed))
        concurrent.futures.wait([listed, self._held], timeout, concurrent.futures.FIRST_COMPLETED)
        if not listed.done():
            cause = _innermost(self._held.exception()) if self._held.done() else f"no answer within {timeout:g} s"
            self._held.cancel()
            raise UserError(f"Cannot list the tools of an MCP server in Rollout.tools: {cause}")
        self.tools = [self._tool(described) for described in listed.result()]
        if not self.tools:
            raise UserError("An MCP server in Rollout.tools has no tools.")

    def close(self) -> None:
        async def let_go() -> None:
            self._closing.set()

        calling.start(let_go())
        concurrent.futures.wait([self._held], _SECONDS_TO_CLOSE)

    async def _hold(self, client: Any, listed: concurrent.futures.Future) -> None:
        """The client must be entered and left by one task."""
        async with client as self._client:
            pages = [await client.list_tools()]
            while cursor := pages[-1].next_cursor:
                pages.append(await client.list_tools(cursor=cursor))
            listed.set_result([tool for page in pages for tool in page.tools])
            await self._closing.wait()

    def _tool(self, described: Any) -> Tool:
        function = {"name": described.name, "description": described.description or ""}
        schema = {"type": "function", "function": function | {"parameters": described.input_schema}}
        return Tool(schema, functools.partial(self._call, described.name))

    async def _call(self, name: str, /, **arguments: Any) -> str:
        result = None
        with contextlib.suppress(self._lost):
            result = None if self._held.done() else await self._client.call_tool(name, arguments)
        if result is None:
            raise calling.EnvironmentFailed(f"The connection to the MCP server of {name} is lost.")
        parts = [getattr(part, "text", None) or f"[{part.type}]" * (part.type != "text") for part in result.content]
        text = "\n".join(parts) if parts or result.structured_content is None else json.dumps(result.structured_content)
        if result.is_error:
            raise CallError(text)
        return text


def _client(options: config.MCP) -> Any:
    import mcp
    from mcp.client.oauth import BearerAuth

    server: Any = options.server
    if isinstance(server, str) and server.startswith(("http://", "https://")):
        if options.token_env and not os.environ.get(options.token_env):
            raise UserError(f"MCP.token_env names {options.token_env}, which is not set.")
        auth = BearerAuth(os.environ[options.token_env]) if options.token_env else None
        return mcp.Client(server, auth=auth, keep_open_on_network_error=True)
    if isinstance(server, str | tuple):
        command, *arguments = (shlex.split(server) if isinstance(server, str) else server) or [""]
        server = mcp.StdioServerParameters(command=command, args=arguments, env=dict(os.environ))
    return mcp.Client(server)


def _innermost(error: BaseException | None) -> str:
    while isinstance(error, BaseExceptionGroup):
        error = error.exceptions[0]
    return f"{type(error).__name__}: {error}"
