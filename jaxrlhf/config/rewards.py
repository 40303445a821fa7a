"""The kinds of reward. A run sums its rewards by weight and logs each under its name."""

from collections.abc import Callable
from dataclasses import KW_ONLY, dataclass
from typing import Any, Literal

from jaxrlhf.config.checks import Checked, Count, Natural, NonNegative, Positive
from jaxrlhf.config.parts import DType, Kernel, Quantization
from jaxrlhf.errors import UserError

OnError = Literal["stop", "skip"]


@dataclass(frozen=True, kw_only=True)
class Reward(Checked):
    """What every reward has."""

    name: str | None = None
    """Logged as `reward/NAME`. None: the function's name, or "model", "similarity" or "remote"."""
    weight: float = 1.0
    """Multiplies this reward in the sum."""


@dataclass(frozen=True)
class RewardModel(Reward):
    """A sequence classifier, which reads prompt and reply through its own tokenizer and template."""

    path: str
    """A Hub name or a folder."""
    _: KW_ONLY
    label: str | Natural | None = None
    """Give this class's probability. None: the output of a head that has just one."""
    max_tokens: Count | None = None
    """Longer input loses its beginning, and is counted. None: ample for the run's limits, within the model's."""
    reward_token_id: Natural | None = None
    """A token that must end the input, where the score is read. None: the one in the model's config, if any."""
    text_pair: bool = False
    """Give an encoder the prompt and the completion as two segments, as cross-encoders are trained."""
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


@dataclass(frozen=True)
class RewardFunction(Reward):
    """A Python function, plain or async."""

    fn: Callable[..., Any]
    """Takes `prompts`, `completions`, `completion_ids` and the data's other columns; gives a float or None each."""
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
    """A BERT, DistilBERT or RoBERTa encoder."""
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
    """Further tries after a time-out, a lost connection, or status 408, 429 or 5xx."""
    on_error: OnError = "stop"
    """When a request fails for good: save and stop the run, or leave its samples out of the step and count them."""
    token_env: str | None = None
    """The environment variable that holds a bearer token for the service."""

    def _check(self) -> None:
        if not self.url.startswith(("http://", "https://")):
            raise UserError(f"RemoteReward.url must start with http:// or https://, not {self.url!r}.")
