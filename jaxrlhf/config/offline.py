"""The stages that learn from given responses: SFT, reward training, the DPO family and KTO."""

from dataclasses import dataclass
from typing import Literal

from jaxrlhf.config.checks import Count, NonNegative, Positive, ProperShare
from jaxrlhf.config.parts import Model
from jaxrlhf.config.sources import require_no_task
from jaxrlhf.config.stages import Stage
from jaxrlhf.errors import UserError


@dataclass(frozen=True, kw_only=True)
class Offline(Stage):
    """What SFT, reward training, DPO and KTO share."""

    model: Model
    """The model to start from."""
    batch_size: Count = 32
    """Examples in a step, over all devices."""
    epochs: Positive = 1.0
    """Passes over the data, unless `steps` is set."""
    steps: Count | None = None
    """Optimiser updates. None: as many as `epochs` takes."""
    max_tokens: Count = 1024
    """Longer examples are dropped and counted. Plain `text` is split into pieces instead."""
    eval_fraction: ProperShare = 0.0
    """The share of `data` to hold out, split by prompt, where there is no `eval_data`."""

    def _check(self) -> None:
        super()._check()
        require_no_task([*self.data, *self.eval_data], type(self).__name__)
        if any(source.weight != 1 for source in self.data):
            raise UserError(f"{type(self).__name__} sees each row once an epoch, so its sources take no weight.")


@dataclass(frozen=True, kw_only=True)
class SFT(Offline):
    """Supervised fine-tuning, with loss on the completions only."""

    usual_rate = 2e-5


@dataclass(frozen=True, kw_only=True)
class RewardTraining(Offline):
    """Trains a reward model on chosen and rejected responses."""

    usual_rate = 1e-5

    eval_fraction: ProperShare = 0.1
    """The share of `data` to hold out, split by prompt, where there is no `eval_data`."""
    loss: Literal["log_sigmoid", "log_sig", "log_exp"] = "log_sigmoid"
    """The names "log_sigmoid", "log_sig" and "log_exp" all mean -log sigmoid(chosen - rejected - margin)."""
    margin_column: str | None = None
    """The column that says by how much the chosen response should win."""
    center_coef: NonNegative = 0.0
    """The weight of (chosen + rejected)^2, which keeps scores around 0."""


@dataclass(frozen=True, kw_only=True)
class DPO(Offline):
    """Direct preference optimisation on chosen and rejected responses."""

    reference: Model | None = None
    """The model that log-probabilities are compared with. None: the model as it starts."""
    beta: Positive | None = None
    """Higher keeps the model closer to the reference. ORPO's weight of the odds ratio. None: 0.1, but 2 for SimPO."""
    loss: Literal["dpo", "ipo", "simpo", "orpo"] = "dpo"
    """DPO's log-sigmoid loss, IPO's squared one, or SimPO or ORPO, which need no reference."""
    simpo_margin: NonNegative = 0.5
    """By how much the chosen response should win in SimPO (gamma)."""

    @property
    def needs_reference(self) -> bool:
        return self.loss in ("dpo", "ipo")

    @property
    def effective_beta(self) -> float:
        """`beta` or its default. SimPO's is larger, as it scales a mean over tokens that must reach the margin."""
        return self.beta or (2.0 if self.loss == "simpo" else 0.1)

    def _check(self) -> None:
        super()._check()
        if self.reference and not self.needs_reference:
            raise UserError(f"DPO.loss={self.loss!r} uses no reference. Leave DPO.reference out.")


@dataclass(frozen=True, kw_only=True)
class KTO(Offline):
    """Kahneman-Tversky optimisation on single completions, each with a `label` that says whether it is good."""

    reference: Model | None = None
    """The model that log-probabilities are compared with. None: the model as it starts."""
    beta: Positive = 0.1
    """Higher keeps the model closer to the reference."""
    desirable_weight: Positive | None = None
    """Multiplies the loss of good completions. None: 1, but with neither weight set, a rare label gets more."""
    undesirable_weight: Positive | None = None
    """The same for bad completions."""

    def _check(self) -> None:
        super()._check()
        if self.batch_size < 2:
            raise UserError("KTO pairs each prompt with another row's completion, so batch_size must be at least 2.")
