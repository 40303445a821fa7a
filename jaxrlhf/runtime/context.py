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
    """Times a step's phases. It also counts the arithmetic that was needed, without padding or recomputation."""

    def __init__(self) -> None:
        self.reset()

    def reset(self) -> None:
        self.seconds: dict[str, float] = collections.defaultdict(float)
        self.flops = 0.0
        self.tokens = 0
        # The tokens in the microbatches of all passes, without and with padding.
        self.filled = 0
        self.slots = 0

    @contextlib.contextmanager
    def phase(self, name: str) -> Iterator[None]:
        """Adds the time within it to `seconds[name]`, less the time of any phase nested in it."""
        start = time.perf_counter()
        counted = sum(self.seconds.values())
        try:
            with jax.profiler.TraceAnnotation(name):
                yield
        finally:
            nested = sum(self.seconds.values()) - counted
            self.seconds[name] += time.perf_counter() - start - nested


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
        """The device on which kernels are checked, or None if programs are only to be compiled."""
        if self.is_planned:
            return None
        device = self.mesh.local_devices[0]
        return device if device.platform == self.platform.name or self.platform.interprets_pallas else None

    def batch_shape(self, longest: int, examples: Lengths | None = None, count: int = 1) -> BatchShape:
        """The shape for batches of `count` such examples, in which at most `longest` tokens must share a shard."""
        shards = meshes.batch_shards(self.mesh)
        multiple = math.lcm(self.platform.token_multiple, self.mesh.shape["sequence"])

        def usual_size(batch_tokens: float) -> int:
            """An even split, so that the last microbatch is not half empty."""
            parts = shards * math.ceil(batch_tokens / (shards * self.microbatch_tokens))
            slack = min(longest, examples.mean) / 2 if examples and parts > 1 else 0
            return min(self.microbatch_tokens, math.ceil(batch_tokens / parts + slack))

        tokens = usual_size(examples.ample(count)) if examples else self.microbatch_tokens
        shape = BatchShape.fitting(shards, tokens, longest, multiple, self.platform.shorter_sizes)
        if self.is_planned and examples:
            most = min(self.microbatch_tokens, count * examples.longest_example / shards + longest / 2)
            largest = max(round_up(most, multiple), *shape.sizes)
            return dataclasses.replace(shape, others=(*shape.others, largest))
        return shape
