"""What all models of a run share."""

import collections
import contextlib
import dataclasses
import math
import time
from collections.abc import Iterator
from typing import Any

import jax
from jax.sharding import Mesh

from jaxrlhf import config
from jaxrlhf.data.packing import BatchShape
from jaxrlhf.runtime import mesh as meshes


class Meter:
    """The one timer. It also counts the arithmetic that was needed, without padding or recomputation."""

    def __init__(self) -> None:
        self.reset()

    def reset(self) -> None:
        self.seconds: dict[str, float] = collections.defaultdict(float)
        self.flops = 0.0
        self.tokens = 0

    @contextlib.contextmanager
    def phase(self, name: str) -> Iterator[None]:
        start = time.perf_counter()
        with jax.profiler.TraceAnnotation(name):
            yield
        self.seconds[name] += time.perf_counter() - start


@dataclasses.dataclass
class Context:
    mesh: Mesh
    microbatch_tokens: int
    device_bytes: int
    meter: Meter = dataclasses.field(default_factory=Meter)
    # Frozen weights by origin, so that a LoRA actor, its critic and its reference hold one base between them.
    frozen_weights: dict[Any, dict[str, jax.Array]] = dataclasses.field(default_factory=dict)

    @classmethod
    def on_devices(cls, sizes: config.Mesh | None = None, microbatch_tokens: int | None = None) -> "Context":
        mesh = meshes.make_mesh(sizes or config.Mesh())
        default_tokens = 768 if meshes.platform(mesh) == "cpu" else 4096
        return cls(mesh, microbatch_tokens or default_tokens, meshes.device_bytes(mesh))

    def batch_shape(self, longest: int, *, batch_tokens: float | None = None, **sizing: Any) -> BatchShape:
        """`batch_tokens`, which few batches exceed, is split evenly, so that the last microbatch is not half empty."""
        shards, tokens = meshes.batch_shards(self.mesh), self.microbatch_tokens
        if batch_tokens:
            parts = shards * math.ceil(batch_tokens / (shards * tokens))
            tokens = min(tokens, math.ceil(batch_tokens / parts) + (longest // 2 if parts > 1 else 0))
        return BatchShape.fitting(shards, tokens, longest, **sizing)
