"""An episode as a coroutine: it samples a turn, has its tools or environment answer, and goes on."""

import asyncio
import functools
import json
import math
import sys
from collections.abc import Sequence
from typing import Any

from jaxrlhf import config
from jaxrlhf.data.episode import Episode, StopReason
from jaxrlhf.data.examples import Message
from jaxrlhf.data.template import Template
from jaxrlhf.data.tokenizer import MOST_CHARACTERS_PER_TOKEN
from jaxrlhf.data.tokenizing import with_opening
from jaxrlhf.data.turns import Turn, Turns
from jaxrlhf.engines.engine import Request
from jaxrlhf.errors import UserError
from jaxrlhf.hf.folder import ModelFolder
from jaxrlhf.rewards.combined import ENVIRONMENT
from jaxrlhf.rollout.agent import Agent
from jaxrlhf.rollout.calling import EnvironmentFailed
from jaxrlhf.rollout.environments import Environments
from jaxrlhf.rollout.group import Group
from jaxrlhf.rollout.history import History, call_end_ids
from jaxrlhf.rollout.model_calls import ModelCalls
from jaxrlhf.rollout.session import Answer
from jaxrlhf.rollout.turn import Sample, sample_turn, seed_of_turn

_FAILURE = "environment/failure"  # Among an episode's `extra`.


class Player:
    def __init__(
        self,
        rollout: config.Rollout,
        folder: ModelFolder,
        stop_ids: Sequence[int],
        longest_prompt: int,
        environments: Environments | None = None,
        max_tokens: int = sys.maxsize,
    ) -> None:
        """`max_tokens` bounds a whole sequence, with its prompt."""
        self.rollout = rollout
        self.environments = environments
        self._folder = folder
        self._longest_prompt = longest_prompt
        self._max_tokens = max_tokens
        self._turns: dict[str, Turns] = {}
        call_ends: set[int | None] = set()
        if rollout.agent and rollout.stop_token_ids is None:
            call_ends.update(call_end_ids(folder.tokenizer, rollout.response_template))
        elif environments and rollout.stop_token_ids is None:
            for tools in environments.schemas.values():
                options = {"tools": tools} if tools else {}
                call_ends.add(self._turns_for(options).call_end_id)
        self._call_ends = [token for token in call_ends if token is not None and token not in stop_ids]
        self.stop_ids = [*stop_ids, *self._call_ends]

    async def play(self, group: Group, index: int, sample: Sample) -> None:
        episode = group.episodes[index]
        if not self.environments:
            # An episode from a checkpoint may have ended already, or have some of its tokens.
            reason = episode.stop_reason or await self._sample_turn(group, index, sample)
            episode.end(reason, self._folder.tokenizer, self.stop_ids)
            return
        if self.environments.agent:
            await self._play_agent(self.environments.agent, group, index, sample)
            return
        try:
            await self._open(group, index)
        except EnvironmentFailed as failure:
            _fail(episode, failure)
        await group.opened.wait()
        if episode.stop_reason:
            return
        try:
            reason = await self._converse(group, index, sample)
            if self.rollout.environment_factory:
                _note(episode, await group.sessions[index].finish())
            episode.stop_reason = reason
        except EnvironmentFailed as failure:
            _fail(episode, failure)
        if math.isnan(episode.rewards.get(ENVIRONMENT, math.nan)):  # A reward that is left out has no parts either.
            episode.turn_rewards = [0.0] * len(episode.turn_rewards)

    async def _play_agent(self, agent: Agent, group: Group, index: int, sample: Sample) -> None:
        episode = group.episodes[index]
        rollout = self.rollout
        context = min(self._longest_prompt + rollout.episode_tokens, self._max_tokens)
        options = episode.problem.template_options
        history = History(self._folder, self.stop_ids, context, options, rollout.response_template)
        calls = ModelCalls(rollout, history, functools.partial(self._request, group, index), sample)
        episode.continues_prompt = False
        try:
            await agent.play(episode, group.problem_seed, calls)
        except EnvironmentFailed as failure:
            _fail(episode, failure)

    async def _open(self, group: Group, index: int) -> None:
        """Resets the episode's environment, and adds what that gives to the prompt."""
        episode = group.episodes[index]
        session = group.sessions[index]
        if index:  # One of each group comes first, so that a bad row's failures in a row do not pass for an outage.
            await asyncio.sleep(0)
        answer = await session.reset(episode.problem, group.problem_seed)
        episode.environment = session.environment
        episode.continues_prompt = False
        _note(episode, answer)
        if answer.observation:
            try:
                self._add_opening(episode, answer.observation)
            except UserError as error:
                raise EnvironmentFailed(f"The result of `reset` cannot start an episode: {error}") from error
        if self.rollout.environment:
            episode.rewards[ENVIRONMENT] = 0.0

    async def _converse(self, group: Group, index: int, sample: Sample) -> StopReason:
        """Samples turns, and has the tools or the environment answer each, until the episode ends."""
        episode = group.episodes[index]
        rollout = self.rollout
        while True:
            is_cut = await self._sample_turn(group, index, sample) != "stop"
            turn = self._read_turn(episode, is_cut)
            is_last = len(episode.turn_lengths) == rollout.max_turns
            cut_by: StopReason | None = None
            if is_cut:
                cut_by = "length" if episode.turn_lengths[-1] == rollout.max_new_tokens else "max_episode_tokens"

            if cut_by and (not rollout.environment or rollout.judge_cut_turns is False):
                return cut_by
            if turn.calls_tools and is_last:
                return "max_turns"
            if not (turn.calls_tools or rollout.environment):
                return "stop"

            episode.counts["tools/calls"] += len(turn.calls)
            answer = await group.sessions[index].answer(turn)
            _note(episode, answer)
            episode.turn_rewards[-1] = answer.reward or 0.0
            if answer.done:
                return cut_by or "stop"
            if is_last:
                return cut_by or "max_turns"

            try:
                messages, ids = self._as_ids(episode, answer.observation)
            except UserError as error:
                raise EnvironmentFailed(f"An observation cannot be shown to the model: {error}") from error
            if len(episode.completion_ids) + len(ids) >= self._room(episode):
                return cut_by or "max_episode_tokens"
            episode.turns += messages
            episode.add_unsampled(ids)

    async def _sample_turn(self, group: Group, index: int, sample: Sample) -> StopReason:
        episode = group.episodes[index]
        start = len(episode.completion_ids) if episode.turn_lengths else 0
        prompt = episode.prompt_ids + episode.completion_ids[:start]
        limit = min(self.rollout.max_new_tokens, self._room(episode) - start)
        request = self._request(group, index, len(episode.turn_lengths), prompt, limit, episode.completion_ids[start:])
        return await sample_turn(episode, request, sample)

    def _request(
        self, group: Group, index: int, turn: int, prompt: list[int], limit: int, sampled: Sequence[int] = ()
    ) -> Request:
        return Request(
            prompt=prompt,
            seed=seed_of_turn(group.seeds[index], turn),
            temperature=group.temperature,
            limit=limit,
            sampled=sampled,
            stop=self.rollout.stop,
            stop_ids=self._call_ends,
            group=group.number,
            episode=group.place_of(index),
            shared=group.shared_by(prompt) if self.rollout.agent else group.shared,
            has_turns=bool(self.environments),
        )

    def _room(self, episode: Episode) -> int:
        """The most tokens that may follow the episode's prompt."""
        return min(self.rollout.episode_tokens, self._max_tokens - len(episode.prompt_ids))

    def _read_turn(self, episode: Episode, is_cut: bool) -> Turn:
        episode.end_turn()
        start = len(episode.completion_ids) - episode.turn_lengths[-1]
        before = episode.prompt_ids + episode.completion_ids[:start]
        ids = episode.completion_ids[start:]
        text_ids = ids[:-1] if ids[-1] in self.stop_ids else ids
        turn = self._turns_for(episode.problem.template_options).read(before, text_ids, is_cut=is_cut)
        episode.completion = turn.text
        episode.turns.append(turn.message)
        episode.counts["episode/cut_turns"] += is_cut
        return turn

    def _add_opening(self, episode: Episode, opening: str | list[Message]) -> None:
        tokenizer = self._folder.tokenizer
        opening = self._clean(opening) if isinstance(opening, str) else self._cleaned(opening)
        separator = "\n\n" if self.rollout.environment else ""
        prompt = with_opening(episode.problem, tokenizer, opening, separator)
        if len(prompt.ids) > self._longest_prompt:
            raise UserError(
                f"The prompt has {len(prompt.ids)} tokens, over {self._longest_prompt} (Rollout.max_prompt_tokens)."
            )
        tokenizer.check_ids(prompt.ids, self._folder.vocab_size)
        episode.problem = prompt

    def _as_ids(self, episode: Episode, messages: list[Message]) -> tuple[list[Message], list[int]]:
        """The messages as the model is shown them, cut to `max_result_tokens`, and their ids."""
        turns = self._turns_for(episode.problem.template_options)
        shown = []
        for message in self._cleaned(messages):
            content, is_cut = turns.bounded(message["content"], self.rollout.max_result_tokens)
            episode.counts["tools/truncated"] += is_cut
            shown.append(message | {"content": content})
        ids = turns.following(shown, episode.completion_ids, has_stopped=episode.completion_ids[-1] in self.stop_ids)
        self._folder.tokenizer.check_ids(ids, self._folder.vocab_size)
        return shown, ids

    def _cleaned(self, messages: list[Message]) -> list[Message]:
        return [message | {"content": self._clean(message["content"])} for message in messages]

    def _clean(self, text: str) -> str:
        """The text, cut short enough to tokenise, and without the lone surrogates that no tokenizer takes."""
        most = MOST_CHARACTERS_PER_TOKEN * max(self.rollout.max_result_tokens, self._longest_prompt)
        return text[:most].encode(errors="replace").decode()

    def _turns_for(self, options: dict[str, Any]) -> Turns:
        key = json.dumps(options, sort_keys=True, default=str)
        if key not in self._turns:
            self._turns[key] = Turns(
                Template(self._folder.tokenizer, options),
                self.rollout.response_template,
                has_observations=bool(self.rollout.environment),
                runs_calls=bool(self.rollout.tools or self.rollout.environment_factory),
            )
        return self._turns[key]


def failures_of(episodes: Sequence[Episode]) -> list[str]:
    """The cause, for each one whose environment or agent has failed."""
    return [episode.extra[_FAILURE] for episode in episodes if episode.stop_reason == "error"]


def _note(episode: Episode, answer: Answer) -> None:
    episode.counts["tools/errors"] += answer.errors
    if answer.failure:
        raise EnvironmentFailed(answer.failure)
    if answer.reward is not None:
        episode.rewards[ENVIRONMENT] = episode.rewards.get(ENVIRONMENT, 0.0) + answer.reward


def _fail(episode: Episode, failure: EnvironmentFailed) -> None:
    episode.stop_reason = "error"
    episode.extra[_FAILURE] = str(failure)
    episode.rewards.clear()
