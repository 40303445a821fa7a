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
from jaxrlhf.batching.lengths import Lengths
from jaxrlhf.batching.shapes import BatchShape, round_up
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
        self.filled = self.slots = 0  # Of the microbatches of all passes.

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
    frozen_weights: dict[Any, jax.Array] = dataclasses.field(default_factory=dict)
    resident_bytes: dict[Any, int] = dataclasses.field(default_factory=dict)  # On a device, by what always holds them.
    failed_kernels: dict[str, str] = dataclasses.field(default_factory=dict)  # Why each is not used.
    is_planned: bool = False  # The devices are absent, and there are only stand-ins to size batches from.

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
        microbatch_tokens = microbatch_tokens or platform.microbatch_tokens * mesh.shape["sequence"]
        return cls(mesh, platform, microbatch_tokens, device_bytes)

    @property
    def proof_device(self) -> Any:
        """The device on which kernels prove themselves, or None if programs are only to be compiled."""
        if self.is_planned:
            return None
        device = self.mesh.local_devices[0]
        return device if device.platform == self.platform.name or self.platform.interprets_pallas else None

    def batch_shape(self, longest: int, examples: Lengths | None = None, count: int = 1) -> BatchShape:
        """For batches of `count` such examples, of which `longest` tokens at most must stay together."""
        shards = meshes.batch_shards(self.mesh)
        multiple = math.lcm(self.platform.token_multiple, self.mesh.shape["sequence"])

        def usual_size(batch_tokens: float) -> int:
            """An even split, so that the last microbatch is not half empty."""
            parts = shards * math.ceil(batch_tokens / (shards * self.microbatch_tokens))
            slack = min(longest, examples.mean if examples else 0) / 2 if parts > 1 else 0
            return min(self.microbatch_tokens, math.ceil(batch_tokens / parts + slack))

        tokens = usual_size(examples.ample(count)) if examples else self.microbatch_tokens
        shape = BatchShape.fitting(shards, tokens, longest, multiple, self.platform.shorter_sizes)
        if self.is_planned and examples:
            most = min(self.microbatch_tokens, count * examples.longest_example / shards + longest / 2)
            return dataclasses.replace(shape, others=(*shape.others, max(round_up(most, multiple), *shape.sizes)))
        return shape
