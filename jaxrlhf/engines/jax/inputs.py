"""One shard's jobs as the arrays that the devices take."""

from typing import Any

import jax
import numpy as np

from jaxrlhf.engines.jax.blocks import Chunk
from jaxrlhf.engines.jax.cache import Rows, Tokens
from jaxrlhf.engines.jax.decoding import Slots
from jaxrlhf.engines.jax.jobs import Job
from jaxrlhf.engines.jax.sizing import Sizes


def prefill_inputs(sizes: Sizes, chunks: list[Chunk]) -> tuple[Rows, Tokens]:
    """Each chunk reads its shared pages as a group of its own."""
    ids, positions, lengths = np.zeros((3, sizes.chunks, sizes.chunk), np.int32)
    for row, chunk in enumerate(chunks):
        ids[row, : len(chunk.ids)] = chunk.ids
        positions[row] = chunk.start
        lengths[row] = len(chunk.ids)
    described = [(chunk.table, chunk.shared, chunk.source_state, chunk.target_state) for chunk in chunks]
    groups = [[row] for row, chunk in enumerate(chunks) if chunk.shared]
    offsets = np.arange(sizes.chunk)
    tokens = Tokens(ids, positions + offsets, offsets < lengths)
    return _rows(sizes, described, sizes.chunks, groups, (sizes.chunks, 1)), tokens


def decode_inputs(sizes: Sizes, jobs: list[Job], groups: list[list[int]], slots: int) -> tuple[Rows, Slots]:
    def of_job(job: Job) -> tuple[Any, ...]:
        request = job.request
        token = (job.ids or request.sampled or request.prompt)[-1]
        return job.room, token, job.position, len(request.sampled) + len(job.ids), *divmod(request.seed, 1 << 32)

    counts = _filled([of_job(job) for job in jobs], (slots, 6), 0)
    scales = _filled([sizes.decoding.logit_scale(job.request.temperature) for job in jobs], (slots,), 0.0)
    described = [(job.table, job.shared, job.source_state, job.state) for job in jobs]
    rows = _rows(sizes, described, slots, groups, (sizes.groups(slots), sizes.decoding.cache.readers))
    return rows, Slots._make([*counts.T[:4], counts[:, 4:], scales])


def stacked(by_shard: list[Any]) -> Any:
    return jax.tree.map(lambda *arrays: np.stack(arrays), *by_shard)


def _rows(
    sizes: Sizes, described: list[tuple[Any, ...]], count: int, groups: list[list[int]], shape: tuple[int, int]
) -> Rows:
    tables, shared, sources, targets = zip(*described, strict=True) if described else ((),) * 4
    table = _filled(tables, (count, len(sizes.decoding.pools), sizes.decoding.cache.table_width), np.int32(0))
    readers = _filled([group + [-1] * (shape[1] - len(group)) for group in groups], shape, -1)
    members = np.full(count, -1)
    members[readers[readers >= 0]] = np.flatnonzero(readers >= 0)
    states = (_filled(each, (count,), -1) for each in (sources, targets))
    return Rows(np.maximum(table, 0), _filled(shared, (count,), 0), readers, members, *states)


def _filled(values: Any, shape: tuple[int, ...], rest: Any) -> np.ndarray:
    array = np.full(shape, rest)
    if len(values):
        array[: len(values)] = values
    return array
