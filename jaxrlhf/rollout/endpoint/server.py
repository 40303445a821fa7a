"""The HTTP server. It checks who asks, and hands each request to the module of its API and to a `Replier`."""

import dataclasses
import logging
import os
import re
import traceback
import urllib.request
from collections.abc import Callable
from types import ModuleType

from aiohttp import web

from jaxrlhf.errors import UserError
from jaxrlhf.log import logger
from jaxrlhf.rollout.endpoint import completions, messages, reading, responses
from jaxrlhf.rollout.endpoint.chat import ContextFull, Refusal, Replier
from jaxrlhf.rollout.endpoint.reading import Json
from jaxrlhf.runtime.open_files import raise_open_file_limit

_HOST = "127.0.0.1"
_LOOPBACK = re.compile(r"(https?://)?(127\.0\.0\.1|localhost|\[::1\])(:\d+)?", re.IGNORECASE)
# Each module has `read`, `write`, `stream`, `error` and `context_error`.
_APIS = {"/v1/chat/completions": completions, "/v1/responses": responses, "/v1/messages": messages}
_MODELS = "/v1/models"
_WRONG_KEY = (
    "The API key is wrong. An agent must use its `api_key`, which ends with its episode. "
    "`serve` prints its key when it starts."
)
_BACKLOG = 4096
_MAX_BODY_BYTES = 32 << 20
_SECONDS_TO_CLOSE = 0.05  # For open requests. aiohttp takes 0 as no limit.


class Endpoint:
    def __init__(self, model: str, replier_for: Callable[[str], Replier | None]) -> None:
        """`replier_for` is given the request's key, or "" if it has none. Where it gives None, the status is 401."""
        self._model = model
        self._replier_for = replier_for
        self._runner: web.AppRunner | None = None

    async def start(self, port: int = 0) -> str:
        """Gives the base URL. Port 0 is any free one."""
        raise_open_file_limit()
        _bypass_proxies()
        app = web.Application(client_max_size=_MAX_BODY_BYTES)
        app.router.add_route("*", "/{path:.*}", self._handle)
        self._runner = web.AppRunner(
            app,
            handler_cancellation=True,
            shutdown_timeout=_SECONDS_TO_CLOSE,
            access_log=None,
            logger=logging.Logger("silent", logging.CRITICAL),  # aiohttp quotes malformed headers, keys included.
        )
        await self._runner.setup()
        try:
            await web.TCPSite(self._runner, _HOST, port, backlog=_BACKLOG).start()
        except (OSError, OverflowError) as error:
            await self.close()
            raise UserError(f"Cannot listen on port {port}: {error}. Choose another port.") from None
        return f"http://{_HOST}:{self._runner.addresses[0][1]}/v1"

    async def close(self) -> None:
        """Open requests are cancelled."""
        if self._runner:
            await self._runner.cleanup()
            self._runner = None

    async def _handle(self, request: web.Request) -> web.Response:
        path = request.path.replace("/v1/v1/", "/v1/")  # Anthropic's client adds /v1 to the base URL.
        api = _APIS.get(path, messages if "anthropic-version" in request.headers else completions)
        try:
            response = await self._answer(request, path, api)
        except ContextFull as full:
            response = web.json_response(api.context_error(full), status=400)
        except Refusal as refusal:
            response = _error(api, 400, str(refusal))
        except web.HTTPRequestEntityTooLarge:
            response = _error(api, 413, f"The request has over {_MAX_BODY_BYTES >> 20} MiB. Send less.")
        except web.RequestPayloadError:
            response = _error(api, 400, "The request's body is not encoded as its headers say.")
        except Exception as error:
            logger.warning(f"The endpoint failed to answer a request to {path}.\n{traceback.format_exc()}")
            response = _error(api, 500, f"The endpoint failed with {type(error).__name__}. Its log has the cause.")
        response.headers["x-should-retry"] = "false"
        # No idle connection can then expire under a client, or stay open for an agent that never closes its client.
        response.force_close()
        return response

    async def _answer(self, request: web.Request, path: str, api: ModuleType) -> web.Response:
        if not all(_LOOPBACK.fullmatch(request.headers.get(name, _HOST)) for name in ("Host", "Origin")):
            return _error(api, 403, f"The request's Host or Origin is not this machine. Send it to {_HOST}.")
        replier = self._find_replier(request)
        if replier is None:
            return _error(api, 401, _WRONG_KEY)
        if request.method == "GET" and path == _MODELS:
            return web.json_response(_model_list(self._model))
        if request.method != "POST" or path not in _APIS:
            return _error(api, 404, f"There is no such route. Use GET {_MODELS}, or POST to {', '.join(_APIS)}.")
        body = reading.json_object(await request.read(), "The request's body")
        is_streamed = reading.optional(body, "stream", bool, False)
        is_retry = request.headers.get("x-stainless-retry-count", "0") != "0"
        reply = await replier(dataclasses.replace(api.read(body), is_retry=is_retry))
        answer = api.write(reply, self._model)
        if is_streamed:
            return web.Response(text="".join(api.stream(answer, body)), content_type="text/event-stream")
        return web.json_response(answer)

    def _find_replier(self, request: web.Request) -> Replier | None:
        """Anthropic's client sends both headers if the environment holds a key of the other kind."""
        bearer = request.headers.get("Authorization", "").partition(" ")[2].strip()
        keys = [key for key in (request.headers.get("x-api-key"), bearer) if key]
        for key in keys or [""]:
            replier = self._replier_for(key)
            if replier:
                return replier
        return None


def _error(api: ModuleType, status: int, message: str) -> web.Response:
    return web.json_response(api.error(status, message), status=status)


def _model_list(name: str) -> Json:
    """It has the fields of both OpenAI's and Anthropic's."""
    openai = {"id": name, "object": "model", "created": 0, "owned_by": "jaxrlhf"}
    anthropic = {"type": "model", "display_name": name, "created_at": "1970-01-01T00:00:00Z", "lifecycle": "active"}
    return {"object": "list", "data": [openai | anthropic], "has_more": False, "first_id": name, "last_id": name}


def _bypass_proxies() -> None:
    """HTTP clients send even a request for loopback to the environment's proxy, unless `no_proxy` names it."""
    proxies = urllib.request.getproxies()
    direct = [host.strip() for host in proxies.get("no", "").split(",") if host.strip()]
    if proxies.keys() & {"http", "all"} and direct != ["*"] and _HOST not in direct:
        for scheme, url in proxies.items():  # On macOS they may be the system's, which `no_proxy` alone would hide.
            os.environ[f"{scheme}_proxy"] = url
        for name in ("no_proxy", "NO_PROXY"):
            os.environ[name] = ",".join([*direct, _HOST])
