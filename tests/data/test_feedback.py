"""Rows with a thumb up or down, as KTO reads them."""

import pytest

from jaxrlhf import UserError, config
from jaxrlhf.data.prepare import Recipe, prepare
from tests.data.helpers import chat, targets, tiny_tokenizer


def labelled(rows, **options):
    dataset, tally = prepare(Recipe(config.Source(rows, **options), tiny_tokenizer(), "labelled", 200, 10_000))
    tally.log("rows")
    return list(dataset)


def test_labels_as_people_write_them():
    marks = {True: [True, 1, 1.0, "TRUE ", "Yes", "thumbs up", "👍"], False: [False, 0, "false", "0", "No", "👎"]}
    for expected, values in marks.items():
        found = labelled([{"prompt": "a", "completion": "b", "Label": value} for value in values])
        assert [example.desirable for example in found] == [expected] * len(values)
    signed = [{"prompt": "a", "completion": "b", "label": value} for value in (1, -1, 0)]
    assert [example.desirable for example in labelled(signed[:2])] == [True, False]
    with pytest.raises(UserError, match="has the labels 0 and -1"):
        labelled(signed)


def test_only_the_last_completion_is_judged_and_a_pair_gives_both_sides():
    rows = [{"messages": chat("a", "b", "c", "d"), "kto_tag": False}, {"prompt": "a", "chosen": "e", "rejected": "f"}]
    found = [(targets(tiny_tokenizer(), example), example.desirable) for example in labelled(rows)]
    assert found == [([" d</s>"], False), ([" e</s>"], True), ([" f</s>"], False)]


@pytest.mark.parametrize(
    ("row", "message"), [({"label": 4}, "turn a rating into"), ({"label": None}, "no `label` says")]
)
def test_a_row_without_a_clear_label_is_bad(row, message):
    with pytest.raises(UserError, match=message):
        labelled([{"prompt": "a", "completion": "b"} | row])
