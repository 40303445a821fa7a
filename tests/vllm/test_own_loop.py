"""`jaxrlhf.Policy` on a real vLLM."""

import pytest

import jaxrlhf
from tests.own_loop.loop import open_policy, train
from tests.vllm.helpers import BOLD, attached, model

pytestmark = [pytest.mark.vllm, pytest.mark.usefixtures("few_devices")]


def test_each_sample_has_the_latest_weights_also_after_a_second_start(zoo, tmp_path, untied):
    for steps in (2, 4):
        policy = open_policy(model(zoo), tmp_path, optimizer=BOLD, engine=attached(untied), temperature=0.7)
        train(policy, steps)
    assert all(0 < line["gap"] < 1e-3 for line in jaxrlhf.read_metrics(tmp_path))
    [episode] = policy.sample(["red cat"], max_new_tokens=8)
    assert abs(policy.logprobs([episode], initial=True)[0] - episode.logprobs).max() > 0.3  # They have moved a lot.
    policy.close()
