"""The parts that stages are configured from: models, optimisers, data, devices and checkpoints."""

import os
import re
from collections.abc import Callable, Sequence
from dataclasses import KW_ONLY, dataclass, field
from typing import Any, Literal

from jaxrlhf.config.checks import Checked, Count, Natural, NonNegative, Positive, ProperShare, Share, require_plain_data
from jaxrlhf.config.rows import Rows
from jaxrlhf.errors import UserError

DType = Literal["float32", "bfloat16"]
Kernel = Literal["auto", "plain", "splash", "hopper", "cudnn"]
Quantization = Literal["int8", "nf4"]
RESERVED_LABELS = ("reward", "teacher")  # Metrics under `eval/` begin with these.


@dataclass(frozen=True)
class Optimizer(Checked):
    """An optimiser, with gradient clipping and a learning-rate schedule."""

    learning_rate: NonNegative | None = None
    """The peak rate. None: 1e-6, but 2e-5 in SFT and 1e-5 for a reward model or a critic. With LoRA, ten times that."""
    _: KW_ONLY
    algorithm: Literal["adamw", "muon"] | Callable[..., Any] = "adamw"
    """Muon takes the layers' matrices, and AdamW the rest. A function maps the schedule to an optax transformation."""
    schedule: Literal["constant", "linear", "cosine"] = "constant"
    """How the rate falls to 0 after the warm-up."""
    warmup_steps: Natural = 0
    """Steps over which the rate rises to its peak."""
    decay_steps: Count | None = None
    """Steps from the end of the warm-up until the rate is 0. None: the rest of the run."""
    weight_decay: NonNegative = 0.0
    """Decoupled weight decay. Norms and biases are left out."""
    max_grad_norm: Positive | None = 1.0
    """Gradients are scaled down to this global norm. None: no clipping."""
    beta1: ProperShare = 0.9
    """Decay of Adam's mean."""
    beta2: ProperShare = 0.999
    """Decay of Adam's variance."""
    epsilon: Positive = 1e-8
    """Added to Adam's denominator."""

    def _check(self) -> None:
        for name in ("weight_decay", "beta1", "beta2", "epsilon"):
            if callable(self.algorithm) and getattr(self, name) != getattr(Optimizer, name):
                raise UserError(f"Optimizer.{name} does not reach a function given as `algorithm`. Set it in there.")


@dataclass(frozen=True)
class LoRA(Checked):
    """Train low-rank adapters over frozen weights."""

    rank: Count = 16
    """The adapters' rank."""
    _: KW_ONLY
    alpha: Positive = 32.0
    """The adapters' output is scaled by alpha / rank."""
    targets: Sequence[str] | None = None
    """Layers by their Hugging Face names, such as "q_proj". None: every linear layer but the output head."""
    train_embeddings: bool | None = None
    """Also train the embeddings and the output head. None: no, and refuse a model that needs it to learn to stop."""


@dataclass(frozen=True, kw_only=True)
class _ModelOptions(Checked):
    optimizer: Optimizer = Optimizer()
    """How the model is trained. A frozen model ignores it."""
    dtype: DType | None = None
    """The precision of compute. None: bfloat16 on accelerators, float32 on CPU. Trained weights stay float32."""
    lora: LoRA | None = None
    """Train adapters in place of the weights. A PEFT adapter as `path` brings its own."""
    quantize: Quantization | None = None
    """Hold the frozen linear layers in 8 or 4 bits. A trained model needs `lora` with it."""
    attention: Kernel = "auto"
    """The kernel. "auto" takes the device's own where it applies and works, and else plain. The choice is logged."""
    experts: Literal["auto", "plain", "megablox", "hopper"] = "auto"
    """The kernel for a mixture of experts, chosen in the same way."""
    remat: bool | None = None
    """Recompute each layer in the backward pass, to save memory. None: where activations would be large."""
    balance_coef: NonNegative = 0.0
    """For a mixture of experts: the weight of a loss that spreads each sequence's tokens evenly over them."""
    freeze_router: bool = False
    """For a mixture of experts: leave the routers' own weights as they are. LoRA always does."""
    tokenizer: str | None = None
    """Another Hub name or folder to take the tokenizer from."""
    chat_template: str | None = None
    """A Jinja template, or a file that holds one, in place of the tokenizer's own. "plain": User: and Assistant:."""
    resize_embeddings: bool = False
    """Add embedding rows for tokens that the tokenizer has and the model lacks."""
    base: str | None = None
    """Where `path` is an adapter: another base model than the one that it names."""
    revision: str | None = None
    """A branch, tag or commit on the Hub."""
    trust_remote_code: bool = False
    """Allow the tokenizer, and a vLLM server, to run code from the model's folder. The trainer runs no model code."""

    @classmethod
    def from_bare(cls, value: Any) -> Checked:
        if not isinstance(value, str | os.PathLike):
            raise TypeError
        return cls(path=value)  # type: ignore[call-arg]


@dataclass(frozen=True)
class Model(_ModelOptions):
    """A Hugging Face model."""

    path: str
    """A Hub name, or a folder with a model or a PEFT adapter."""


@dataclass(frozen=True)
class Critic(_ModelOptions):
    """PPO's value model: a decoder with a scalar head."""

    path: str | None = None
    """A reward model or any model of the actor's vocabulary. None: start from the actor."""
    _: KW_ONLY
    num_layers: Count | None = None
    """Keep only this many of the first layers."""
    head: Literal["linear", "mlp"] = "linear"
    """The value head. Only the linear one can be exported."""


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

    @classmethod
    def from_bare(cls, value: Any) -> Checked:
        if isinstance(value, list) and all(isinstance(item, dict) and {"role", "from"} & item.keys() for item in value):
            raise TypeError  # One conversation is a row, and not a source.
        return cls(os.fspath(value) if isinstance(value, str | os.PathLike) else Rows.from_bare(value))

    @property
    def title(self) -> str:
        """What messages call it."""
        return self.path if isinstance(self.path, str) else self.label or repr(self.path)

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
class KL(Checked):
    """The penalty for moving away from the reference model."""

    coef: NonNegative = 0.05
    """The penalty's weight, or its first value if `target` is set. At 0, no reference is loaded."""
    _: KW_ONLY
    target: Positive | None = None
    """Adapt the coefficient to hold KL at this many nats per completion."""
    horizon: Count = 10_000
    """The adaptive coefficient moves by at most 20% over this many samples."""
    estimator: Literal["k1", "k2", "k3"] | None = None
    """None: k1 in the reward, k3 in the loss."""
    placement: Literal["reward", "loss"] | None = None
    """None: in the reward for PPO, in the loss for GRPO."""
    unbiased: bool = False
    """Multiply k3 in the loss by the probability ratio, so that its gradient is that of KL(actor || reference)."""
    reference_ema: ProperShare | None = None
    """The reference follows the actor: after each step it keeps this share of itself. None: it never moves."""

    def _check(self) -> None:
        if self.target is not None and self.coef == 0:
            raise UserError("KL.target adapts the coefficient by multiplying it, so KL.coef must start above 0.")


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


@dataclass(frozen=True)
class Mesh(Checked):
    """How devices share the work. The sizes multiply to the number of devices."""

    data: Count = 1
    """Replicas, each with all the weights."""
    _: KW_ONLY
    fsdp: Count | None = None
    """Devices that split both the batch and the weights. None: all that are left."""
    expert: Count = 1
    """Devices that each hold some of a mixture's experts. For all other weights they act as `fsdp` does."""
    tensor: Count = 1
    """Devices that split each layer's arithmetic."""


@dataclass(frozen=True)
class Checkpoint(Checked):
    """When the state is saved. It is also saved at the last step, and whenever a signal or an error ends the run."""

    every: Count = 100
    """Steps between saves."""
    _: KW_ONLY
    minutes: Positive | None = 10.0
    """Also save after a step that ends this long after the last save. None: never by the clock."""
    keep: Count = 2
    """How many checkpoints stay: the latest, then the latest at multiples of `every`, then others."""
    keep_best: bool = False
    """Also keep the step with the highest held-out reward, or else the lowest held-out loss or KL to the teacher."""
