"""A user's agent: a function that plays an episode by calling the endpoint with that episode's key."""

import asyncio
import collections
import contextlib
import copy
import functools
import math
import secrets
from collections.abc import Callable, Collection, Iterator
from typing import Any

from jaxrlhf import config
from jaxrlhf.data.episode import Episode
from jaxrlhf.data.examples import Prompt
from jaxrlhf.errors import UserError
from jaxrlhf.log import logger
from jaxrlhf.rewards.scores import checked_scores, write_score
from jaxrlhf.rollout.branches import write_calls
from jaxrlhf.rollout.calling import EnvironmentFailed
from jaxrlhf.rollout.endpoint.chat import Chat, Replier, Reply
from jaxrlhf.rollout.endpoint.server import Endpoint
from jaxrlhf.rollout.model_calls import ModelCalls
from jaxrlhf.rollout.session import cause_of
from jaxrlhf.runtime import runner
from jaxrlhf.user_code import accepted_keywords, function_name

AGENT = "agent"  # The name of its reward.
_STOPPED = -math.inf  # Stands for the reward until `score_stopped`.
_MODEL = "actor"
_KEYWORDS = ("base_url", "api_key", "model", "prompt", "seed")


class Agent:
    def __init__(self, fn: Callable[..., Any], rollout: config.Rollout) -> None:
        self._fn = fn
        self._rollout = rollout
        self._title = f"The agent {function_name(fn)}"
        self._base_url = ""
        self._repliers: dict[str, Replier] = {}  # By key.
        self._starting = asyncio.Lock()
        self._has_been_answered = False
        self._has_told_of_sampling = False
        self._has_told_of_limit = False
        self._fault: UserError | None = None  # One that every episode would meet.

    def require_columns(self, columns: Collection[str]) -> None:
        accepted_keywords(self._fn, list(dict.fromkeys([*_KEYWORDS, *columns])), self._title)

    @contextlib.contextmanager
    def running(self) -> Iterator[None]:
        endpoint = Endpoint(_MODEL, self._repliers.get)
        self._base_url = runner.start(endpoint.start()).result()
        try:
            yield
        finally:
            runner.wait([runner.start(endpoint.close())], self._rollout.tool_timeout + 1)

    async def play(self, episode: Episode, seed: int, calls: ModelCalls) -> None:
        """Runs the agent, and writes its calls and its reward into the episode. If it fails, so does the episode.

        If the agent has had a reply and raises after a limit has refused a call, its episode is only unfinished.
        """
        try:
            value, error = await self._call(episode.problem, seed, calls)
        finally:
            await calls.close()
        if calls.error:
            raise calls.error
        write_calls(episode, calls.begun)
        if error and not (calls.refused_by and episode.turn_lengths):
            raise EnvironmentFailed(f"{self._title} failed: {cause_of(error)}.")
        if not episode.turn_lengths:
            raise EnvironmentFailed(f"{self._title} got no reply from the model. It must call it at `base_url`.")
        episode.stop_reason = calls.stop_reason
        if error:
            self._mark_stopped(episode, error)
            return
        try:
            [score] = checked_scores([value], [episode], AGENT)
        except UserError as fault:
            raise EnvironmentFailed(str(fault)) from fault
        write_score(episode, AGENT, score)

    async def _call(self, row: Prompt, seed: int, calls: ModelCalls) -> runner.Outcome:
        key = secrets.token_urlsafe(24)
        work = functools.partial(self._fn, **self._keywords(row, key, seed))

        async def reply(chat: Chat) -> Reply:
            self._tell_of_sampling(chat)
            with call.paused():
                answer, is_new = await calls.reply(chat)
                if is_new:
                    call.renew()
            self._has_been_answered = True
            return answer

        async with self._starting:  # Making a client blocks the loop. Many at once would time out the first ones.
            await asyncio.sleep(0)
            if self._fault:
                raise self._fault
            self._repliers[key] = reply
            call = runner.Call(work, self._rollout.tool_timeout)
        try:
            outcome = await call.wait()
        finally:
            del self._repliers[key]
        if isinstance(outcome.error, runner.TimedOut) and outcome.error.has_blocked and not self._has_been_answered:
            self._fault = UserError(
                f"{self._title} blocks the event loop that must answer it: {cause_of(outcome.error)}. In an "
                "`async def`, use an async client. With any other client, make it a plain `def`."
            )
            raise self._fault
        return outcome

    def _keywords(self, row: Prompt, key: str, seed: int) -> dict[str, Any]:
        own_seed = row.columns.get("seed")
        if own_seed is not None:
            seed = own_seed
        given = (self._base_url, key, _MODEL, row.messages, seed)
        offered = row.columns | dict(zip(_KEYWORDS, given, strict=True))
        return {name: copy.deepcopy(offered[name]) for name in accepted_keywords(self._fn, list(offered), self._title)}

    def _mark_stopped(self, episode: Episode, error: BaseException) -> None:
        reason = (
            f"{self._title} raised after `{episode.stop_reason}` had refused a call, so it returned no reward. "
            f"It gets the lowest reward of its source, or 0 if that is lower. The exception: {cause_of(error)}."
        )
        episode.rewards[AGENT] = _STOPPED
        episode.extra[f"{AGENT}/stopped"] = reason
        if not self._has_told_of_limit:
            self._has_told_of_limit = True
            logger.warning(reason)

    def _tell_of_sampling(self, chat: Chat) -> None:
        if chat.sampling and not self._has_told_of_sampling:
            self._has_told_of_sampling = True
            logger.info(
                f"{self._title} sets {', '.join(chat.sampling)}. The run's own temperature, truncation and seeds "
                "replace that, as training needs the probabilities that tokens were sampled with."
            )


def score_stopped(episodes: list[Episode]) -> None:
    """Gives each agent that a limit has stopped the lowest reward of its task, or 0 if that is lower.

    It gave no reward itself. If it were left unscored, running into limits would cost nothing.
    """
    lowest: dict[int, float] = collections.defaultdict(float)  # By task.
    for episode in episodes:
        if _STOPPED < episode.rewards.get(AGENT, 0.0) < lowest[episode.task]:
            lowest[episode.task] = episode.rewards[AGENT]
    for episode in episodes:
        if episode.rewards.get(AGENT) == _STOPPED:
            episode.rewards[AGENT] = lowest[episode.task]
