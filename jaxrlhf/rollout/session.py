"""The user's side of one episode: its tools, and an environment of TRL's kind or ours. It knows no tokens."""

import asyncio
import contextlib
import copy
import dataclasses
import inspect
import math
import numbers
import time
from collections.abc import Callable
from typing import TYPE_CHECKING, Any, NamedTuple

from jaxrlhf.data.examples import Message, Prompt
from jaxrlhf.data.messages import turn
from jaxrlhf.data.turn_reader import UNREADABLE, Call
from jaxrlhf.data.turns import Turn, tool_result
from jaxrlhf.redaction import redact
from jaxrlhf.rewards.keywords import as_plain_data
from jaxrlhf.rollout.calling import Caller, EnvironmentFailed
from jaxrlhf.rollout.step import Step
from jaxrlhf.rollout.tools import CallError, Tool
from jaxrlhf.runtime import runner
from jaxrlhf.runtime.home_thread import HomeThread
from jaxrlhf.user_code import accepted_keywords, exception_in_words

if TYPE_CHECKING:
    from jaxrlhf.rollout.environments import Environments


class Answer(NamedTuple):
    observation: Any = None  # Messages. From `reset`, it may be a string or None.
    reward: float | None = None
    done: bool = False
    errors: int = 0  # Of the turn's calls.
    failure: str = ""


class Kind(NamedTuple):
    """An environment: its constructor, an object made at the start to inspect it, and the methods that are tools."""

    make: Callable[[], Any] | None
    probe: Any
    methods: dict[str, Tool]


class Session:
    """Runs one episode's tools and environment. Their failures are not raised, but given as `Answer.failure`."""

    def __init__(
        self,
        owner: "Environments",
        name: str | None,
        kind: Kind,
        environment: Any = None,
        home: HomeThread | None = None,
    ) -> None:
        """An `environment` that has served before comes with the thread that made it."""
        self.name = name
        self.environment = environment
        self.home = home or HomeThread()
        self.is_sound = True  # Whether another episode can have its environment.
        self.in_play = False  # Whether its episode is under way, or waits for a step to take it.
        self.has_begun = False
        self._owner = owner
        self._kind = kind
        self._is_ours = bool(owner.rollout.environment)
        self._one_method = asyncio.Lock()
        self._task: asyncio.Task | None = None
        self._caller = Caller(owner.rollout.tool_timeout, owner.shared.slots, self.home)  # For its environment.
        self._tool_caller = Caller(owner.rollout.tool_timeout, owner.shared.slots)

    @property
    def is_idle(self) -> bool:
        """Whether no code of its environment is running."""
        return not self._task and all(call.ended.done() for call in self._caller.calls)

    async def make(self) -> Any:
        if self._kind.make and self.environment is None:
            self.environment = await self._caller(self._kind.make)
            self._owner.last_success = time.monotonic()
        return self.environment

    async def reset(self, prompt: Prompt, seed: int) -> Answer:
        answer = await self._guarded("reset", self._reset(prompt, seed))
        self.has_begun = True
        if answer.failure:
            self._owner.note_failed_reset(answer.failure)
        return answer

    async def answer(self, sampled: Turn) -> Answer:
        async with self._owner.shared.reset_lock.for_answer():
            work = self._call_tools(sampled) if sampled.calls_tools else self._step(sampled)
            return await self._guarded("step", work)

    async def finish(self) -> Answer:
        async with self._owner.shared.reset_lock.for_answer():
            return await self._guarded("get_reward", self._finish())

    def cancel(self, reason: str) -> None:
        """Makes the `reset`, `answer` or `finish` that is under way fail."""
        if self._task and not self._task.cancelling():
            self._task.cancel(reason)

    async def close(self) -> str:
        """Waits for its environment's calls to end, however late. Gives the failure of `close`, if any."""
        if self._task:
            self.cancel("The run has ended.")
            await asyncio.gather(self._task, return_exceptions=True)
        if not (self._is_ours and self._caller.calls):
            return ""
        outcomes = [await asyncio.wrap_future(call.ended) for call in self._caller.calls]
        environment = outcomes[0].value  # The constructor's, which may have come too late for the episode.
        try:
            if hasattr(environment, "close"):
                caller = Caller(self._owner.rollout.tool_timeout, self._owner.shared.closing_slots, self.home)
                await caller(environment.close)
        except Exception as error:
            return f"{title_of(environment, 'close')} failed: {cause_of(error)}."
        return ""

    async def _guarded(self, method: str, work: Any) -> Answer:
        task = asyncio.create_task(work)  # A task of its own, so that `cancel` fails the work and not the episode.
        self._task = task
        await asyncio.wait([task])
        self._task = None
        try:
            return task.result()
        except (EnvironmentFailed, asyncio.CancelledError) as error:
            failure = redact(str(error)) or f"{title_of(self._kind.probe, method)} was cancelled."
        except Exception as error:
            failure = f"{title_of(self._kind.probe, method)} failed: {cause_of(error)}."
        self.is_sound = False
        return Answer(failure=failure)

    async def _reset(self, prompt: Prompt, seed: int) -> Answer:
        await self.make()
        reset = getattr(self.environment, "reset", None)
        if not reset:
            return Answer()
        row = dict(prompt.columns)
        if self.name is not None:  # The column has only chosen this environment.
            row.pop("environment", None)
        takes_seed = self._is_ours or "seed" in inspect.signature(reset).parameters
        if takes_seed and row.get("seed") is None:
            row["seed"] = seed
        row["prompt"] = prompt.content
        keywords = {name: copy.deepcopy(row[name]) for name in accepted_keywords(reset, list(row), "It")}
        is_plain = not inspect.iscoroutinefunction(reset)
        lock = self._owner.shared.reset_lock.for_reset() if is_plain else contextlib.nullcontext()
        async with lock:
            opening = await self._caller(reset, **keywords)
        self._owner.last_success = time.monotonic()
        if isinstance(opening, str):
            return Answer(opening)
        return Answer(self._messages(opening, "reset") or None)

    async def _step(self, sampled: Turn) -> Answer:
        step = await self._caller(self.environment.step, copy.deepcopy(sampled.message))
        if not isinstance(step, Step):
            raise EnvironmentFailed(
                f"{title_of(self.environment, 'step')} must give a jaxrlhf.Step, not {_brief(step)}."
            )
        messages = [] if step.done else self._messages(step.observation, "step")
        adds_nothing = step.reward is None and not self._owner.is_legacy
        reward = None if adds_nothing else self._number(step.reward, "step")
        return Answer(messages, reward, bool(step.done))

    async def _finish(self) -> Answer:
        if self._is_ours or not hasattr(self.environment, "get_reward"):
            return Answer(done=True)
        reward = await self._caller(self.environment.get_reward)
        return Answer(reward=self._number(reward, "get_reward"), done=True)

    async def _call_tools(self, sampled: Turn) -> Answer:
        outcomes = await asyncio.gather(*map(self._call, sampled.calls), return_exceptions=True)
        results = []
        for call, outcome in zip(sampled.calls, outcomes, strict=True):
            if isinstance(outcome, BaseException) and not isinstance(outcome, CallError):
                raise EnvironmentFailed(str(outcome) or repr(outcome))
            name = call.name if call.name in self._names else UNREADABLE  # A template shows it.
            results.append(tool_result(name, outcome if isinstance(outcome, str) else f"Error: {outcome}"))
        return Answer(results, errors=sum(isinstance(outcome, CallError) for outcome in outcomes))

    async def _call(self, call: Call) -> str:
        if call.error:
            raise CallError(call.error)
        arguments = copy.deepcopy(call.arguments)
        if call.name in self._owner.tools:
            return await self._owner.tools[call.name].call(arguments, self._tool_caller)
        if call.name not in self._kind.methods:
            raise CallError(f"There is no tool {call.name!r:.60}. There are: {', '.join(self._names)}.")
        method = dataclasses.replace(self._kind.methods[call.name], fn=getattr(self.environment, call.name))
        async with self._one_method:  # They share state, so they go in the order in which they were written.
            return await method.call(arguments, self._caller)

    @property
    def _names(self) -> list[str]:
        return [*self._owner.tools, *self._kind.methods]

    def _messages(self, observation: Any, method: str) -> list[Message]:
        if observation is None:
            return []
        if isinstance(observation, str):
            return [turn("user", observation)]
        if isinstance(observation, list) and all(_is_message(each) for each in observation):
            return as_plain_data(observation)
        raise EnvironmentFailed(
            f"{title_of(self.environment, method)} gave the observation {_brief(observation)}, which is not a string, "
            "a list of messages with text, or None."
        )

    def _number(self, reward: Any, method: str) -> float:
        if reward is None:
            return math.nan
        value = reward.item() if hasattr(reward, "item") else reward
        if not isinstance(value, numbers.Real) or math.isinf(value):
            raise EnvironmentFailed(f"{title_of(self.environment, method)} gave the reward {_brief(reward)}.")
        return float(value)


def title_of(environment: Any, method: str) -> str:
    return f"{type(environment).__name__}.{method}"


def _is_message(value: Any) -> bool:
    return isinstance(value, dict) and isinstance(value.get("role"), str) and isinstance(value.get("content"), str)


def _brief(value: Any) -> str:
    return redact(repr(value))[:100]


def cause_of(error: BaseException) -> str:
    if isinstance(error, runner.TimedOut):
        cause = f"{error} (Rollout.tool_timeout)"
        return f"{cause}, at {error.place}" if error.place else cause
    return exception_in_words(error)
