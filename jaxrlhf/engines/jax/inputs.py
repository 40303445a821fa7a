"""One shard's jobs as the arrays that the devices take."""

import functools
from typing import Any

import jax
import numpy as np

from jaxrlhf.batching.sequences import as_array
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
    groups = [[row] for row, chunk in enumerate(chunks) if chunk.shared]
    offsets = np.arange(sizes.chunk)
    tokens = Tokens(ids, positions + offsets, offsets < lengths)
    return _rows(
        sizes, chunks, [chunk.target_state for chunk in chunks], sizes.chunks, groups, (sizes.chunks, 1)
    ), tokens


def decode_inputs(sizes: Sizes, jobs: list[Job], groups: list[list[int]], slots: int) -> tuple[Rows, Slots]:
    requests = [job.request for job in jobs]
    high = _column([request.seed >> 32 for request in requests], slots)
    low = _column([request.seed & 0xFFFFFFFF for request in requests], slots)
    scale_of = functools.cache(sizes.decoding.logit_scale)
    described = Slots(
        room=_column([job.room for job in jobs], slots),
        token=_column([(job.ids or job.request.sampled or job.request.prompt)[-1] for job in jobs], slots),
        position=_column([job.position for job in jobs], slots),
        sampled=_column([len(job.request.sampled) + len(job.ids) for job in jobs], slots),
        seed=np.stack([high, low], -1),
        logit_scale=_column([scale_of(request.temperature) for request in requests], slots, 0, np.float64),
    )
    shape = (sizes.groups(slots), sizes.decoding.cache.readers)
    return _rows(sizes, jobs, [job.state for job in jobs], slots, groups, shape), described


def stacked(by_shard: list[Any]) -> Any:
    return jax.tree.map(lambda *arrays: np.stack(arrays), *by_shard)


def _rows(
    sizes: Sizes,
    rows: list[Job] | list[Chunk],
    targets: list[int],
    count: int,
    groups: list[list[int]],
    shape: tuple[int, int],
) -> Rows:
    tables = np.zeros((count, len(sizes.decoding.pools), sizes.decoding.cache.table_width), np.int32)
    used = np.frombuffer(b"".join([row.table.data for row in rows]), np.int32)  # Stacking takes far longer.
    tables.reshape(-1)[: len(used)] = np.maximum(used, 0)
    readers = np.full(shape, -1)
    is_used = np.arange(shape[1]) < _column([len(group) for group in groups], shape[0])[:, None]
    readers[is_used] = as_array([row for group in groups for row in group], np.int64)
    members = np.full(count, -1)
    members[readers[is_used]] = np.flatnonzero(is_used)
    shared = _column([row.shared for row in rows], count)
    sources = _column([row.source_state for row in rows], count, -1)
    return Rows(tables, shared, readers, members, sources, _column(targets, count, -1))


def _column(values: list[Any], count: int, rest: int = 0, dtype: type[np.generic] = np.int64) -> np.ndarray:
    return as_array(values + [rest] * (count - len(values)), dtype)
