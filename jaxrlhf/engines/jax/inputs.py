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
    target_states = [chunk.target_state for chunk in chunks]
    rows = _rows(sizes, chunks, target_states, sizes.chunks, groups, groups_shape=(sizes.chunks, 1))
    return rows, tokens


def decode_inputs(sizes: Sizes, jobs: list[Job], groups: list[list[int]], slots: int) -> tuple[Rows, Slots]:
    """The jobs fill the first of `slots` slots. `groups` lists the slots that read the same shared pages."""
    requests = [job.request for job in jobs]
    seed_high = _column([request.seed >> 32 for request in requests], slots)
    seed_low = _column([request.seed & 0xFFFFFFFF for request in requests], slots)
    scale_of = functools.cache(sizes.decoding.logit_scale)
    described = Slots(
        room=_column([job.room for job in jobs], slots),
        token=_column([job.last_token for job in jobs], slots),
        position=_column([job.position for job in jobs], slots),
        sampled_count=_column([len(job.request.sampled) + len(job.ids) for job in jobs], slots),
        seed=np.stack([seed_high, seed_low], -1),
        logit_scale=_column([scale_of(request.temperature) for request in requests], slots, dtype=np.float64),
    )
    groups_shape = (sizes.groups(slots), sizes.decoding.cache_shape.readers)
    rows = _rows(sizes, jobs, [job.state for job in jobs], slots, groups, groups_shape)
    return rows, described


def stacked(by_shard: list[Any]) -> Any:
    """Joins the shards' arrays along a new first axis."""
    return jax.tree.map(lambda *arrays: np.stack(arrays), *by_shard)


def _rows(
    sizes: Sizes,
    rows: list[Job] | list[Chunk],
    target_states: list[int],
    count: int,
    groups: list[list[int]],
    groups_shape: tuple[int, int],
) -> Rows:
    """Pads the rows to `count`, and the groups to `groups_shape`."""
    tables = np.zeros((count, len(sizes.decoding.pools), sizes.decoding.cache_shape.table_width), np.int32)
    used = np.frombuffer(b"".join([row.table.data for row in rows]), np.int32)  # `np.stack` takes far longer.
    tables.reshape(-1)[: len(used)] = np.maximum(used, 0)  # `NO_PAGE` becomes a valid index.

    most_groups, most_readers = groups_shape
    group_sizes = _column([len(group) for group in groups], most_groups)
    is_used = np.arange(most_readers) < group_sizes[:, None]
    readers = np.full(groups_shape, -1)
    readers[is_used] = as_array([row for group in groups for row in group], np.int64)
    members = np.full(count, -1)  # The inverse of `readers`: each row's index in it, when it is flattened.
    members[readers[is_used]] = np.flatnonzero(is_used)
    return Rows(
        tables=tables,
        shared=_column([row.shared for row in rows], count),
        groups=readers,
        members=members,
        source_states=_column([row.source_state for row in rows], count, padding=-1),
        target_states=_column(target_states, count, padding=-1),
    )


def _column(values: list[Any], count: int, padding: int = 0, dtype: type[np.generic] = np.int64) -> np.ndarray:
    return as_array(values + [padding] * (count - len(values)), dtype)
