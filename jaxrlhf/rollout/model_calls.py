"""Answers the requests of one agent's episode, within the episode's limits."""

import asyncio
import dataclasses
from collections.abc import Callable

from jaxrlhf import config
from jaxrlhf.data.episode import Episode, StopReason
from jaxrlhf.data.examples import Prompt
from jaxrlhf.engines.engine import Request
from jaxrlhf.rollout.endpoint.chat import Chat, ContextFull, Refusal, Reply
from jaxrlhf.rollout.history import Exchange, History
from jaxrlhf.rollout.turn import Sample, sample_turn


@dataclasses.dataclass(eq=False)
class ModelCall:
    exchange: Exchange
    sampled: Episode  # It holds only this call's turn.
    refusals: int  # How many calls had been refused before it.
    task: asyncio.Task[Reply] = dataclasses.field(init=False)
    clients: int = 0  # How many wait for its reply.
    is_read: bool = False  # Whether a client has got its reply.
    cut_by: StopReason | None = None  # The run's limit that cut it off. The request's own limit does not count.


class ModelCalls:
    """`request_for` is given a turn's number in the episode, its prompt, and its limit of tokens."""

    def __init__(
        self,
        rollout: config.Rollout,
        history: History,
        request_for: Callable[[int, list[int], int], Request],
        sample: Sample,
    ) -> None:
        self._rollout = rollout
        self._history = history
        self._request_for = request_for
        self._sample = sample
        self._asked: list[ModelCall] = []
        self._refusals = 0
        self._sampling: set[asyncio.Task] = set()
        self._free_tokens = rollout.episode_tokens  # A turn that is being sampled holds all that it may take.
        self.begun: list[ModelCall] = []  # In order.
        # The limit that last refused a call. It is cleared once a later call has been answered.
        self.refused_by: StopReason | None = None
        self.error: Exception | None = None  # What the engine raised.

    async def reply(self, chat: Chat) -> tuple[Reply, bool]:
        """The reply, and whether it is new. A turn goes on if its client leaves, as the client may try again."""
        call = self._repeated_by(chat) or self._ask(chat)
        call.clients += 1
        try:
            reply = await asyncio.shield(call.task)
        finally:
            call.clients -= 1
        if call.is_read:
            return reply, False
        call.is_read = True
        self._history.add(call.exchange)
        if call.refusals == self._refusals:
            self.refused_by = None
        return reply, True

    @property
    def stop_reason(self) -> StopReason:
        last = next(call for call in reversed(self.begun) if call.is_read)
        return self.refused_by or last.cut_by or "stop"

    async def close(self) -> None:
        tasks = [call.task for call in self._asked]
        for task in tasks:
            task.cancel()
        await asyncio.gather(*tasks, return_exceptions=True)

    def _repeated_by(self, chat: Chat) -> ModelCall | None:
        """The earlier call that this request tries again, if any. An agent may also ask twice for two samples."""
        same = [call for call in self._asked if call.exchange.chat == chat]
        abandoned = [call for call in same if not (call.is_read or call.clients)]
        if abandoned:
            return abandoned[0]
        return same[-1] if same and chat.is_retry else None

    def _ask(self, chat: Chat) -> ModelCall:
        try:
            exchange = self._history.read(chat)
        except ContextFull:
            self._note_refusal("max_episode_tokens")
            raise
        prompt = Prompt(exchange.prompt_ids, exchange.messages, None, {})
        call = ModelCall(exchange, Episode(prompt), self._refusals)
        call.task = asyncio.create_task(self._answer(call))
        self._asked.append(call)
        return call

    async def _answer(self, call: ModelCall) -> Reply:
        exchange = call.exchange
        rollout = self._rollout
        asked_for = min(rollout.max_new_tokens, exchange.chat.max_tokens or rollout.max_new_tokens)
        wanted = min(asked_for, self._history.context - len(exchange.prompt_ids))
        appended = len(exchange.prompt_ids) - exchange.parent.length if exchange.parent else 0
        while self._sampling and appended + wanted > self._free_tokens:  # They will give back what they do not use.
            await asyncio.wait(self._sampling, return_when=asyncio.FIRST_COMPLETED)
        refusal = self._refusal(exchange, appended)
        if refusal:
            self._asked.remove(call)
            raise refusal

        number = len(self.begun)
        limit = min(wanted, self._free_tokens - appended)
        request = self._request_for(number, exchange.prompt_ids, limit)
        request = dataclasses.replace(request, stop=(*request.stop, *exchange.chat.stop))
        self.begun.append(call)
        self._free_tokens -= appended + limit
        self._sampling.add(call.task)
        try:
            reason = await sample_turn(call.sampled, request, self._sample)
        except Exception as error:
            self.error = error
            raise Refusal("The run has failed.") from error
        finally:
            self._sampling.remove(call.task)
        self._free_tokens += limit - len(call.sampled.completion_ids)
        is_own_limit = limit == asked_for and asked_for < rollout.max_new_tokens
        if reason != "stop" and not is_own_limit:
            call.cut_by = "length" if limit == rollout.max_new_tokens else "max_episode_tokens"
        return self._history.answer(exchange, call.sampled.completion_ids, reason, number)

    def _refusal(self, exchange: Exchange, appended: int) -> Refusal | None:
        """Why the episode's limits allow no such call, or None. It would add `appended` tokens before its turn."""
        rollout = self._rollout
        tokens = len(exchange.prompt_ids)
        if len(self.begun) == rollout.max_turns:
            self._note_refusal("max_turns")
            return Refusal(f"The episode has made its {rollout.max_turns} calls (Rollout.max_turns).")
        if appended < self._free_tokens:
            return None
        self._note_refusal("max_episode_tokens")
        if self._free_tokens:  # A shorter history would do.
            return ContextFull(tokens, tokens - appended + self._free_tokens)
        return Refusal(f"The episode has used its {rollout.episode_tokens} tokens (Rollout.max_episode_tokens).")

    def _note_refusal(self, limit: StopReason) -> None:
        self.refused_by = limit
        self._refusals += 1
