"""The user's side of an episode: tools, TRL's environments and ours, behind one `Session`. It knows no tokens."""

import asyncio
import collections
import concurrent.futures
import contextlib
import copy
import dataclasses
import inspect
import math
import numbers
import weakref
from collections.abc import Callable, Collection, Iterator
from typing import Any, NamedTuple

from jaxrlhf import config
from jaxrlhf.data.examples import Message, Prompt, ToolsByEnvironment
from jaxrlhf.data.messages import turn
from jaxrlhf.data.turns import UNREADABLE, Turn, tool_result
from jaxrlhf.errors import UserError
from jaxrlhf.rewards.keywords import as_plain_data
from jaxrlhf.rewards.watchdog import watchdog
from jaxrlhf.rollout import calling
from jaxrlhf.rollout.calling import Caller, EnvironmentFailed, TimedOut
from jaxrlhf.rollout.mcp_tools import Connection
from jaxrlhf.rollout.step import Step
from jaxrlhf.rollout.tools import CallError, Tool, by_name
from jaxrlhf.user_code import accepted_keywords, exception_in_words, function_name


class Answer(NamedTuple):
    """Plain data, as it goes to the other hosts."""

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

    def __init__(self, rollout: config.Rollout) -> None:
        self.rollout, self.caller = rollout, Caller(rollout.tool_timeout, rollout.tool_concurrency)
        self.one_reset = asyncio.Lock()
        self._open, tools = contextlib.ExitStack(), []
        self.close = weakref.finalize(self, self._open.close)
        for tool in rollout.tools:
            if isinstance(tool, config.MCP):
                tools += self._open.enter_context(contextlib.closing(Connection(tool, rollout.tool_timeout))).tools
            else:
                tools.append(Tool.of(tool))
        self.tools = by_name(tools)
        made = rollout.environment or rollout.environment_factory
        self._kinds = {
            name: self._kind(make) for name, make in (made if isinstance(made, dict) else {None: made}).items()
        }
        self._idle: dict[str | None, list[Any]] = collections.defaultdict(list)
        self._sessions: list[Session] = []
        for name, kind in self._kinds.items():
            self._sessions.append(probe := Session(self, name, kind))
            probe.environment = kind.probe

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
        with watchdog.running(), contextlib.closing(self):
            try:
                yield
            finally:
                self.recycle()

    def session(self, prompt: Prompt) -> "Session":
        name = None if None in self._kinds else str(prompt.columns.get("environment"))
        self._sessions.append(session := Session(self, name, self._kinds[name]))
        session.environment = self._idle[name].pop() if self._idle[name] else None
        return session

    def recycle(self) -> None:
        """Once the rewards have seen them. TRL's objects are made once and reset often, and ours serve one episode."""
        sessions, self._sessions = [s for s in self._sessions if s.environment is not None], []
        if self.rollout.environment:
            closing = [self.caller(s.environment.close) for s in sessions if hasattr(s.environment, "close")]
            concurrent.futures.wait(list(map(calling.start, closing)))
        else:
            for session in reversed(sessions):
                self._idle[session.name] += [session.environment] * session.is_sound

    def _kind(self, make: Callable[[], Any] | None) -> _Kind:
        if make is None:
            return _Kind(None, None, {})
        try:
            probe = calling.start(self.caller(make)).result()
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

    def __init__(self, owner: Environments, name: str | None, kind: _Kind) -> None:
        self._owner, self._caller, self.name, self._kind = owner, owner.caller, name, kind
        self._is_ours, self._one_method = bool(owner.rollout.environment), asyncio.Lock()
        self.environment: Any = None
        self.is_sound = True  # Whether another episode can have its environment.

    async def reset(self, prompt: Prompt, seed: int) -> Answer:
        return await self._guarded("reset", self._reset(prompt, seed))

    async def answer(self, sampled: Turn) -> Answer:
        return await self._guarded("step", self._call_tools(sampled) if sampled.calls_tools else self._step(sampled))

    async def finish(self) -> Answer:
        return await self._guarded("get_reward", self._finish())

    async def _guarded(self, method: str, work: Any) -> Answer:
        try:
            return await work
        except Exception as error:
            self.is_sound = False
            if isinstance(error, EnvironmentFailed):
                return Answer(failure=str(error))
            return Answer(failure=f"{_title(self._kind.probe, method)} failed: {_cause(error)}.")

    async def _reset(self, prompt: Prompt, seed: int) -> Answer:
        if self._kind.make and self.environment is None:
            self.environment = await self._caller(self._kind.make)
        if not (reset := getattr(self.environment, "reset", None)):
            return Answer()
        row = {name: value for name, value in prompt.columns.items() if name != "environment" or self.name is None}
        if self._is_ours or "seed" in inspect.signature(reset).parameters:
            row["seed"] = seed if row.get("seed") is None else row["seed"]
        row |= {"prompt": prompt.content}
        keywords = {name: copy.deepcopy(row[name]) for name in accepted_keywords(reset, list(row), "It")}
        # Plain ones take turns, as games seed the global random numbers there.
        async with contextlib.nullcontext() if inspect.iscoroutinefunction(reset) else self._owner.one_reset:
            opening = await self._caller(reset, **keywords)
        return Answer(opening if isinstance(opening, str) else self._messages(opening, "reset") or None)

    async def _step(self, sampled: Turn) -> Answer:
        step = await self._caller(self.environment.step, copy.deepcopy(sampled.message))
        if not isinstance(step, Step):
            raise EnvironmentFailed(f"{_title(self.environment, 'step')} must give a jaxrlhf.Step, not {step!r:.100}.")
        messages = [] if step.done else self._messages(step.observation, "step")
        return Answer(messages, self._number(step.reward, "step"), bool(step.done))

    async def _finish(self) -> Answer:
        if self._is_ours or not hasattr(self.environment, "get_reward"):
            return Answer(done=True)
        return Answer(reward=self._number(await self._caller(self.environment.get_reward), "get_reward"), done=True)

    async def _call_tools(self, sampled: Turn) -> Answer:
        if sampled.is_malformed:
            return Answer([tool_result(UNREADABLE, "Error: The tool call is not in the required format.")], errors=1)
        calls = [call["function"] for call in sampled.message["tool_calls"]]
        outcomes = await asyncio.gather(*(self._call(**copy.deepcopy(call)) for call in calls), return_exceptions=True)
        for outcome in outcomes:
            if isinstance(outcome, BaseException) and not isinstance(outcome, CallError):
                raise EnvironmentFailed(str(outcome) or repr(outcome))
        texts = (outcome if isinstance(outcome, str) else f"Error: {outcome}" for outcome in outcomes)
        names = (call["name"] if call["name"] in self._names else UNREADABLE for call in calls)  # A template shows it.
        return Answer(list(map(tool_result, names, texts)), errors=sum(isinstance(o, CallError) for o in outcomes))

    async def _call(self, name: str, arguments: dict[str, Any]) -> str:
        if name in self._owner.tools:
            return await self._owner.tools[name].call(arguments, self._caller)
        if name not in self._kind.methods:
            raise CallError(f"There is no tool {name!r:.60}. There are: {', '.join(self._names)}.")
        method = dataclasses.replace(self._kind.methods[name], fn=getattr(self.environment, name))
        async with self._one_method:  # They share state, so they go in the order in which they were written.
            try:
                return await method.call(arguments, self._caller)
            except CallError as error:
                self.is_sound &= not isinstance(error.__cause__, TimedOut)  # Its thread may go on.
                raise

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
            f"{_title(self.environment, method)} gave the observation {observation!r:.100}, which is not a string, "
            "a list of messages with text, or None."
        )

    def _number(self, reward: Any, method: str) -> float:
        value = reward.item() if hasattr(reward, "item") else math.nan if reward is None else reward
        if not isinstance(value, numbers.Real) or math.isinf(value):
            raise EnvironmentFailed(f"{_title(self.environment, method)} gave the reward {reward!r:.100}.")
        return float(value)


def _title(environment: Any, method: str) -> str:
    return f"{type(environment).__name__}.{method}"


def _cause(error: Exception) -> str:
    return f"{error} (Rollout.tool_timeout)" if isinstance(error, TimedOut) else exception_in_words(error)
