"""The user's side of an episode: tools, TRL's environments and ours, behind one `Session`. It knows no tokens."""

import asyncio
import collections
import contextlib
import copy
import dataclasses
import inspect
import math
import numbers
import time
import weakref
from collections.abc import Callable, Collection, Iterator
from concurrent.futures import Future
from typing import Any, NamedTuple

from jaxrlhf import config
from jaxrlhf.data.examples import Message, Prompt, ToolsByEnvironment
from jaxrlhf.data.messages import turn
from jaxrlhf.data.turn_reader import UNREADABLE, Call
from jaxrlhf.data.turns import Turn, tool_result
from jaxrlhf.errors import UserError
from jaxrlhf.log import logger
from jaxrlhf.redaction import redact
from jaxrlhf.rewards.keywords import as_plain_data
from jaxrlhf.rollout.calling import Caller, EnvironmentFailed
from jaxrlhf.rollout.mcp_tools import Connection
from jaxrlhf.rollout.reset_lock import ResetLock
from jaxrlhf.rollout.step import Step
from jaxrlhf.rollout.tools import CallError, Tool, by_name
from jaxrlhf.runtime import runner
from jaxrlhf.runtime.home_thread import HomeThread
from jaxrlhf.user_code import accepted_keywords, exception_in_words, function_name

_PATIENCE = 2.5  # In time limits. After so long in which no episode has begun, a failed `reset` gives up the others.
_SECONDS_AT_THE_END = 10  # At most, for calls that have outlasted their limit, so that their objects can be closed.


class Answer(NamedTuple):
    observation: Any = None  # Messages. From `reset`, it may be a string or None.
    reward: float | None = None
    done: bool = False
    errors: int = 0  # Of the turn's calls.
    failure: str = ""


class _Kind(NamedTuple):
    """What one object of an environment has shown at the start."""

    make: Callable[[], Any] | None
    probe: Any
    methods: dict[str, Tool]


class Environments:
    """Those of a config. Making it starts the MCP servers, and makes one object of each environment."""

    def __init__(self, rollout: config.Rollout, *, is_legacy: bool = False) -> None:
        self.rollout = rollout
        self.is_legacy = is_legacy  # In a run that 0.2.0 began, a step's reward of None takes the score away.
        self.slots = asyncio.Semaphore(rollout.tool_concurrency)
        self.closing_slots = asyncio.Semaphore(rollout.tool_concurrency)  # A step waits for these, and not for tools.
        self.reset_lock = ResetLock()
        self.last_success = time.monotonic()  # Of a constructor or a `reset`.
        self._has_warned = False
        self._idle: dict[str | None, list[tuple[Any, HomeThread]]] = collections.defaultdict(list)
        self._sessions: list[Session] = []
        self._closing: list[Future[str]] = []
        self._open, tools = contextlib.ExitStack(), []
        self.close = weakref.finalize(self, self._open.close)
        for tool in rollout.tools:
            if isinstance(tool, config.MCP):
                tools += self._open.enter_context(contextlib.closing(Connection(tool, rollout.tool_timeout))).tools
            else:
                tools.append(Tool.of(tool))
        self.tools = by_name(tools)
        made = rollout.environment or rollout.environment_factory
        makers = made if isinstance(made, dict) else {None: made}
        try:
            self._kinds = {name: self._kind(name, make) for name, make in makers.items()}
        finally:
            self._close_all()

    @property
    def schemas(self) -> ToolsByEnvironment:
        shown = {name: by_name([*self.tools.values(), *kind.methods.values()]) for name, kind in self._kinds.items()}
        return {name: [tool.schema for tool in tools.values()] for name, tools in shown.items()}

    @property
    def open_episodes(self) -> bool:
        """Whether a prompt may grow before the first turn."""
        return any(hasattr(kind.probe, "reset") for kind in self._kinds.values())

    @property
    def give_rewards(self) -> bool:
        return bool(self.rollout.environment) or any(hasattr(k.probe, "get_reward") for k in self._kinds.values())

    def require_columns(self, columns: Collection[str]) -> None:
        for kind in self._kinds.values():
            if hasattr(kind.probe, "reset"):
                accepted_keywords(kind.probe.reset, [*columns, "prompt", "seed"], _title(kind.probe, "reset"))

    @contextlib.contextmanager
    def running(self) -> Iterator[None]:
        with runner.running(), contextlib.closing(self):
            try:
                yield
            finally:
                self._close_all()

    def session(self, prompt: Prompt, *, in_play: bool = False) -> "Session":
        name = None if None in self._kinds else str(prompt.columns.get("environment"))
        idle = self._idle[name].pop() if self._idle[name] else ()
        session = Session(self, name, self._kinds[name], *idle)
        session.in_play = in_play
        self._sessions.append(session)
        return session

    def recycle(self) -> None:
        """Ends the sessions that are out of play, which the rewards must have seen.

        TRL's objects are made once and reset often, and ours serve one episode.
        """
        awaited = []  # The others must first end a call that has outlasted its limit.
        for session in [each for each in reversed(self._sessions) if not each.in_play]:
            is_idle = session.is_idle
            self._closing.append(runner.start(session.close()))
            if is_idle:
                awaited.append(self._closing[-1])
            if self.rollout.environment_factory and session.environment is not None and session.is_sound and is_idle:
                self._idle[session.name].append((session.environment, session.home))
        self._sessions = [session for session in self._sessions if session.in_play]
        self._wait_for_closing(awaited, self.rollout.tool_timeout + 1)
        self._has_warned = False
        self.last_success = time.monotonic()

    def note_failed_reset(self, failure: str) -> None:
        """A backend that is down would otherwise cost a time limit for each episode."""
        seconds = time.monotonic() - self.last_success
        if seconds > self.rollout.tool_timeout / 2 and not self._has_warned:
            self._has_warned = True
            logger.warning(f"No episode has begun for {seconds:.0f} s. {failure}")
        if seconds > _PATIENCE * self.rollout.tool_timeout:
            self.last_success = time.monotonic()  # The failures that follow are of our making.
            for session in self._sessions:
                if not session.has_begun:
                    session.cancel(f"It was given up, as no episode had begun for {seconds:.0f} s. {failure}")

    def _close_all(self) -> None:
        for session in self._sessions:
            session.in_play = False
        self.recycle()
        self._wait_for_closing(self._closing, min(_SECONDS_AT_THE_END, 5 * self.rollout.tool_timeout))
        if self._closing:
            logger.warning(f"{len(self._closing)} environments are not closed, as a call of theirs has not ended.")

    def _wait_for_closing(self, closing: list[Future[str]], seconds: float) -> None:
        runner.wait(closing, seconds)
        done, pending = runner.wait(self._closing, 0)
        self._closing = list(pending)
        if failures := [future.result() for future in done if future.result()]:
            logger.warning(f"{len(failures)} of {len(done)} environments could not be closed. {failures[0]}")

    def _kind(self, name: str | None, make: Callable[[], Any] | None) -> _Kind:
        if make is None:
            return _Kind(None, None, {})
        session = Session(self, name, _Kind(make, None, {}))
        self._sessions.append(session)
        try:
            probe = runner.start(session.make()).result()
        except Exception as error:
            raise UserError(f"The environment {function_name(make)} cannot be made: {_cause(error)}.") from error
        needed = "step" if self.rollout.environment else "reset"
        if not callable(getattr(probe, needed, None)):
            setting = "environment" if self.rollout.environment else "environment_factory"
            raise UserError(
                f"An object of Rollout.{setting} needs a method `{needed}`, which {function_name(make)} lacks."
            )
        members = [] if self.rollout.environment else inspect.getmembers(type(probe), inspect.isfunction)
        names = [name for name, _ in members if name not in ("reset", "get_reward") and not name.startswith("_")]
        return _Kind(make, probe, {name: Tool.of(getattr(probe, name)) for name in names})


class Session:
    """One episode's. Its coroutines raise nothing: a failure is an answer too."""

    def __init__(
        self,
        owner: Environments,
        name: str | None,
        kind: _Kind,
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
        self._caller = Caller(owner.rollout.tool_timeout, owner.slots, self.home)  # For its environment.
        self._tool_caller = Caller(owner.rollout.tool_timeout, owner.slots)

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
        async with self._owner.reset_lock.for_answer():
            return await self._guarded(
                "step", self._call_tools(sampled) if sampled.calls_tools else self._step(sampled)
            )

    async def finish(self) -> Answer:
        async with self._owner.reset_lock.for_answer():
            return await self._guarded("get_reward", self._finish())

    def cancel(self, reason: str) -> None:
        """Makes what it is doing fail."""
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
                caller = Caller(self._owner.rollout.tool_timeout, self._owner.closing_slots, self.home)
                await caller(environment.close)
        except Exception as error:
            return f"{_title(environment, 'close')} failed: {_cause(error)}."
        return ""

    async def _guarded(self, method: str, work: Any) -> Answer:
        self._task = task = asyncio.create_task(work)  # Its own, so that `cancel` fails the work and not the episode.
        await asyncio.wait([task])
        self._task = None
        try:
            return task.result()
        except (EnvironmentFailed, asyncio.CancelledError) as error:
            failure = redact(str(error)) or f"{_title(self._kind.probe, method)} was cancelled."
        except Exception as error:
            failure = f"{_title(self._kind.probe, method)} failed: {_cause(error)}."
        self.is_sound = False
        return Answer(failure=failure)

    async def _reset(self, prompt: Prompt, seed: int) -> Answer:
        await self.make()
        if not (reset := getattr(self.environment, "reset", None)):
            return Answer()
        row = {name: value for name, value in prompt.columns.items() if name != "environment" or self.name is None}
        if self._is_ours or "seed" in inspect.signature(reset).parameters:
            row["seed"] = seed if row.get("seed") is None else row["seed"]
        row |= {"prompt": prompt.content}
        keywords = {name: copy.deepcopy(row[name]) for name in accepted_keywords(reset, list(row), "It")}
        is_plain = not inspect.iscoroutinefunction(reset)
        async with self._owner.reset_lock.for_reset() if is_plain else contextlib.nullcontext():
            opening = await self._caller(reset, **keywords)
        self._owner.last_success = time.monotonic()
        return Answer(opening if isinstance(opening, str) else self._messages(opening, "reset") or None)

    async def _step(self, sampled: Turn) -> Answer:
        step = await self._caller(self.environment.step, copy.deepcopy(sampled.message))
        if not isinstance(step, Step):
            raise EnvironmentFailed(f"{_title(self.environment, 'step')} must give a jaxrlhf.Step, not {_brief(step)}.")
        messages = [] if step.done else self._messages(step.observation, "step")
        adds_nothing = step.reward is None and not self._owner.is_legacy
        reward = None if adds_nothing else self._number(step.reward, "step")
        return Answer(messages, reward, bool(step.done))

    async def _finish(self) -> Answer:
        if self._is_ours or not hasattr(self.environment, "get_reward"):
            return Answer(done=True)
        return Answer(reward=self._number(await self._caller(self.environment.get_reward), "get_reward"), done=True)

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
        if observation is None or isinstance(observation, str):
            return [] if observation is None else [turn("user", observation)]
        if isinstance(observation, list) and all(
            isinstance(each, dict) and isinstance(each.get("role"), str) and isinstance(each.get("content"), str)
            for each in observation
        ):
            return as_plain_data(observation)
        raise EnvironmentFailed(
            f"{_title(self.environment, method)} gave the observation {_brief(observation)}, which is not a string, "
            "a list of messages with text, or None."
        )

    def _number(self, reward: Any, method: str) -> float:
        value = reward.item() if hasattr(reward, "item") else math.nan if reward is None else reward
        if not isinstance(value, numbers.Real) or math.isinf(value):
            raise EnvironmentFailed(f"{_title(self.environment, method)} gave the reward {_brief(reward)}.")
        return float(value)


def _title(environment: Any, method: str) -> str:
    return f"{type(environment).__name__}.{method}"


def _brief(value: Any) -> str:
    return redact(repr(value))[:100]


def _cause(error: Exception) -> str:
    if isinstance(error, runner.TimedOut):
        return f"{error} (Rollout.tool_timeout)" + (f", at {error.place}" if error.place else "")
    return exception_in_words(error)
