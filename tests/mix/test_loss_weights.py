from types import SimpleNamespace

import numpy as np
import pytest

from jaxrlhf import config
from jaxrlhf.algorithms.minibatches import minibatches_of
from tests.agents.helpers import add


def test_the_constant_average_divides_by_the_most_that_a_training_source_can_sample():
    data = [config.Source("a", max_new_tokens=100), config.Source("b", tools=[add], max_new_tokens=40, max_turns=3)]
    held_out = [config.Source("c", max_new_tokens=4000)]
    settings = config.GRPO("run", actor="model", data=data, eval_data=held_out, rewards=len, loss_average="constant")
    batch = SimpleNamespace(episodes=[None] * 2, lengths=np.array([5, 7]), by_group=lambda x: x.reshape(1, 2))
    [minibatch] = minibatches_of(settings, 1, batch, np.ones(2, bool))
    assert minibatch.token_weight == pytest.approx([1 / (2 * 120)] * 2)
