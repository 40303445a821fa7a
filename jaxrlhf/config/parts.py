"""The parts that stages are configured from: models, optimisers, devices and checkpoints."""

import os
from collections.abc import Callable, Sequence
from dataclasses import KW_ONLY, dataclass
from typing import Any, Literal

from jaxrlhf.config.checks import Checked, Count, Natural, NonNegative, Positive, ProperShare
from jaxrlhf.errors import UserError

DType = Literal["float32", "bfloat16"]
Kernel = Literal["auto", "plain", "splash", "hopper", "cudnn"]
Quantization = Literal["int8", "nf4"]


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
    offload: bool = False
    """Keep the optimiser's state in host memory. Each update brings it to the device in parts, which takes time."""

    def _check(self) -> None:
        for name in ("weight_decay", "beta1", "beta2", "epsilon"):
            if callable(self.algorithm) and getattr(self, name) != getattr(Optimizer, name):
                raise UserError(f"Optimizer.{name} is ignored if `algorithm` is a function. Set it in the function.")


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
    experts: bool = True
    """In a mixture of experts: also adapt each routed expert, whatever `targets` names."""
    train_embeddings: bool | None = None
    """Also train the embeddings and the output head. None: no, but refuse a model that then cannot learn to stop."""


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
    remat: bool | Literal["offload"] | None = None
    """Recompute layers in the backward pass. "offload" keeps inputs on the host. None: if activations are large."""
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
class KL(Checked):
    """The penalty for moving away from the reference model."""

    coef: NonNegative = 0.05
    """The penalty's weight, or its first value if `target` is set. At 0, no reference is loaded for it."""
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
class Mesh(Checked):
    """How devices share the work. The sizes multiply to the number of devices."""

    data: Count = 1
    """Replicas, each with all the weights."""
    _: KW_ONLY
    fsdp: Count | None = None
    """Devices that split both the batch and the weights. None: all that are left."""
    expert: Count = 1
    """Devices that each hold some of a mixture's experts. For all other weights they act as `fsdp` does."""
    sequence: Count = 1
    """Devices that split the tokens of each sequence, for long contexts. For the weights they act as `fsdp` does."""
    tensor: Count = 1
    """Devices that split each layer's arithmetic."""


@dataclass(frozen=True)
class Checkpoint(Checked):
    """When the state is saved. It is also saved at the last step, and whenever a signal or an error ends the run."""

    every: Count = 100
    """Steps between saves."""
    _: KW_ONLY
    minutes: Positive | None = 10.0
    """Also save when this many minutes have passed since the last save. None: go by steps only."""
    keep: Count = 2
    """How many checkpoints are kept. The latest always is, and then the newest at multiples of `every`."""
    keep_best: bool = False
    """Also keep the step with the highest held-out reward, or else the lowest held-out loss or KL to the teacher."""
