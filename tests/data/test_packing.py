import numpy as np
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

from jaxrlhf.batching import packing
from jaxrlhf.batching.packing import consecutive, pack
from jaxrlhf.batching.sequences import TokenSequence
from jaxrlhf.batching.shapes import BatchShape
from jaxrlhf.data.examples import Tokens

# Few kinds of token, so that replies often begin alike.
tokens = st.lists(st.integers(0, 2), min_size=1, max_size=8)
groups_of_replies = st.lists(st.tuples(tokens, st.lists(tokens, min_size=1, max_size=4)), min_size=1, max_size=8)


def as_query(prompt, reply):
    return TokenSequence.predicting(Tokens(np.array(prompt + reply), np.arange(len(prompt + reply)) >= len(prompt)))


@settings(derandomize=True, max_examples=150, deadline=None, database=None)
@given(groups_of_replies, st.integers(1, 3), st.integers(1, 80), st.sampled_from([1, 2.5]), st.booleans())
def test_every_target_appears_once_and_sees_exactly_its_own_context(groups, shards, size, reuse, together):
    rows = [(prompt, reply) for prompt, replies in groups for reply in replies[: 2 if together else None]]
    ends = np.cumsum([min(len(replies), 2 if together else 4) for _, replies in groups])
    members = [range(start, end) for start, end in zip([0, *ends], ends, strict=False)]
    shape = BatchShape.fitting(shards, size, 16, reuse=reuse, longest_group=32 * together)
    packed = pack([as_query(*row) for row in rows], members, shape, together=together)

    seen, homes = [], {}
    for number, microbatch in enumerate(packed.microbatches):
        batch = microbatch.batch
        assert [array.shape for array in batch] == [array.shape for array in shape.empty()]
        assert (np.diff(batch.target_mask.astype(int)) <= 0).all()
        for shard, target in zip(*np.nonzero(batch.target_mask), strict=True):
            row, column = microbatch.grid_rows[shard, target], microbatch.grid_columns[shard, target]
            token = batch.target_indices[shard, target]
            line, cell = divmod(batch.token_cell_indices[shard, token], shape.row_length)
            segments = batch.segment_ids[shard, line, : cell + 1]
            context = batch.cell_indices[shard, line, : cell + 1][segments == segments[-1]]
            prompt, reply = rows[row]
            assert context[-1] == token
            assert batch.token_ids[shard, context].tolist() == prompt + reply[:column]
            assert batch.positions[shard, context].tolist() == list(range(len(context)))
            assert batch.target_labels[shard, target] == reply[column]
            seen.append((row, column))
            homes[row] = (number, shard, batch.target_sequences[shard, target])
    assert sorted(seen) == [(row, column) for row, (_, reply) in enumerate(rows) for column in range(len(reply))]
    for group in members if together else ():
        assert [homes[row] for row in group] == [
            (*homes[group[0]][:2], homes[group[0]][2] + i) for i in range(len(group))
        ]


def test_a_group_holds_its_prompt_once():
    queries = [as_query(list(range(50)), [100 + reply] * 5) for reply in range(8)]
    assert pack(queries, consecutive(8, 8), BatchShape(1, 128, 8, 56)).token_count == 50 + 8 * 4


def test_a_group_is_split_only_where_that_saves_a_microbatch():
    queries = [as_query([group] * 10, [100 + reply] * 11) for group in range(3) for reply in range(5)]
    tight, roomy = (pack(queries, consecutive(15, 5), BatchShape(1, tokens, 16, 24)) for tokens in (100, 80))
    assert (len(tight.microbatches), tight.token_count) == (2, 3 * 60 + 10)
    assert (len(roomy.microbatches), roomy.token_count) == (3, 3 * 60)


def test_values_go_to_the_targets_and_back():
    packed = pack([as_query([1, 2], [3] * size) for size in (3, 1, 2)], consecutive(3), BatchShape(1, 8, 1, 8))
    grid, back = np.array([[1, 2, 3], [4, np.nan, np.nan], [5, 6, np.nan]]), np.zeros((3, 3))
    for microbatch in packed.microbatches:
        assert np.isfinite(microbatch.take(grid)).all()
        microbatch.put(microbatch.take(grid) + microbatch.take(np.array([10, 20, 30])) + microbatch.take(100), back)
    assert back.tolist() == [[111, 112, 113], [124, 0, 0], [135, 136, 0]]


def test_a_sequence_that_cannot_fit_is_never_cut():
    with pytest.raises(ValueError, match="do not fit"):
        pack([as_query([1] * 9, [2])], [[0]], BatchShape(1, 8, 1, 8))


def test_the_work_of_packing_grows_linearly_and_lots_lose_next_to_no_room(monkeypatch):
    def attempts_and_fill(count):
        lengths = np.random.default_rng(0).lognormal(3, 0.7, count).clip(2, 100).astype(int)
        sequences, calls[:] = [TokenSequence.reading(np.zeros(length), 0) for length in lengths], []
        packed = pack(sequences, consecutive(count), BatchShape(1, 256, 4, 100))
        assert packed.token_count == lengths.sum() and packed.target_count == count
        return len(calls), packed.token_count / (256 * len(packed.microbatches))

    calls, add = [], packing._Shard.add
    monkeypatch.setattr(packing._Shard, "add", lambda *arguments: calls.append(1) or add(*arguments))
    for count in (800, 8000):
        attempts, fill = attempts_and_fill(count)
        assert attempts <= 1.1 * count and fill > 0.98
