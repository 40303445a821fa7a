"""The kinds of reward. A run sums its rewards by weight and logs each under its name."""

import os
from collections.abc import Callable, Sequence
from dataclasses import KW_ONLY, dataclass, field
from typing import Any, Literal

from jaxrlhf.config.checks import Checked, Count, Natural, NonNegative, Positive, require_plain_data
from jaxrlhf.config.parts import DType, Kernel, Quantization
from jaxrlhf.errors import UserError

OnError = Literal["stop", "skip"]


@dataclass(frozen=True, kw_only=True)
class Reward(Checked):
    """What every reward has."""

    name: str | None = None
    """Logged as `reward/NAME`. None: the function's name, or "model", "similarity", "remote" or "judge"."""
    weight: float = 1.0
    """Multiplies this reward in the sum."""

    @classmethod
    def from_bare(cls, value: Any) -> Checked:
        if isinstance(value, str | os.PathLike):
            address = os.fspath(value)
            return RemoteReward(address) if _is_url(address) else RewardModel(address)
        if not callable(value) or isinstance(value, type):
            raise TypeError
        if hasattr(value, "save_pretrained"):
            raise UserError("A reward model is given by its Hub name or its folder, not as a loaded model.")
        return RewardFunction(value)


@dataclass(frozen=True)
class RewardModel(Reward):
    """A sequence classifier, which reads prompt and completion through its own tokenizer and template."""

    path: str
    """A Hub name or a folder."""
    _: KW_ONLY
    label: str | Natural | None = None
    """Give this class's probability. None: the output of a head that has just one."""
    max_tokens: Count | None = None
    """Longer input is cut, and counted. None: the model's positions."""
    truncate: Literal["longest", "start"] | None = None
    """Cut the longer of prompt and completion, or the start. None: "longest", but refuse a run that cannot fit."""
    reward_token_id: Natural | None = None
    """A token that must end the input, where the score is read. None: the one in the model's config, if any."""
    text_pair: bool | None = None
    """Give an encoder prompt and completion as two segments. None: if its files say that it is a cross-encoder."""
    base: str | None = None
    """Where `path` is an adapter: another base model than the one that it names."""
    dtype: DType | None = None
    """None: bfloat16 on accelerators, float32 on CPU."""
    quantize: Quantization | None = None
    """Hold the linear layers in 8 or 4 bits."""
    attention: Kernel = "auto"
    """The attention kernel, as for `Model`."""
    revision: str | None = None
    """A branch, tag or commit on the Hub."""
    trust_remote_code: bool = False
    """Allow the tokenizer to run code from the model's folder."""

    @classmethod
    def from_bare(cls, value: Any) -> Checked:
        if not isinstance(value, str | os.PathLike):
            raise TypeError
        return cls(os.fspath(value))


@dataclass(frozen=True)
class RewardFunction(Reward):
    """A Python function, plain or async."""

    fn: Callable[..., Any]
    """Takes `prompts`, `completions`, `completion_ids` and columns. Returns a float, dict or None for each sample."""
    _: KW_ONLY
    timeout: Positive = 300.0
    """Seconds that one call may take."""
    retries: Natural = 2
    """Further tries after an exception or a time-out."""
    on_error: OnError = "stop"
    """When those fail too: save and stop the run, or leave the failing samples out of the step and count them."""
    isolate: bool = False
    """Run in worker processes, which the time limit can end, not in a thread. A call has one prompt's samples."""
    workers: Count | None = None
    """With `isolate`: the most processes on a host. None: one for each core, up to 16."""


@dataclass(frozen=True)
class SimilarityReward(Reward):
    """Likeness to each row's `good_answers`, negated where one of its `bad_answers` is closer."""

    path: str = "sentence-transformers/all-MiniLM-L6-v2"
    """An encoder, such as a BERT."""
    _: KW_ONLY
    cosine_weight: NonNegative = 0.5
    """The weight of the embeddings' cosine."""
    jaccard_weight: NonNegative = 0.5
    """The weight of the overlap of the token sets."""
    dtype: DType | None = None
    """None: bfloat16 on accelerators, float32 on CPU."""
    attention: Kernel = "auto"
    """The attention kernel, as for `Model`."""
    revision: str | None = None
    """A branch, tag or commit on the Hub."""


@dataclass(frozen=True)
class RemoteReward(Reward):
    """An HTTP service."""

    url: str
    """Where samples are posted as JSON."""
    _: KW_ONLY
    batch_size: Count = 32
    """Samples in a request."""
    concurrency: Count = 4
    """Requests in flight at once."""
    timeout: Positive = 60.0
    """Seconds that one request may take."""
    retries: Natural = 3
    """Further tries after a time-out, a lost connection, or status 408 or 5xx. A rate limit is waited for."""
    on_error: OnError = "stop"
    """When a request fails for good: save and stop the run, or leave its samples out of the step and count them."""
    token_env: str | None = None
    """The environment variable that holds a bearer token for the service."""

    def _check(self) -> None:
        if not _is_url(self.url):
            raise UserError(f"RemoteReward.url must start with http:// or https://, not {self.url!r}.")


@dataclass(frozen=True)
class JudgeReward(Reward):
    """A language model behind an OpenAI-compatible endpoint. The reward is its grade over `max_score`."""

    url: str
    """The API's base, such as "http://127.0.0.1:8000/v1"."""
    _: KW_ONLY
    rubric: str = "Grade how helpful, correct and clear the response is."
    """What to grade by, in plain words. The prompt, the completion and the verdict's form are added."""
    model: str | None = None
    """The judge's name on that server. None: left to the server, as vLLM allows."""
    max_score: Positive = 10.0
    """Grades run from 0 to this."""
    columns: Sequence[str] = ()
    """The row's columns that the judge sees too, such as a reference answer."""
    request_options: dict[str, Any] | None = field(default=None, hash=False)
    """More fields for each request, as {"max_tokens": 256}. Set one to None to omit it, such as `temperature`."""
    concurrency: Count = 16
    """Requests in flight at once, on each host."""
    timeout: Positive = 120.0
    """Seconds that one request may take."""
    retries: Natural = 5
    """Further tries after a time-out, a lost connection, or status 408 or 5xx. A rate limit is waited for."""
    on_error: OnError = "stop"
    """When a request fails for good: save and stop the run, or leave its sample out of the step and count it."""
    token_env: str | None = None
    """The environment variable that holds the API key."""

    def _check(self) -> None:
        if not _is_url(self.url):
            raise UserError(f"JudgeReward.url must start with http:// or https://, not {self.url!r}.")
        if not self.rubric.strip():
            raise UserError("JudgeReward.rubric is empty.")
        require_plain_data(self.request_options, "JudgeReward.request_options")


def _is_url(text: str) -> bool:
    return text.startswith(("http://", "https://"))
