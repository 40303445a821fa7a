import numpy as np
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

from jaxrlhf.batching import binning
from jaxrlhf.batching.batch import Batch
from jaxrlhf.batching.lengths import Lengths
from jaxrlhf.batching.packing import consecutive, pack
from jaxrlhf.batching.sequences import TokenSequence
from jaxrlhf.batching.shapes import BatchShape
from jaxrlhf.data.examples import Tokens
from jaxrlhf.runtime.context import Context
from jaxrlhf.runtime.platform import TPU

# Few kinds of token, so that replies often begin alike.
tokens = st.lists(st.integers(0, 2), min_size=1, max_size=8)
groups_of_replies = st.lists(st.tuples(tokens, st.lists(tokens, min_size=1, max_size=4)), min_size=1, max_size=8)


def as_query(prompt, reply):
    return TokenSequence.predicting(Tokens(np.array(prompt + reply), np.arange(len(prompt + reply)) >= len(prompt)))


@settings(derandomize=True, max_examples=150, deadline=None, database=None)
@given(groups_of_replies, st.integers(1, 3), st.integers(1, 80), st.booleans(), st.booleans())
def test_every_target_appears_once_and_sees_exactly_its_own_context(groups, shards, size, shares, together):
    rows = [(prompt, reply) for prompt, replies in groups for reply in replies[: 2 if together else None]]
    ends = np.cumsum([min(len(replies), 2 if together else 4) for _, replies in groups])
    members = [range(start, end) for start, end in zip([0, *ends], ends, strict=False)]
    shape = BatchShape(shards, size, (size // 2 + 1, 32 if together else 16), shares)
    packed = pack([as_query(*row) for row in rows], members, shape, together=together)

    places = np.array([(row, column) for row, (_, reply) in enumerate(rows) for column in range(len(reply))])
    seen, homes = [], {}
    for number, microbatch in enumerate(packed.microbatches):
        batch = microbatch.batch
        assert batch.size in shape.sizes and {array.shape for array in batch} == {(shards, batch.size)}
        contexts, taken = {}, microbatch.take(places)
        assert (np.diff(batch.target_mask.astype(int)) <= 0).all()
        for shard, target in zip(*np.nonzero(batch.target_mask), strict=True):
            row, column = taken[shard, target]
            token = batch.target_indices[shard, target]
            context = np.flatnonzero(batch.subtree_ends[shard, : token + 1] > token)
            prompt, reply = rows[row]
            assert context[-1] == token
            assert batch.token_ids[shard, context].tolist() == prompt + reply[:column]
            assert batch.positions[shard, context].tolist() == list(range(len(context)))
            assert batch.target_labels[shard, target] == reply[column]
            if shares:  # No prefix stands twice.
                assert contexts.setdefault((shard, *prompt, *reply[:column]), token) == token
            seen.append((row, column))
            homes[row] = (number, shard, batch.target_sequences[shard, target])
    assert sorted(seen) == list(map(tuple, places))
    for group in members if together else ():
        assert [homes[row] for row in group] == [
            (*homes[group[0]][:2], homes[group[0]][2] + i) for i in range(len(group))
        ]


def test_a_group_holds_its_prompt_once():
    queries = [as_query(list(range(50)), [100 + reply] * 5) for reply in range(8)]
    assert pack(queries, consecutive(8, 8), BatchShape(1, 128)).token_count == 50 + 8 * 4


def test_a_group_is_split_only_where_that_saves_a_microbatch():
    queries = [as_query([group] * 10, [100 + reply] * 11) for group in range(3) for reply in range(5)]
    tight, roomy = (pack(queries, consecutive(15, 5), BatchShape(1, tokens)) for tokens in (100, 80))
    assert (len(tight.microbatches), tight.token_count) == (2, 3 * 60 + 10)
    assert (len(roomy.microbatches), roomy.token_count) == (3, 3 * 60)


def test_values_go_to_the_targets_and_back():
    batch = Batch([TokenSequence.completing([1, 2], [3] * size) for size in (3, 0, 1, 2, 0)], 1, BatchShape(1, 4))
    values, back = np.array([1, 2, 3, np.nan, 5, 6]), np.zeros(6)
    for microbatch in batch.packed(np.arange(5) != 2).microbatches:
        assert np.isfinite(microbatch.take(values)).all()
        microbatch.put(microbatch.take(values + batch.per_token(10 * np.arange(5))) + microbatch.take(100), back)
    assert [own.tolist() for own in batch.split(back)] == [[101, 102, 103], [], [0], [135, 136], []]
    assert batch.sums(back).tolist() == [306, 0, 0, 271, 0]


def test_a_sequence_that_cannot_fit_is_never_cut():
    with pytest.raises(ValueError, match="do not fit"):
        pack([as_query([1] * 9, [2])], [[0]], BatchShape(1, 8))


def test_the_work_of_packing_grows_linearly_and_lots_lose_next_to_no_room(monkeypatch):
    lots, fill = [], binning._fill
    monkeypatch.setattr(binning, "_fill", lambda parcels, size: lots.append(len(parcels)) or fill(parcels, size))
    for count in (800, 8000):
        lengths, lots[:] = np.random.default_rng(0).lognormal(3, 0.7, count).clip(2, 100).astype(int), []
        sequences = [TokenSequence.reading(np.full(length, index), 0) for index, length in enumerate(lengths)]
        packed = pack(sequences, consecutive(count), BatchShape(1, 256))
        assert packed.token_count == lengths.sum() and packed.target_count == count
        assert sum(lots) <= 1.1 * count and max(lots) < 1200 and packed.token_count / packed.slot_count > 0.98


def test_a_system_prompt_stands_once_in_a_shard_and_draws_its_own_rows_there():
    systems = [[1] * 300, [2] * 300]
    rows = [as_query(systems[row % 2] + [row + 10] * 10, [5, 6]) for row in range(20)]
    packed = pack(rows, consecutive(20), BatchShape(2, 512))
    assert (len(packed.microbatches), packed.token_count) == (1, 2 * 300 + 20 * 11)


def test_one_long_row_enlarges_only_the_batch_that_has_it():
    lengths = np.r_[np.full(999, 100), 20_000]
    shape = Context.on_devices(platform=TPU).batch_shape(20_000, Lengths.of_array(lengths), 64)
    rows = [TokenSequence.reading(np.full(length, index), 0) for index, length in enumerate(lengths)]
    usual, long = (pack(batch, consecutive(64), shape) for batch in (rows[:64], rows[-64:]))
    assert usual.slot_count < 1.5 * usual.token_count and len(shape.sizes) <= 7
    assert long.microbatches[0].batch.size == shape.sizes[-1] >= 20_000
