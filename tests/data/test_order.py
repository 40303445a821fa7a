from collections import Counter

import pytest
from hypothesis import given
from hypothesis import strategies as st

from jaxrlhf.data.order import Epochs, Stream
from tests.data.helpers import seeded


def sources(*sizes):
    return [[(source, row) for row in range(size)] for source, size in enumerate(sizes)]


def stream(sizes, weights, mixing="batch", seed=0):
    return Stream(sources(*sizes), weights, seed=seed, mixing=mixing, names=list("abcde"))


@seeded
@given(st.lists(st.integers(1, 20), min_size=1, max_size=5), st.integers(1, 12))
def test_each_batch_has_its_share_and_remainders_even_out(weights, count):
    mixed, totals = stream([7] * len(weights), weights), Counter()
    for step in range(40):
        batch = Counter(source for source, _ in mixed.take(step * count, count))
        totals += batch
        assert batch.total() == count
        for source, weight in enumerate(weights):
            share = count * weight / sum(weights)
            assert abs(batch[source] - share) < 1
            assert abs(totals[source] - share * (step + 1)) < 2


def test_whole_shares_are_exact_despite_rounding():
    mixed = stream([50] * 3, [0.1, 0.2, 0.7])
    for step in range(5):
        assert Counter(source for source, _ in mixed.take(10 * step, 10)) == {0: 1, 1: 2, 2: 7}


def test_stream_mixing_varies_by_batch_around_the_weights():
    mixed = stream([50, 50], [1, 3], "stream")
    counts = [sum(source == 0 for source, _ in mixed.take(8 * step, 8)) for step in range(500)]
    assert len(set(counts)) > 3 and sum(counts) / 4000 == pytest.approx(0.25, abs=0.025)


@pytest.mark.parametrize("mixing", ["batch", "stream"])
@pytest.mark.parametrize("sizes", [[10], [10, 3, 5]])
def test_resume_at_any_step_gives_the_same_batch(mixing, sizes):
    weights = [0.5, 0.3, 0.9][: len(sizes)]
    unbroken = stream(sizes, weights, mixing)
    batches = [unbroken.take(4 * step, 4) for step in range(12)]
    assert batches == [stream(sizes, weights, mixing).take(4 * step, 4) for step in range(12)]
    assert batches[3] == unbroken.take(12, 4)
    assert batches != [stream(sizes, weights, mixing, seed=1).take(4 * step, 4) for step in range(12)]


def test_a_source_is_used_up_and_reshuffled_each_epoch(log_lines):
    mixed = stream([10, 100], [1, 1])
    rows = [row for step in range(30) for source, row in mixed.take(2 * step, 2) if source == 0]
    epochs = [rows[start : start + 10] for start in (0, 10, 20)]
    assert all(sorted(epoch) == list(range(10)) for epoch in epochs) and epochs[0] != epochs[1] != epochs[2]
    assert log_lines == ["a starts epoch 2.", "a starts epoch 3."]


def test_epochs_give_each_row_once_and_a_short_last_batch():
    datasets = sources(7, 0, 3)
    epochs = Epochs(datasets, batch_size=4, seed=0)
    batches = [epochs.batch(step) for step in range(6)]
    assert epochs.steps_per_epoch == 3 and [len(batch) for batch in batches] == [4, 4, 2] * 2
    first, second = ([row for batch in part for row in batch] for part in (batches[:3], batches[3:]))
    assert sorted(first) == sorted(second) == datasets[0] + datasets[2] and first != second
    assert batches == [Epochs(datasets, batch_size=4, seed=0).batch(step) for step in range(6)]
    assert batches[0] != Epochs(datasets, batch_size=4, seed=1).batch(0)
