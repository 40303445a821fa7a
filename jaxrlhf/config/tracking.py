"""Where metrics go, besides the run folder."""

from dataclasses import KW_ONLY, dataclass
from typing import Literal

from jaxrlhf.config.checks import Checked


@dataclass(frozen=True)
class WandB(Checked):
    """Also send the metrics to Weights & Biases. It needs the extra `[wandb]`."""

    project: str = "jaxrlhf"
    """The project that the run is filed under."""
    _: KW_ONLY
    entity: str | None = None
    """The user or team. None: your default."""
    name: str | None = None
    """The run's name. None: the run folder's."""
    mode: Literal["online", "offline"] | None = None
    """None: as the environment variable WANDB_MODE says."""
