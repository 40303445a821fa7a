"""Data sets, and the task that each one sets."""

import dataclasses
import os
import re
from collections.abc import Callable, Sequence
from dataclasses import KW_ONLY, dataclass, field
from typing import Any, Literal, NamedTuple

from jaxrlhf.config.checks import Checked, Count, Positive, Share, require_plain_data
from jaxrlhf.config.rewards import Reward
from jaxrlhf.config.rollout import MCP, Rollout
from jaxrlhf.config.rows import Rows
from jaxrlhf.errors import UserError

RESERVED_LABELS = ("reward", "teacher")  # Metrics under `eval/` begin with these.
PLAYED_BY = ("environment", "environment_factory", "agent")  # An episode has at most one.
_LIMITS_OF_TURNS = ("max_turns", "max_episode_tokens")
TASK_FIELDS = ("rewards", "tools", *PLAYED_BY, "max_new_tokens", *_LIMITS_OF_TURNS)


@dataclass(frozen=True)
class Source(Checked):
    """A data set."""

    path: str | Rows
    """A file, a glob, a folder or a Hub name; or the rows themselves, as a `datasets.Dataset` or a list of dicts."""
    _: KW_ONLY
    label: str | None = None
    """Its name in metrics and saved samples. Sources with one label are pooled. None: from its path."""
    weight: Positive | Callable[..., float] = 1.0
    """Its share of the prompts or pretraining rows, relative to the others. A function takes `step`, and may give 0."""
    split: str | None = None
    """The split, as in `load_dataset`. None: "train", or the only one."""
    name: str | None = None
    """The configuration, as in `load_dataset`."""
    data_dir: str | None = None
    """The subfolder, as in `load_dataset`."""
    map_fn: Callable[[Any], Any] | None = None
    """Turns a row into one of a known layout, or into None to leave it out."""
    system_prompt: str | None = None
    """The system turn of conversations that have none."""
    reward_prompt: str | None = None
    """The system turn that reward models see in its place. None: the same as the actor sees."""
    chat: bool = True
    """Strings become user and assistant turns if the tokenizer has a template. `text` rows never do."""
    chat_template_kwargs: dict[str, Any] | None = field(default=None, hash=False)
    """Variables for the chat template, such as {"enable_thinking": False}. A row's own column of that name wins."""
    train_on: Literal["all", "last"] = "all"
    """Which of a conversation's assistant turns have loss."""
    continue_final_message: bool = False
    """Sampling goes on from a prompt's final assistant turn. Otherwise that turn is left off, and counted."""
    encoding: str | None = None
    """Of text files, such as "gbk". None: UTF-8, UTF-16, UTF-32 or Windows-1252, by the content."""
    max_bad_fraction: Share = 0.05
    """Stop if more than this share of the rows is malformed."""
    max_long_fraction: Share = 0.8
    """Stop if more than this share of the rows is over the stage's token limit."""
    rewards: Sequence[Reward] | None = None
    """What scores its episodes. None: the stage's."""
    tools: Sequence[MCP | Callable[..., Any]] | None = None
    """As in `Rollout`, for this source. None: the stage's. An empty list: none."""
    environment_factory: Callable[..., Any] | dict[str, Any] | None = field(default=None, hash=False)
    """As in `Rollout`, in place of the stage's environment or agent."""
    environment: Callable[..., Any] | None = None
    """As in `Rollout`, in place of the stage's environment or agent."""
    agent: Callable[..., Any] | None = None
    """As in `Rollout`, in place of the stage's tools, environment or agent."""
    max_new_tokens: Count | None = None
    """As in `Rollout`, for this source. None: the stage's."""
    max_turns: Count | None = None
    """As in `Rollout`, for this source. None: the stage's."""
    max_episode_tokens: Count | None = None
    """As in `Rollout`, for a source with tools, an environment or an agent. None: the stage's."""

    @classmethod
    def from_bare(cls, value: Any) -> Checked:
        if isinstance(value, list) and all(isinstance(item, dict) and {"role", "from"} & item.keys() for item in value):
            raise TypeError  # One conversation is a row, and not a source.
        return cls(os.fspath(value) if isinstance(value, str | os.PathLike) else Rows.from_bare(value))

    @property
    def title(self) -> str:
        """What messages call it."""
        return self.path if isinstance(self.path, str) else self.label or repr(self.path)

    @property
    def task_settings(self) -> dict[str, Any]:
        """The source's settings that replace the stage's."""
        return {name: getattr(self, name) for name in TASK_FIELDS if getattr(self, name) is not None}

    def _check(self) -> None:
        if self.label is not None and (self.label in RESERVED_LABELS or not re.fullmatch(r"\w[^/\n]*", self.label)):
            raise UserError(
                f"Source.label cannot be {self.label!r}. It is a part of metric names, so it begins with a letter or a "
                f"digit, has no slash, and is not {' or '.join(map(repr, RESERVED_LABELS))}."
            )
        try:
            "".encode(self.encoding or "utf-8")
        except LookupError:
            raise UserError(f"Source.encoding is {self.encoding!r}, which Python does not know.") from None
        require_plain_data(self.chat_template_kwargs, "Source.chat_template_kwargs")


@dataclass(frozen=True)
class Pretrain(Checked):
    """A language-model loss that is added to the actor's, so that it keeps what it knew."""

    data: Sequence[Source]
    """Plain `text`, trained on whole, or conversations, trained on their completions."""
    _: KW_ONLY
    weight: Positive = 0.1
    """Multiplies this loss."""
    batch_size: Count = 8
    """Examples in each update."""
    max_tokens: Count = 512
    """Longer text is split into pieces, and longer conversations are dropped and counted."""

    def _check(self) -> None:
        if not self.data:
            raise UserError("Pretrain.data needs at least one config.Source.")
        require_no_task(self.data, "the pretraining loss")


class Task(NamedTuple):
    """How a source's episodes are played and scored."""

    source: Source
    rollout: Rollout
    rewards: Sequence[Reward]

    @classmethod
    def of(cls, source: Source, rollout: Rollout, rewards: Sequence[Reward]) -> "Task":
        """The stage's rollout and rewards, with what the source replaces."""
        own = source.task_settings
        rewards = own.pop("rewards", rewards)
        # The stage's settings are cleared where they conflict with the source's.
        changes: dict[str, Any] = dict.fromkeys(PLAYED_BY) if own.keys() & set(PLAYED_BY) else {}
        if source.agent:
            changes["tools"] = ()
        if source.tools:
            changes["agent"] = None
        changes |= own
        if not any(changes.get(name, getattr(rollout, name)) for name in ("tools", *PLAYED_BY)):
            unused = [name for name in _LIMITS_OF_TURNS if name in own]
            if unused:
                raise UserError(f"{source.title} has {unused[0]}, which needs tools, an environment or an agent.")
            changes["max_episode_tokens"] = None
        try:
            return cls(source, dataclasses.replace(rollout, **changes), rewards)
        except UserError as error:
            raise UserError(f"{source.title}: {error}") from None

    def reward_columns(self, row_columns: Sequence[str]) -> list[str]:
        """The columns that its rewards may ask for."""
        return [*row_columns, "environments"] if self.rollout.has_environment else list(row_columns)

    @property
    def brings_reward(self) -> bool:
        """Whether its episodes may come with a reward of their own."""
        return any(getattr(self.rollout, name) for name in PLAYED_BY)

    @property
    def is_rewarded(self) -> bool:
        return self.brings_reward or any(reward.weight for reward in self.rewards)


def widest(rollouts: Sequence[Rollout]) -> Rollout:
    """A rollout whose limits are at least those of each. Shapes and the sampler are sized by it."""
    base = max(rollouts, key=lambda each: (bool(each.agent), bool(each.environment_factory), each.has_turns))
    limits = {"max_new_tokens": max(each.max_new_tokens for each in rollouts)}
    if base.has_turns:
        limits["max_turns"] = max(each.max_turns for each in rollouts if each.has_turns)
        limits["max_episode_tokens"] = max(each.episode_tokens for each in rollouts)
    return dataclasses.replace(base, **limits)  # type: ignore[arg-type]


def require_no_task(sources: Sequence[Source], user: str) -> None:
    for source in sources:
        if source.task_settings:
            name = next(iter(source.task_settings))
            raise UserError(
                f"{source.title} has `{name}`, which {user} cannot use. It is for the prompts of PPO, GRPO and Distill."
            )
