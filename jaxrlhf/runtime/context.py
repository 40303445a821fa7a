"""What all models of a run share."""

import collections
import contextlib
import dataclasses
import math
import time
from collections.abc import Iterator, Sequence
from typing import Any

import jax
from jax.sharding import Mesh

from jaxrlhf import config
from jaxrlhf.batching.lengths import Lengths
from jaxrlhf.batching.shapes import BatchShape
from jaxrlhf.data.dataset import Dataset
from jaxrlhf.runtime import hosts
from jaxrlhf.runtime import mesh as meshes
from jaxrlhf.runtime.platform import Platform, platform_of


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
        """A phase within another counts only for itself."""
        start, counted = time.perf_counter(), sum(self.seconds.values())
        try:
            with jax.profiler.TraceAnnotation(name):
                yield
        finally:
            self.seconds[name] += time.perf_counter() - start - (sum(self.seconds.values()) - counted)


@dataclasses.dataclass
class Context:
    mesh: Mesh
    platform: Platform
    microbatch_tokens: int
    device_bytes: int
    meter: Meter = dataclasses.field(default_factory=Meter)
    # Frozen weights by origin, so that a LoRA actor, its critic and its reference hold one base between them.
    frozen_weights: dict[Any, dict[str, jax.Array]] = dataclasses.field(default_factory=dict)

    @classmethod
    def on_devices(
        cls,
        sizes: config.Mesh | None = None,
        microbatch_tokens: int | None = None,
        devices: Any = None,
        *,
        platform: Platform | None = None,
        device_bytes: int | None = None,
    ) -> "Context":
        """By default on all devices, with their own platform and memory."""
        mesh = meshes.make_mesh(sizes or config.Mesh(), devices)
        platform = platform or platform_of(mesh.devices.flat[0])
        # It decides shapes, on which all hosts must agree.
        device_bytes = device_bytes or min(hosts.gather(meshes.device_bytes(mesh)))
        return cls(mesh, platform, microbatch_tokens or platform.microbatch_tokens, device_bytes)

    def lengths(self, datasets: Sequence[Dataset], limit: int) -> Lengths:
        """The lengths to size batches for, where `limit` is the config's bound on a sequence."""
        if self.platform.shapes_fit_data:
            return Lengths.of(datasets)
        return Lengths.within(limit, sides=datasets[0].lengths.ndim)

    def batch_shape(self, longest: int, *, batch_tokens: float | None = None, **sizing: Any) -> BatchShape:
        """`batch_tokens`, which few batches exceed, is split evenly, so that the last microbatch is not half empty."""
        shards, tokens = meshes.batch_shards(self.mesh), self.microbatch_tokens
        if batch_tokens:
            parts = shards * math.ceil(batch_tokens / (shards * tokens))
            tokens = min(tokens, math.ceil(batch_tokens / parts) + (longest // 2 if parts > 1 else 0))
        platform = self.platform
        sizing |= {"multiple": platform.token_multiple, "is_plain": not platform.fused_attention}
        shape = BatchShape.fitting(shards, tokens, longest, **sizing)
        # With few sequences to a microbatch, the last is often far from full. That is worth two more compilations.
        if platform.shapes_fit_data and 384 <= shape.tokens < 6 * longest:
            return dataclasses.replace(shape, shorter=tuple(math.ceil(shape.tokens * part / 24) * 8 for part in (2, 1)))
        return shape
