"""What all models of a run share."""

import collections
import contextlib
import dataclasses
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
    def on_devices(cls, sizes: config.Mesh = config.Mesh(), microbatch_tokens: int | None = None) -> "Context":  # noqa: B008
        mesh = meshes.make_mesh(sizes)
        default_tokens = 512 if meshes.platform(mesh) == "cpu" else 4096
        return cls(mesh, microbatch_tokens or default_tokens, meshes.device_bytes(mesh))

    def batch_shape(self, longest: int, *, most_tokens: int | None = None, **sizing: Any) -> BatchShape:
        """`most_tokens` is all that a batch can have, so that a small one is not padded to a full microbatch."""
        shards = meshes.batch_shards(self.mesh)
        tokens = self.microbatch_tokens if most_tokens is None else min(self.microbatch_tokens, most_tokens // shards)
        return BatchShape.fitting(shards, tokens, longest, **sizing)
