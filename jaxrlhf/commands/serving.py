"""The work of `serve`: the agents' endpoint, answered by the JAX sampler alone."""

import asyncio
import collections
import concurrent.futures
import contextlib
import itertools
import json
import secrets
from collections.abc import Callable, Iterator
from typing import Any, Self

from jaxrlhf import config
from jaxrlhf.batching.lengths import Lengths
from jaxrlhf.data.tokenizing import ensure_template
from jaxrlhf.engines.engine import Request
from jaxrlhf.engines.jax.engine import JaxEngine
from jaxrlhf.errors import UserError
from jaxrlhf.hf.folder import ModelFolder, open_model
from jaxrlhf.hf.pretrained import Pretrained
from jaxrlhf.log import logger
from jaxrlhf.rollout.endpoint.chat import Chat, Refusal, Replier, Reply
from jaxrlhf.rollout.endpoint.server import Endpoint
from jaxrlhf.rollout.history import Exchange, History, call_end_ids
from jaxrlhf.runtime import runner
from jaxrlhf.runtime.context import Context
from jaxrlhf.runtime.programs import compile_now, use_compilation_cache

_USUAL_CONTEXT = 16_384
_USUAL_PROMPT = 1024  # It only sizes the cache and the prefill.
_REMEMBERED_TOKENS = 1 << 20  # Of the latest requests and replies, whose ids a later request may go on from.
_LEAST_TEMPERATURE = 1e-5  # Below it, scaled logits might overflow.
_MOST_TEMPERATURE = 2
_NUMBERS = 1_000_000  # A request's number is in its calls' ids, which have room for six digits.
_EPISODES = 1024  # The sampler keeps a note for each episode's number, so they are reused.


class Server:
    """In `sampling`, None stands for the model's own setting."""

    def __init__(
        self, options: config.Model, api_key: str, max_tokens: int | None, slots: int, sampling: dict[str, Any]
    ) -> None:
        use_compilation_cache()
        self.api_key = api_key
        self.base_url = ""
        folder = open_model(options)
        if not folder.tokenizer.has_template:
            folder.tokenizer.require_base_model()
            ensure_template(folder.tokenizer)
        self._max_tokens = max_tokens or min(folder.architecture.max_positions, _USUAL_CONTEXT)
        folder.require_positions(self._max_tokens, "--max-tokens")
        if self._max_tokens < 2:
            raise UserError("--max-tokens must have room for a prompt and a reply.")

        sampling = {name: folder.generation.get(name) if value is None else value for name, value in sampling.items()}
        self._temperature = 1.0 if sampling["temperature"] is None else sampling["temperature"]
        prompt = min(_USUAL_PROMPT, self._max_tokens // 2)
        is_plain = options.attention == "plain"
        self._rollout = rollout = config.Rollout(
            max_new_tokens=self._max_tokens - prompt,
            max_episode_tokens=self._max_tokens - prompt,
            top_k=sampling["top_k"] or None,
            top_p=None if sampling["top_p"] == 1 else sampling["top_p"],
            engine=config.JaxSampler(attention="plain" if is_plain else "auto", cuda_graph=not is_plain),
            agent=self._reply,  # The sampler then takes in new requests between short calls, and caches earlier turns.
            **_turn_settings(folder),
        )
        stop_ids = [*folder.stop_ids(), *call_end_ids(folder.tokenizer, rollout.response_template)]
        context = Context.on_devices()
        self._model = Pretrained("model", folder, options, context)
        lengths = Lengths(prompt, prompt, prompt, 0)
        self._engine = JaxEngine(self._model, rollout, stop_ids, context, samples=slots, prompts=lengths)
        self._decoding: concurrent.futures.Future = concurrent.futures.Future()

        # Only the event loop touches these.
        self._history = History(folder, stop_ids, self._max_tokens, response_template=rollout.response_template)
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
            stack.enter_context(self._engine.running())
            self._model.load()
            compile_now(self._engine.programs)
            self._engine.submit([Request([0], seed=0, temperature=0, limit=1)])
            self._engine.poll()  # It takes its memory now, and not at a client's first request.
            stack.callback(self._engine.interrupt)
            self._decoding = runner.start(self._decode(endpoint))
            stack.callback(self._decoding.result)
            stack.callback(runner.call_soon, self._close)
            yield self

    def wait(self, until: Callable[[], bool]) -> None:
        """Or until the sampler has failed."""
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
            episode=number % _EPISODES,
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
        if new := sorted(asked.keys() - self._ignored):
            self._ignored.update(new)
            logger.warning(f"A request sets {', '.join(new)}. Of its sampling, only temperature and seed are followed.")
        return temperature if temperature >= _LEAST_TEMPERATURE else 0, seed % (1 << 64)

    def _remember(self, exchange: Exchange) -> None:
        self._history.add(exchange)
        self._remembered.append(exchange)
        self._remembered_tokens += exchange.length
        while self._remembered_tokens > _REMEMBERED_TOKENS:
            oldest = self._remembered.popleft()
            self._history.forget(oldest)
            self._remembered_tokens -= oldest.length


def _turn_settings(folder: ModelFolder) -> dict[str, Any]:
    """Those of the model's run that an export has no place for."""
    run = folder.files.run
    recorded = run.require_record()["config"].get("rollout", {}) if run else {}
    template = json.loads(recorded.get("response_template") or "null")
    return {"stop": recorded.get("stop", ()), "response_template": template}
