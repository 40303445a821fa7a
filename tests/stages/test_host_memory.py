"""The host's memory follows the tokens that exist."""

import tracemalloc

import pytest

from jaxrlhf import config
from tests.harness import online_config, script_replies, start


@pytest.mark.slow
@pytest.mark.usefixtures("few_devices")
@pytest.mark.exhaustive
def test_short_episodes_take_the_same_memory_under_any_limit(zoo, tmp_path):
    def peak(limit):
        rollout = {"prompts_per_step": 512, "samples_per_prompt": 8, "max_new_tokens": limit}
        actor = config.Model(zoo(max_position_embeddings=2**15))
        stage, _ = start(online_config(config.PPO, zoo, tmp_path, actor=actor, critic=config.Critic(), rollout=rollout))
        script_replies(stage, [[100, 1]])
        stage.step(1)  # It compiles.
        tracemalloc.start()
        try:
            assert len(stage.step(2).samples) == 4096
            return tracemalloc.get_traced_memory()[1]
        finally:
            tracemalloc.stop()

    assert peak(16_384) < 1.1 * peak(256)
