"""What passes from the sampler to the rewards, the loss and the run folder."""

import collections
import math
from collections.abc import Collection, Iterable, Sequence
from dataclasses import dataclass, field
from typing import Any, Literal, NotRequired, TypedDict

from jaxrlhf.data.examples import Message, Prompt
from jaxrlhf.data.messages import turn, with_calls_as_text
from jaxrlhf.data.reasoning import CONTEXT_TOKENS, style_of, turn_text
from jaxrlhf.data.tokenizer import Tokenizer

StopReason = Literal["stop", "length", "max_turns", "max_episode_tokens", "error"]


class Branch(TypedDict):
    """A sequence of an episode. An agent starts another with each request that does not extend an earlier one."""

    prompt_ids: list[int]
    completion_ids: list[int]
    completion_mask: list[bool]
    logprobs: list[float]
    messages: NotRequired[list[Message]]


@dataclass
class Episode:
    """A prompt and all that follows it. Tokens are only ever appended: text never turns back into ids."""

    problem: Prompt
    """The row that it answers."""
    completion_ids: list[int] = field(default_factory=list)
    """Every token after the prompt, stop tokens included."""
    completion_mask: list[bool] = field(default_factory=list)
    """Which of those the model sampled. Only they count in any loss or mean."""
    logprobs: list[float] = field(default_factory=list)
    """The sampler's log-probability of each of `completion_ids`."""
    branches: list[Branch] = field(default_factory=list)
    """An agent's branches after the first, which is the one above. Turns and sampled tokens are counted along all."""
    versions: list[int] = field(default_factory=list)
    """For each sampled token, how many steps the weights that sampled it had been through."""
    turn_lengths: list[int] = field(default_factory=list)
    """The sampled tokens of each of the model's turns that has ended."""
    turn_rewards: list[float] = field(default_factory=list)
    """What an environment's `step` gave for each of those turns, or else 0."""
    stop_reason: StopReason | None = None
    """None while it runs."""
    completion: str = ""
    """The last turn as text, without special tokens. It begins with the `<think>` that the template opened, if any."""
    continues_prompt: bool = True
    """Whether the actor went on from the prompt's own text, with no chat template between them."""
    reward: float = math.nan
    """The weighted sum of the rewards. NaN stands for no score."""
    rewards: dict[str, float] = field(default_factory=dict)
    """Each reward by its name, and each part of one as NAME/PART."""
    extra: dict[str, Any] = field(default_factory=dict)
    """What else the rewards have said of it."""
    turns: list[Message] = field(default_factory=list)
    """With tools, an environment or an agent: the messages after the prompt."""
    last_turns: list[Message] = field(default_factory=list)
    """With an agent: the messages of the branch that has the last reply, from where it parts from the first request."""
    counts: collections.Counter[str] = field(default_factory=collections.Counter)
    """Counts of its tool calls and their outcomes, by the names of their metrics."""
    routing: dict[int, Any] = field(default_factory=dict, compare=False)
    """With `replay_routing`: each result's [tokens, layers, experts], by the number of tokens sampled before it."""
    environment: Any = None
    """The user's object, on the host that has played it."""
    host: int | None = None
    """That host, if there are several."""
    advantage: float = math.nan
    """The mean of its tokens' advantages, where a stage has trained on it."""
    group: int | None = None
    """The number that it shares with the other samples of its prompt."""
    step: int | None = None
    """The step that a stage has taken it for, or after which it was evaluated."""

    @property
    def prompt(self) -> str | list[Message]:
        return self.problem.content

    @property
    def prompt_ids(self) -> list[int]:
        return self.problem.ids

    @property
    def columns(self) -> dict[str, Any]:
        return self.problem.columns

    @property
    def source(self) -> str:
        return self.problem.source

    @property
    def task(self) -> int:
        return self.problem.task

    @property
    def row(self) -> str:
        return self.problem.row

    @property
    def weights_version(self) -> int | None:
        """The version of the weights that sampled its oldest token."""
        return min(self.versions, default=None)

    @property
    def all_branches(self) -> list[Branch]:
        first = Branch(
            prompt_ids=self.prompt_ids,
            completion_ids=self.completion_ids,
            completion_mask=self.completion_mask,
            logprobs=self.logprobs,
        )
        return [first, *self.branches]

    @property
    def scored_turns(self) -> list[Message]:
        """The turns that rewards see. They end in `completion`."""
        return self.last_turns or self.turns

    @property
    def prompt_messages(self) -> int:
        return len(self.problem.messages)

    @property
    def finished(self) -> bool:
        """Whether no limit has ended it."""
        return self.stop_reason == "stop"

    @property
    def messages(self) -> list[Message]:
        """The whole conversation."""
        if self.turns or self.stop_reason == "error":
            return [*self.problem.messages, *self.turns]
        *earlier, last = self.problem.messages
        if last["role"] == "assistant":
            return [*earlier, last | {"content": last["content"] + self.completion}]
        return [*earlier, last, turn("assistant", self.completion)]

    @property
    def earlier_turns(self) -> list[Message]:
        """The turns between the prompt and the completion, for judges. Calls become text, which any template shows."""
        return [
            turn("assistant" if message["role"] == "assistant" else "user", with_calls_as_text(message))
            for message in self.scored_turns[:-1]
        ]

    def add_sampled(self, ids: Sequence[int], logprobs: Sequence[float], version: int, routing: Any = None) -> None:
        if routing is not None:
            self.routing[len(self.versions)] = routing[: len(ids)]
        self.completion_ids += ids
        self.completion_mask += [True] * len(ids)
        self.logprobs += logprobs
        self.versions += [version] * len(ids)

    def add_unsampled(self, ids: Sequence[int]) -> None:
        self.completion_ids += ids
        self.completion_mask += [False] * len(ids)
        self.logprobs += [0.0] * len(ids)

    def end_turn(self) -> None:
        self.turn_lengths.append(len(self.versions) - sum(self.turn_lengths))
        self.turn_rewards.append(0.0)

    def end(self, stop_reason: StopReason | None, tokenizer: Tokenizer, stop_ids: Collection[int]) -> None:
        """Ends an episode of one turn, and decodes its completion."""
        self.end_turn()
        self.stop_reason = stop_reason
        turns = self.problem.reward_turns
        self.continues_prompt = turns is None or not tokenizer.has_template or turns[-1]["role"] == "assistant"
        ids = self.completion_ids
        text_ids = ids[:-1] if ids[-1] in stop_ids else ids  # A stop token need not be a special one.
        if not self.continues_prompt or style_of(tokenizer).from_channels:
            self.completion = turn_text(tokenizer, self.prompt_ids, text_ids)
            return
        # SentencePiece drops the space before a text's first word, so decode the completion in its place.
        tail = self.prompt_ids[-CONTEXT_TOKENS:]
        before = tokenizer.decode(tail)
        both = tokenizer.decode(tail + text_ids)
        self.completion = both.removeprefix(before) if both.startswith(before) else tokenizer.decode(text_ids)

    def as_line(self) -> dict[str, Any]:
        """The episode as a line of `rollouts/`."""
        return {
            "prompt": self.prompt,
            "completion": self.completion,
            "reward": self.reward,
            "rewards": self.rewards,
            **({"extra": self.extra} if self.extra else {}),
            "advantage": self.advantage,
            "finished": self.finished,
            "stop_reason": self.stop_reason,
            "source": self.source,
            "row": self.row,
            "group": self.group,
            "step": self.step,
            "columns": self.columns,
            "messages": self.messages,
            **({"prompt_messages": self.prompt_messages} if self.turns else {}),
            "turn_rewards": self.turn_rewards,
            "weights_version": self.weights_version,
            **({"versions": self.versions} if len(set(self.versions)) > 1 else {}),
            "prompt_ids": self.prompt_ids,
            "completion_ids": self.completion_ids,
            "completion_mask": list(bytes(self.completion_mask)),
            "logprobs": self.logprobs,
            **({"branches": list(map(_as_stored, self.branches))} if self.branches else {}),
        }

    def __str__(self) -> str:
        content = self.prompt
        prompt = content if isinstance(content, str) else str(content[-1]["content"])
        origin = f" (row {self.row} of the source {self.source!r})" if self.source else ""
        return f"the completion {self.completion[:200]!r} to {prompt[-200:]!r}{origin}"


def from_sources(episodes: Iterable[Episode]) -> str:
    """For a message about these episodes, such as " from the source 'math'". Empty if they have no source."""
    labels = sorted({repr(episode.source) for episode in episodes if episode.source})
    noun = "source" if len(labels) == 1 else "sources"
    return f" from the {noun} {' and '.join(labels)}" if labels else ""


def _as_stored(branch: Branch) -> dict[str, Any]:
    return {**branch, "completion_mask": list(bytes(branch["completion_mask"]))}
