"""The work of `serve`: the agents' endpoint, answered by the JAX sampler alone."""

import asyncio
import collections
import concurrent.futures
import contextlib
import itertools
import secrets
from collections.abc import Callable, Iterator
from typing import Any, Self

from jaxrlhf import config
from jaxrlhf.commands.chat_model import LEAST_TEMPERATURE, ChatModel
from jaxrlhf.engines.engine import Request
from jaxrlhf.log import logger
from jaxrlhf.rollout.endpoint.chat import Chat, Refusal, Replier, Reply
from jaxrlhf.rollout.endpoint.server import Endpoint
from jaxrlhf.rollout.history import Exchange
from jaxrlhf.runtime import runner

_REMEMBERED_TOKENS = 1 << 20  # Of the latest requests and replies, whose ids a later request may go on from.
_MOST_TEMPERATURE = 2
_NUMBERS = 1_000_000  # A request's number is in its calls' ids, which have room for six digits.


class Server(ChatModel):
    def __init__(
        self, options: config.Model, api_key: str, max_tokens: int | None, slots: int, sampling: dict[str, Any]
    ) -> None:
        super().__init__(options, max_tokens, slots, sampling)
        if not self._has_own_template:
            logger.info("The model has no chat template, so requests get a plain `User:` / `Assistant:` one.")
        self.api_key = api_key
        self.base_url = ""
        self._decoding: concurrent.futures.Future = concurrent.futures.Future()

        # Only the event loop touches these, and the history.
        self._remembered: collections.deque[Exchange] = collections.deque()
        self._remembered_tokens = 0
        self._numbers = itertools.count()
        self._arrival = asyncio.Event()
        self._is_closing = False
        self._ignored: set[str] = set()

    @contextlib.contextmanager
    def running(self, port: int) -> Iterator[Self]:
        """A failure of the sampler closes the port, and is raised at the end."""
        endpoint = Endpoint(self._model.folder.name, self._replier_for)
        with contextlib.ExitStack() as stack:
            self.base_url = runner.start(endpoint.start(port)).result()  # First, as the port may be taken.
            stack.callback(lambda: runner.start(endpoint.close()).result())
            stack.enter_context(self.loaded())
            self._decoding = runner.start(self._decode(endpoint))
            stack.callback(self._decoding.result)
            stack.callback(runner.call_soon, self._close)
            yield self

    def wait(self, until: Callable[[], bool]) -> None:
        """Waits until the condition holds or the sampler has failed."""
        while not (until() or self._decoding.done()):
            runner.wait([self._decoding])

    def _close(self) -> None:
        self._is_closing = True
        self._arrival.set()

    async def _decode(self, endpoint: Endpoint) -> None:
        try:
            with concurrent.futures.ThreadPoolExecutor(1) as thread:
                while not self._is_closing:
                    if self._engine.has_requests:
                        self._engine.end_cancelled()
                        await asyncio.wrap_future(thread.submit(self._engine.advance, gather=False))
                    else:
                        self._arrival.clear()
                        await self._arrival.wait()
        finally:
            await endpoint.close()

    def _replier_for(self, key: str) -> Replier | None:
        return self._reply if secrets.compare_digest(ascii(key), ascii(self.api_key)) else None

    async def _reply(self, chat: Chat) -> Reply:
        temperature, seed = self._sampling_of(chat)
        exchange = self._history.read(chat)
        room = self._max_tokens - len(exchange.prompt_ids)
        number = next(self._numbers) % _NUMBERS
        request = Request(
            exchange.prompt_ids,
            seed,
            temperature,
            limit=min(chat.max_tokens or room, room),
            stop=(*self._rollout.stop, *chat.stop),
            episode=None,
            has_turns=True,
        )
        self._arrival.set()
        result = await self._engine.sample(request)
        assert result.stop_reason, "Nothing interrupts this engine."
        reply = self._history.answer(exchange, result.ids, result.stop_reason, number)
        self._remember(exchange)
        return reply

    def _sampling_of(self, chat: Chat) -> tuple[float, int]:
        asked = dict(chat.sampling)
        if not 0 <= asked.get("temperature", 0) <= _MOST_TEMPERATURE:
            raise Refusal(f"`temperature` must be from 0 to {_MOST_TEMPERATURE}.")
        temperature = asked.pop("temperature", self._temperature)
        seed = asked.pop("seed", secrets.randbits(64))
        new = sorted(asked.keys() - self._ignored)
        if new:
            self._ignored.update(new)
            logger.warning(f"A request sets {', '.join(new)}, which `serve` ignores.")
        temperature = temperature if temperature >= LEAST_TEMPERATURE else 0
        return temperature, seed % (1 << 64)

    def _remember(self, exchange: Exchange) -> None:
        self._history.add(exchange)
        self._remembered.append(exchange)
        self._remembered_tokens += exchange.length
        while self._remembered_tokens > _REMEMBERED_TOKENS:
            oldest = self._remembered.popleft()
            self._history.forget(oldest)
            self._remembered_tokens -= oldest.length
