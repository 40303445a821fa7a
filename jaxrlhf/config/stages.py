"""What all stages' configs share. The type of a config decides what `train` runs."""

from collections.abc import Sequence
from dataclasses import dataclass
from typing import ClassVar

from jaxrlhf.config.checks import Checked, Count, Seed
from jaxrlhf.config.parts import Checkpoint, Mesh
from jaxrlhf.config.sources import Source
from jaxrlhf.config.tracking import WandB
from jaxrlhf.errors import UserError


@dataclass(frozen=True)
class _Located(Checked):
    run_dir: str
    """The folder for checkpoints, logs and the export. Running again resumes from it."""


@dataclass(frozen=True, kw_only=True)
class Stage(_Located):
    """What every stage has."""

    usual_rate: ClassVar[float] = 1e-6  # Of the trained model, with all its weights.

    data: Sequence[Source]
    """What to train on."""
    eval_data: Sequence[Source] = ()
    """Held-out rows, evaluated before the first step, at intervals and after the last."""
    eval_every: Count | None = None
    """Steps between evaluations. None: only at the start and the end."""
    seed: Seed = 0
    """Decides data order, samples and new weights."""
    microbatch_tokens: Count | None = None
    """Tokens in one pass of a shard. Changes memory and speed only. None: 4096 (1024 on CPU) x `mesh.sequence`."""
    mesh: Mesh = Mesh()
    """How devices share the work."""
    checkpoint: Checkpoint = Checkpoint()
    """When the state is saved."""
    wandb: WandB | None = None
    """Also send the metrics to Weights & Biases."""

    @property
    def holds_out(self) -> bool:
        return bool(self.eval_data or getattr(self, "eval_fraction", 0))

    def _check(self) -> None:
        if not self.data:
            raise UserError(f"{type(self).__name__}.data needs at least one config.Source.")
        if not self.run_dir:
            raise UserError(f"{type(self).__name__}.run_dir must name a folder.")
        if self.checkpoint.keep_best and not self.holds_out:
            raise UserError("checkpoint.keep_best needs eval_data or eval_fraction to tell which step is best.")


def not_runnable(stage: object) -> UserError:
    return UserError(
        f"Cannot run a {type(stage).__name__}. Use config.PPO, GRPO, Distill, SFT, RewardTraining, DPO or KTO."
    )
