"""The tools, environments or agent of a config: their schemas, their limits, and the life of their objects."""

import asyncio
import collections
import contextlib
import inspect
import time
import weakref
from collections.abc import Callable, Collection, Iterator
from concurrent.futures import Future
from typing import Any

from jaxrlhf import config
from jaxrlhf.data.examples import Prompt, ToolsByEnvironment
from jaxrlhf.errors import UserError
from jaxrlhf.log import logger
from jaxrlhf.rewards.combined import ENVIRONMENT
from jaxrlhf.rollout.agent import AGENT, Agent
from jaxrlhf.rollout.mcp_tools import Connection
from jaxrlhf.rollout.reset_lock import ResetLock
from jaxrlhf.rollout.session import Kind, Session, cause_of, title_of
from jaxrlhf.rollout.step import Step
from jaxrlhf.rollout.tools import Tool, by_name
from jaxrlhf.runtime import runner
from jaxrlhf.runtime.home_thread import HomeThread
from jaxrlhf.user_code import accepted_keywords, function_name

# If no episode has begun for this many times `tool_timeout`, a failed `reset` gives up the others.
_PATIENCE = 2.5
_SECONDS_AT_THE_END = 10  # At most, for calls that have outlasted their limit, so that their objects can be closed.


class Shared:
    """What the tasks of a run have in common. An MCP server is closed by the `Environments` that first asked for it."""

    def __init__(self, concurrency: int) -> None:
        self.slots = asyncio.Semaphore(concurrency)
        self.closing_slots = asyncio.Semaphore(concurrency)  # A step waits for these, and not for tools.
        self.reset_lock = ResetLock()
        self._connections: list[tuple[config.MCP, Connection]] = []

    def tools_of(self, server: config.MCP, timeout: float, stack: contextlib.ExitStack) -> list[Tool]:
        for known, connection in self._connections:
            if known == server:
                return connection.tools
        connection = stack.enter_context(contextlib.closing(Connection(server, timeout)))
        self._connections.append((server, connection))
        return connection.tools


class Environments:
    """One task's tools, environments or agent. It starts the MCP servers, and makes one object of each environment."""

    def __init__(self, rollout: config.Rollout, *, is_legacy: bool = False, shared: Shared | None = None) -> None:
        self.rollout = rollout
        self.is_legacy = is_legacy  # In a run that 0.2.0 began, a step's reward of None takes the score away.
        self.agent = Agent(rollout.agent, rollout) if rollout.agent else None
        self.shared = shared or Shared(rollout.tool_concurrency)
        self.last_success = time.monotonic()  # Of a constructor or a `reset`.
        self._has_warned = False
        self._idle: dict[str | None, list[tuple[Any, HomeThread]]] = collections.defaultdict(list)
        self._sessions: list[Session] = []
        self._closing: list[Future[str]] = []
        self._open = contextlib.ExitStack()
        self.close = weakref.finalize(self, self._open.close)
        tools: list[Tool] = []
        for tool in rollout.tools:
            if isinstance(tool, config.MCP):
                tools += self.shared.tools_of(tool, rollout.tool_timeout, self._open)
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
        return bool(self.agent) or any(hasattr(kind.probe, "reset") for kind in self._kinds.values())

    @property
    def reward_name(self) -> str | None:
        """The name of the reward that the environment or the agent gives, if there is one."""
        if self.agent:
            return AGENT
        has_get_reward = any(hasattr(kind.probe, "get_reward") for kind in self._kinds.values())
        return ENVIRONMENT if self.rollout.environment or has_get_reward else None

    def require_columns(self, columns: Collection[str]) -> None:
        if self.agent:
            self.agent.require_columns(columns)
        for kind in self._kinds.values():
            if hasattr(kind.probe, "reset"):
                accepted_keywords(kind.probe.reset, [*columns, "prompt", "seed"], title_of(kind.probe, "reset"))

    @contextlib.contextmanager
    def running(self) -> Iterator[None]:
        serving = self.agent.running() if self.agent else contextlib.nullcontext()
        with runner.running(), contextlib.closing(self), serving:
            try:
                yield
            finally:
                self._close_all()

    def session(self, prompt: Prompt, *, in_play: bool = False) -> Session:
        name = None if None in self._kinds else str(prompt.columns.get("environment"))
        if self._idle[name]:
            environment, home = self._idle[name].pop()
            session = Session(self, name, self._kinds[name], environment, home)
        else:
            session = Session(self, name, self._kinds[name])
        session.in_play = in_play
        self._sessions.append(session)
        return session

    def recycle(self) -> None:
        """Ends the sessions that are out of play, which the rewards must have seen.

        An object of `environment_factory` is kept for another episode, as in TRL. One of `environment` serves only one.
        """
        awaited = []  # The others must first end a call that has outlasted its limit.
        for session in [each for each in reversed(self._sessions) if not each.in_play]:
            is_idle = session.is_idle
            closing = runner.start(session.close())
            self._closing.append(closing)
            if is_idle:
                awaited.append(closing)
            if self.rollout.environment_factory and session.environment is not None and session.is_sound and is_idle:
                self._idle[session.name].append((session.environment, session.home))
        self._sessions = [session for session in self._sessions if session.in_play]
        self._wait_for_closing(awaited, self.rollout.tool_timeout + 1)
        self._has_warned = False
        self.last_success = time.monotonic()

    def note_failed_reset(self, failure: str) -> None:
        """Warns if no episode has begun for a while, and later gives up those that still wait to begin.

        A backend that is down would otherwise cost a time limit for each episode.
        """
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
            logger.warning(f"{len(self._closing)} environments are not closed, as they still have a call running.")

    def _wait_for_closing(self, closing: list[Future[str]], seconds: float) -> None:
        runner.wait(closing, seconds)
        done, pending = runner.wait(self._closing, 0)
        self._closing = list(pending)
        failures = [future.result() for future in done if future.result()]
        if failures:
            logger.warning(f"{len(failures)} of {len(done)} environments could not be closed. {failures[0]}")

    def _kind(self, name: str | None, make: Callable[[], Any] | None) -> Kind:
        """Makes one object of an environment, checks it, and finds the methods that are tools."""
        if make is None:
            return Kind(None, None, {})
        session = Session(self, name, Kind(make, None, {}))
        self._sessions.append(session)
        try:
            probe = runner.start(session.make()).result()
        except Exception as error:
            raise UserError(f"The environment {function_name(make)} cannot be made: {cause_of(error)}.") from error
        if self.rollout.environment_factory and _plays_by_steps(probe):
            raise UserError(
                f"{function_name(make)} has a method `step`, so give it as `environment`, not as "
                "`environment_factory`. That setting is for a class whose public methods are tools: if `step` is "
                "meant as one, give it type hints and a docstring, and have it return the tool's result."
            )
        needed = "step" if self.rollout.environment else "reset"
        if not callable(getattr(probe, needed, None)):
            setting = "environment" if self.rollout.environment else "environment_factory"
            hint = " If its methods are tools, give it as `environment_factory`." if self.rollout.environment else ""
            raise UserError(
                f"An object of Rollout.{setting} needs a method `{needed}`, which {function_name(make)} lacks.{hint}"
            )
        members = [] if self.rollout.environment else inspect.getmembers(type(probe), inspect.isfunction)
        names = [name for name, _ in members if name not in ("reset", "get_reward") and not name.startswith("_")]
        return Kind(make, probe, {name: Tool.of(getattr(probe, name)) for name in names})


def _plays_by_steps(probe: Any) -> bool:
    """Whether it has an environment's `step`. A tool of that name has a schema, and does not return a `Step`."""
    step = getattr(probe, "step", None)
    if not inspect.ismethod(step):
        return False
    try:
        Tool.of(step)
    except UserError:
        return True
    return inspect.signature(step).return_annotation in (Step, "Step", "jaxrlhf.Step")
