"""What happens between an episode's turns: the sampled ids are read, answered, and the answer's ids appended.

All hosts keep every episode. Each runs the tools and environments of its share of the groups, and tells the others.
"""

import concurrent.futures
import dataclasses
import json
from collections.abc import Callable, Coroutine, Sequence
from typing import Any

import numpy as np

from jaxrlhf import config
from jaxrlhf.data.episode import Episode, StopReason
from jaxrlhf.data.examples import Message, Prompt
from jaxrlhf.data.template import Template
from jaxrlhf.data.tokenizer import Tokenizer
from jaxrlhf.data.tokenizing import with_opening
from jaxrlhf.data.turns import Turns
from jaxrlhf.engines.engine import Request, Result, shared_lengths
from jaxrlhf.errors import Interrupted, UserError
from jaxrlhf.hf.folder import ModelFolder
from jaxrlhf.rewards.combined import ENVIRONMENT
from jaxrlhf.rollout.environments import Answer, Environments, Session
from jaxrlhf.runtime import hosts, runner, signals

FAILURE = "environment/failure"  # Among an episode's `extra`.
_MOST_CHARACTERS_PER_TOKEN = 256
_SECONDS_BETWEEN_LOOKS = 0.05  # At the signals, and at the other hosts.

Requests = dict[Request, Episode]


class SingleTurn:
    """The default environment: it answers nothing, so the first turn is the last."""

    def __init__(self, tokenizer: Tokenizer, stop_ids: Sequence[int]) -> None:
        self._tokenizer, self._stop_ids = tokenizer, stop_ids

    def begin(self, episodes: list[Episode], requests: list[Request], group_size: int) -> Requests:
        return dict(zip(requests, episodes, strict=True))

    def add(self, episode: Episode, request: Request, result: Result) -> None:
        episode.add_sampled(result.ids, result.logprobs, result.version, result.routing)
        episode.end(result.stop_reason, self._tokenizer, self._stop_ids)

    def go_on(self, seconds: float | None) -> Requests:
        return {}


@dataclasses.dataclass
class _Conversation:
    episode: Episode
    first: Request
    session: Session | None  # On the host that runs it.
    turns_taken: int = 0
    cut_by: StopReason | None = None  # The limit that has cut its last turn off.
    ending: StopReason | None = None  # Once it only waits for its environment's reward.


class Conversations:
    def __init__(
        self,
        rollout: config.Rollout,
        environments: Environments,
        folder: ModelFolder,
        stop_ids: list[int],
        longest: int,
    ) -> None:
        """`longest` is the limit on a prompt."""
        self._rollout, self._environments, self._folder, self._longest = rollout, environments, folder, longest
        self.stop_ids = list(stop_ids)  # With the one that ends a call, unless the config names its own.
        self._turns: dict[str, Turns] = {}
        self._open: list[_Conversation] = []  # By their numbers.
        self._calls: dict[int, concurrent.futures.Future] = {}  # This host's.
        self._unanswered: set[int] = set()  # All hosts'.
        for tools in environments.schemas.values():
            call_end = self._turns_for({"tools": tools} if tools else {}).call_end_id
            if call_end is not None and call_end not in self.stop_ids and rollout.stop_token_ids is None:
                self.stop_ids.append(call_end)

    def begin(self, episodes: list[Episode], requests: list[Request], group_size: int) -> Requests:
        """Resets all environments before any decodes, so that what a group shares does not depend on a clock."""
        self._environments.recycle()
        groups, self._open = range(len(episodes) // group_size), []
        for number, (episode, request) in enumerate(zip(episodes, requests, strict=True)):
            is_own = number // group_size in groups[hosts.own_share(len(groups))]
            session = self._environments.session(episode.problem) if is_own else None
            self._open.append(_Conversation(episode, request, session))
        # One of each group comes first, so that a bad row's failures in a row do not pass for an outage.
        for number in sorted(range(len(episodes)), key=lambda number: number % group_size):
            seed = requests[number - number % group_size].seed >> 33  # A group is compared on the same problem.
            self._ask(number, Session.reset, episodes[number].problem, seed)
        answers: dict[int, Answer] = {}
        while self._unanswered:
            answers |= self._take_answers(None)
        for number, answer in sorted(answers.items()):
            self._open_episode(self._open[number], answer)
        for group in groups:  # `reset` may have changed their prompts.
            going = [c for c in self._open[group * group_size :][:group_size] if not c.episode.stop_reason]
            for conversation, shared in zip(going, shared_lengths([c.episode.prompt_ids for c in going]), strict=True):
                conversation.first = dataclasses.replace(conversation.first, shared=shared)
        return {self._request(number): c.episode for number, c in enumerate(self._open) if not c.episode.stop_reason}

    def add(self, episode: Episode, request: Request, result: Result) -> None:
        """Takes in a turn, and sets its tools or the environment going."""
        number = request.episode
        assert number is not None
        conversation, rollout, ids = self._open[number], self._rollout, result.ids
        episode.add_sampled(ids, result.logprobs, result.version, result.routing)
        episode.end_turn()
        is_cut, text_ids = result.stop_reason != "stop", ids[:-1] if ids[-1] in self.stop_ids else ids
        sampled = self._turns_for(episode.problem.template_options).read(request.prompt, text_ids, is_cut=is_cut)
        episode.completion, conversation.turns_taken = sampled.text, conversation.turns_taken + 1
        episode.turns.append(sampled.message)
        episode.counts["episode/cut_turns"] += is_cut
        conversation.cut_by = None
        if is_cut:
            conversation.cut_by = "length" if len(ids) == rollout.max_new_tokens else "max_episode_tokens"
        if conversation.cut_by and (not rollout.environment or rollout.judge_cut_turns is False):
            self._end(number, conversation.cut_by)
        elif sampled.calls_tools and conversation.turns_taken == rollout.max_turns:
            self._end(number, "max_turns")
        elif sampled.calls_tools or rollout.environment:
            episode.counts["tools/calls"] += len(sampled.calls)
            self._ask(number, Session.answer, sampled)
        else:
            self._end(number, "stop")

    def go_on(self, seconds: float | None) -> Requests:
        """The next turns' requests. It waits so long for all answers, or with None for the first."""
        requests = {}
        for number, answer in self._take_answers(seconds).items():
            if self._append(number, answer):
                requests[self._request(number)] = self._open[number].episode
        return requests

    def _open_episode(self, conversation: _Conversation, answer: Answer) -> None:
        episode, is_ours, failure = conversation.episode, bool(self._rollout.environment), answer.failure
        episode.environment = conversation.session and conversation.session.environment
        episode.continues_prompt = False
        if answer.observation and not failure:
            try:
                gap = "\n\n" if is_ours else ""
                episode.problem = self._checked(
                    with_opening(episode.problem, self._folder.tokenizer, answer.observation, gap)
                )
            except UserError as error:
                failure = f"What `reset` gave cannot open an episode: {error}"
        if failure:
            _fail(episode, failure)
        elif is_ours:
            episode.rewards[ENVIRONMENT] = 0.0

    def _checked(self, prompt: Prompt) -> Prompt:
        if len(prompt.ids) > self._longest:
            raise UserError(
                f"The prompt has {len(prompt.ids)} tokens, over {self._longest} (Rollout.max_prompt_tokens)."
            )
        self._folder.tokenizer.check_ids(prompt.ids, self._folder.vocab_size)
        return prompt

    def _append(self, number: int, answer: Answer) -> bool:
        """Whether the episode has another turn."""
        conversation, rollout = self._open[number], self._rollout
        episode, failure = conversation.episode, answer.failure
        episode.counts["tools/errors"] += answer.errors
        if answer.reward is not None:
            episode.turn_rewards[-1] += 0.0 if conversation.ending else answer.reward
            episode.rewards[ENVIRONMENT] = episode.rewards.get(ENVIRONMENT, 0.0) + answer.reward
        if not failure and not answer.done and conversation.turns_taken < rollout.max_turns:
            try:
                messages, ids = self._as_ids(episode, answer.observation)
            except UserError as error:
                failure = f"An observation cannot be shown to the model: {error}"
        if failure:
            _fail(episode, failure)
        elif conversation.ending:
            episode.stop_reason = conversation.ending
        elif answer.done or conversation.turns_taken == rollout.max_turns:
            self._end(number, conversation.cut_by or ("stop" if answer.done else "max_turns"))
        elif len(episode.completion_ids) + len(ids) >= rollout.episode_tokens:
            self._end(number, conversation.cut_by or "max_episode_tokens")
        else:
            episode.turns += messages
            episode.add_unsampled(ids)
            return True
        return False

    def _as_ids(self, episode: Episode, messages: list[Message]) -> tuple[list[Message], list[int]]:
        turns, shown = self._turns_for(episode.problem.template_options), []
        for message in messages:
            content, is_cut = turns.bounded(message["content"], self._rollout.max_result_tokens)
            episode.counts["tools/truncated"] += is_cut
            shown.append(message | {"content": content})
        ids = turns.following(shown, episode.completion_ids, has_stopped=episode.completion_ids[-1] in self.stop_ids)
        self._folder.tokenizer.check_ids(ids, self._folder.vocab_size)
        return shown, ids

    def _end(self, number: int, reason: StopReason) -> None:
        conversation = self._open[number]
        if self._rollout.environment_factory:
            conversation.ending = reason
            self._ask(number, Session.finish)
        else:
            conversation.episode.stop_reason = reason

    def _request(self, number: int) -> Request:
        conversation, rollout = self._open[number], self._rollout
        episode, seed = conversation.episode, conversation.first.seed
        if conversation.turns_taken:
            seed = int(np.random.SeedSequence([seed, conversation.turns_taken]).generate_state(1, np.uint64)[0])
        limit = min(rollout.max_new_tokens, rollout.episode_tokens - len(episode.completion_ids))
        prompt = episode.prompt_ids + episode.completion_ids
        return dataclasses.replace(conversation.first, prompt=prompt, seed=seed, limit=limit, episode=number)

    def _ask(self, number: int, method: Callable[..., Coroutine[Any, Any, Answer]], *arguments: Any) -> None:
        self._unanswered.add(number)
        if session := self._open[number].session:
            self._calls[number] = runner.start(method(session, *arguments))

    def _take_answers(self, seconds: float | None) -> dict[int, Answer]:
        def own() -> list[tuple[int, Answer]]:
            until = concurrent.futures.FIRST_COMPLETED if seconds is None else concurrent.futures.ALL_COMPLETED
            concurrent.futures.wait(self._calls.values(), min(seconds or 1, _SECONDS_BETWEEN_LOOKS), until)
            done = [number for number, call in self._calls.items() if call.done()]
            if signals.stop_requested():  # Ctrl-C may have ended a tool's subprocess, and tools may take long.
                raise Interrupted("The step's episodes were not waited for.")
            return [(number, self._in_bounds(self._calls.pop(number).result())) for number in done]

        shares = hosts.gather_results(own) if self._unanswered else []
        answers = {number: Answer(*answer) for share in shares for number, answer in share}
        self._unanswered -= answers.keys()
        return dict(sorted(answers.items()))

    def _in_bounds(self, answer: Answer) -> Answer:
        """Short enough to tokenise, and without the lone surrogates that no tokenizer takes."""
        most = _MOST_CHARACTERS_PER_TOKEN * max(self._rollout.max_result_tokens, self._longest)

        def clean(text: str) -> str:
            return text[:most].encode(errors="replace").decode()

        if isinstance(answer.observation, list):
            return answer._replace(observation=[m | {"content": clean(m["content"])} for m in answer.observation])
        return answer._replace(observation=answer.observation and clean(answer.observation))

    def _turns_for(self, options: dict[str, Any]) -> Turns:
        if (key := json.dumps(options, sort_keys=True, default=str)) not in self._turns:
            template, rollout = Template(self._folder.tokenizer, options), self._rollout
            self._turns[key] = Turns(
                template,
                rollout.response_template,
                has_observations=bool(rollout.environment),
                runs_calls=bool(rollout.tools or rollout.environment_factory),
            )
        return self._turns[key]


def _fail(episode: Episode, failure: str) -> None:
    episode.stop_reason, episode.extra[FAILURE] = "error", failure
    episode.rewards.clear()
