import dataclasses
import json
import math
from collections import Counter

import numpy as np
import pytest
from hypothesis import given
from hypothesis import strategies as st

from jaxrlhf import UserError, config
from jaxrlhf.data.curriculum import Resting
from jaxrlhf.data.order import Epochs, Stream
from tests.data.helpers import seeded


class Rows(list):
    @property
    def fingerprint(self):
        return repr(self)


def sources(*sizes):
    return [Rows((source, row) for row in range(size)) for source, size in enumerate(sizes)]


def stream(sizes, weights, mixing="batch", seed=0):
    named = [config.Source(name, weight=weight) for name, weight in zip("abcde", weights, strict=False)]
    return Stream(named, sources(*sizes), seed=seed, mixing=mixing)


def drawn(mixed, count, steps, resting=None):
    """Each step's rows. The position goes through JSON after each, as at a resume."""
    position = mixed.position_after(0, count, mixed.shares(1))
    for step in range(1, steps + 1):
        yield mixed.draw(position, count, mixed.shares(step), resting)
        position = mixed.restored(json.loads(json.dumps(dataclasses.asdict(position))))


@seeded
@given(st.lists(st.integers(1, 20), min_size=1, max_size=5), st.integers(1, 12))
def test_each_batch_has_its_share_and_remainders_even_out(weights, count):
    totals = Counter()
    for step, rows in enumerate(drawn(stream([7] * len(weights), weights), count, 40)):
        batch = Counter(source for source, _ in rows)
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
    counts = [sum(source == 0 for source, _ in rows) for rows in drawn(mixed, 8, 500)]
    assert len(set(counts)) > 3 and sum(counts) / 4000 == pytest.approx(0.25, abs=0.025)


@pytest.mark.parametrize("mixing", ["batch", "stream"])
@pytest.mark.parametrize("sizes", [[10], [10, 3, 5]])
def test_resume_at_any_step_gives_the_same_batch(mixing, sizes):
    weights = [0.5, 0.3, 0.9][: len(sizes)]
    unbroken = stream(sizes, weights, mixing)
    batches = list(drawn(unbroken, 4, 12))
    assert batches == [stream(sizes, weights, mixing).take(4 * step, 4) for step in range(12)]
    assert batches[3] == unbroken.take(12, 4)
    assert batches != [stream(sizes, weights, mixing, seed=1).take(4 * step, 4) for step in range(12)]


def test_a_source_is_used_up_and_reshuffled_each_epoch(log_lines):
    mixed = stream([10, 100], [1, 1])
    rows = [row for step in range(30) for source, row in mixed.take(2 * step, 2) if source == 0]
    epochs = [rows[start : start + 10] for start in (0, 10, 20)]
    assert all(sorted(epoch) == list(range(10)) for epoch in epochs) and epochs[0] != epochs[1] != epochs[2]
    assert log_lines == ["a starts epoch 2.", "a starts epoch 3."]


@pytest.mark.parametrize(
    ("mixing", "expected"),
    [
        ("batch", "c1b1a4c2 a6b2c4c3 c3a2c0a7 b0c4a3c1 c2c1c0a5 a9c3c0b1"),
        ("stream", "c1a6a4c2 b1c4c3c0 c4a2c3a7 c2c0c1c1 a5c3c0a3 a9c4c2a0"),
    ],
)
def test_constant_weights_give_the_order_of_earlier_releases(mixing, expected):
    batches = drawn(stream([10, 3, 5], [0.5, 0.3, 0.9], mixing), 4, 6)
    assert " ".join("".join(f"{'abc'[source]}{row}" for source, row in rows) for rows in batches) == expected


@seeded
@given(st.lists(st.lists(st.integers(0, 9), min_size=3, max_size=3).filter(any), min_size=1), st.integers(1, 12))
def test_each_step_has_the_shares_of_its_own_weights_and_no_source_skips_a_row(by_step, count):
    weights = [lambda step, source=source: by_step[step - 1][source] for source in range(3)]
    batches = list(drawn(stream([7] * 3, weights), count, len(by_step)))
    for own, rows in zip(by_step, batches, strict=True):
        for source, weight in enumerate(own):
            assert abs(sum(row[0] == source for row in rows) - count * weight / sum(own)) < 1
    seen = Counter(row for rows in batches for row in rows)
    assert all(np.ptp([seen[source, row] for row in range(7)]) <= 1 for source in range(3))


def test_a_share_below_one_row_adds_up_over_the_steps_and_earlier_weights_leave_no_debt():
    batches = drawn(stream([9, 9], [lambda step: 0 if step <= 50 else (step - 50) / 1000, 1]), 4, 150)
    counts = np.cumsum([sum(source == 0 for source, _ in rows) for rows in batches])
    weights = np.maximum(np.arange(1, 151) - 50, 0) / 1000
    assert np.abs(counts - np.cumsum(4 * weights / (1 + weights))).max() < 1


@pytest.mark.parametrize(
    ("weight", "message"),
    [
        (lambda step: 2 - step, "of a gave -1 at step 3. It must give a finite number, 0 or more"),
        (lambda: math.nan, "gave nan at step 3"),
        (lambda: math.inf, "gave inf at step 3"),
        (lambda: None, "gave None"),
        (lambda: "1", "gave '1'"),
        (lambda: np.ones(2), "gave array"),
        (lambda **kwargs: 3 - kwargs["step"], r"At step 3, every source has weight 0 \(a\)"),
        (lambda step: 1 / (3 - step), "of a failed at step 3: ZeroDivisionError"),
        (lambda count: 1, "needs 'count', which is not available. It may take: step"),
    ],
)
def test_a_bad_weight_is_refused(weight, message):
    with pytest.raises(UserError, match=message):
        stream([5], [weight]).shares(3)


def test_solved_rows_rest_for_their_steps_while_others_of_their_source_take_their_places():
    mixed = stream([4, 4], [1, 1])
    resting = Resting(3, mixed.fingerprints, "{}", 0)
    resting.end_step(0, [(0, 1), (0, 2)])
    batches = []
    for step, rows in enumerate(drawn(mixed, 8, 5, resting), 1):
        batches.append(sorted(row for source, row in rows if source == 0))
        assert sorted(rows)[4:] == [(1, row) for row in range(4)]
        resting.end_step(step, [])
    assert batches[:3] == [[0, 0, 3, 3]] * 3 and {1, 2} <= {*batches[3], *batches[4]}


def test_when_all_rows_rest_the_oldest_come_back_and_other_data_has_no_rest():
    mixed = stream([5], [1])
    resting = Resting(50, mixed.fingerprints, "{}", 0)
    for step, solved in enumerate([[0, 3], [1], [4, 2], [0]], 1):
        resting.end_step(step, [(0, row) for row in solved])
    stored = resting.as_text()
    resting = Resting(50, mixed.fingerprints, stored, 4)
    assert sorted(next(drawn(mixed, 2, 1, resting))) == [(0, 1), (0, 3)] and resting.count == 3
    assert len(set(next(drawn(mixed, 7, 1, Resting(50, mixed.fingerprints, stored, 4))))) == 5
    assert Resting(50, stream([6], [1]).fingerprints, stored, 4).count == 0


def test_epochs_give_each_row_once_and_a_short_last_batch():
    datasets = sources(7, 0, 3)
    epochs = Epochs(datasets, batch_size=4, seed=0)
    batches = [epochs.batch(step) for step in range(6)]
    assert epochs.steps_per_epoch == 3 and [len(batch) for batch in batches] == [4, 4, 2] * 2
    first, second = ([row for batch in part for row in batch] for part in (batches[:3], batches[3:]))
    assert sorted(first) == sorted(second) == datasets[0] + datasets[2] and first != second
    assert batches == [Epochs(datasets, batch_size=4, seed=0).batch(step) for step in range(6)]
    assert batches[0] != Epochs(datasets, batch_size=4, seed=1).batch(0)
