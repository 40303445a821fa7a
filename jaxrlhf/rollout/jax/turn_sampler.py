"""The JAX sampler for episodes of several turns."""

import math
from collections.abc import Collection, Sequence

import numpy as np

from jaxrlhf.rollout.engine import Request
from jaxrlhf.rollout.jax.sampler import Sampler, stacked
from jaxrlhf.rollout.jax.turn_scheduler import TurnScheduler


class TurnSampler(Sampler):
    """An episode keeps its pages from one turn to the next, until it is released."""

    _scheduler = TurnScheduler
    _appended = 0

    def submit(self, requests: Sequence[Request], version: int) -> None:
        self._queue += (job for job in map(self._job, requests) if not any(s.resume(job) for s in self._shards))

    def release(self, episodes: Collection[int]) -> None:
        for shard in self._shards:
            shard.release(episodes)
        self._let_go_if_idle()

    def take_metrics(self) -> dict[str, float]:
        """How busy the slots were depends on the clock, like all else under `perf/`."""
        appended, self._appended = self._appended, 0
        return {"perf/slot_use": super().take_metrics()["sampler/slot_use"], "sampler/appended_tokens": appended}

    def _work(self) -> None:
        """One burst at most."""
        # A prefill rounds by what is packed together, so prompts that did not fit wait until all others have ended.
        if self._queue and not any(shard.jobs for shard in self._shards):
            self._admit()
        self._extend()
        self._decode()

    def _extend(self) -> None:
        chunks, count = [list(shard.take_chunks()) for shard in self._shards], self.decoding.cache.extension[0]
        for call in range(math.ceil(max(map(len, chunks)) / count)):
            parts = (own[call * count : (call + 1) * count] for own in chunks)
            described = stacked([shard.describe_chunks(part) for shard, part in zip(self._shards, parts, strict=True)])
            self._cache = self.run.extend[0](self._weights, self._cache, *described)
        spans = np.array([(c.start, c.start + len(c.tokens)) for own in chunks for c in own], int).reshape(-1, 2)
        self._appended += int(np.diff(spans).sum())
        self._meter.flops += self.decoding.network.forward_flops(spans, 0)
