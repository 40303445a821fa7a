"""Where and how a network runs."""

from dataclasses import dataclass
from typing import Any

from jax.sharding import Mesh

from jaxrlhf.runtime.platform import Platform


@dataclass(frozen=True)
class Compute:
    mesh: Mesh
    platform: Platform
    dtype: Any
    remat: bool = False
    kernel: str = "plain"
