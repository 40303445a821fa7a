"""Credit for each turn, by worked values."""

import math

import numpy as np
import pytest

from jaxrlhf import RunError, config
from jaxrlhf.algorithms import online_metrics
from jaxrlhf.algorithms.advantage import OwnAdvantage
from jaxrlhf.algorithms.shaping import RewardShaping
from jaxrlhf.batching.shapes import BatchShape
from jaxrlhf.data.episode import Episode
from jaxrlhf.data.examples import Prompt
from jaxrlhf.rollout.batch import EpisodeBatch
from jaxrlhf.storage.record import changes_between, make_record
from jaxrlhf.training.effective import as_it_began
from tests.agents.helpers import Echo


def played(turn_lengths, turn_rewards, reward):
    episode = Episode(Prompt([1], "cat", None, {}, source="pets"), reward=reward, stop_reason="stop")
    for length, turn_reward in zip(turn_lengths, turn_rewards, strict=True):
        episode.add_unsampled([4, 4])
        episode.add_sampled([5] * length, [0.0] * length, 0)
        episode.end_turn()
        episode.turn_rewards[-1] = turn_reward
    return episode


def batch_of(second_reward=1):
    """The first episode also has 2 from another reward, and the third has no score."""
    episodes = [
        played([2, 1, 2], [1, 4, -2], 5),
        played([1, 1], [1, 0], second_reward),
        played([1, 1], [7, 0], math.nan),
    ]
    return EpisodeBatch(episodes, 3, BatchShape(1, 64))


def ppo(limit=6, **options):
    rollout = config.Rollout(environment=Echo, max_turns=4, max_new_tokens=2, max_episode_tokens=limit)
    return config.PPO("run", actor="model", data="rows", rollout=rollout, kl=config.KL(0), **options)


def test_an_episode_that_failed_before_its_first_token_is_not_in_the_mean_kl():
    batch = EpisodeBatch([played([2, 1], [0, 0], 1), played([], [], math.nan)], 2, BatchShape(1, 64))
    metrics = online_metrics.of_logprobs(ppo(), 1, batch, np.zeros(3), np.full(3, -0.5), kl_coef=0.1)
    assert metrics["kl/mean"] == 1.5


@pytest.mark.parametrize(
    ("options", "second_reward", "first", "second"),
    [
        ({}, 1, [0, 1, 4, 0, 0], [1, 0]),
        ({"reward_clip": 2}, 1, [0, 1, 1, 0, 0], [1, 0]),
        ({"normalize_rewards": True}, 1, [0, 0.5, 2, 0, -1.5], [0.5, -1.5]),  # The mean is 3, and the deviation 2.
        ({"normalize_rewards": True}, 5, [0, 10, 0, 0, -10], [10, -10]),  # There is no deviation.
    ],
)
def test_each_reward_stands_at_its_turns_end_and_the_total_stays(options, second_reward, first, second):
    batch, shaping = batch_of(second_reward), RewardShaping(ppo(**options), {})
    shaped = shaping.shape(batch, batch.sampler_logprobs, None)
    rewards = shaping.credited_to_turns(batch, shaped)
    np.testing.assert_allclose(rewards, [*first, *second, 0, 0], atol=1e-6)
    np.testing.assert_allclose(batch.sums(rewards), batch.sums(shaped.rewards), atol=1e-6)


def advantages_by(fn, settings):
    batch = batch_of()
    shaped = RewardShaping(settings, {}).shape(batch, batch.sampler_logprobs, None)
    return OwnAdvantage(fn, settings.rollout, {})(1, batch, shaped, batch.by_group(batch.scores)).tolist()


def test_an_advantage_function_sees_the_turns():
    def own_turns_reward(turn_rewards, turns, sources, token_rewards, mask):
        assert turn_rewards.tolist() == [[[1, 4, -2, 0], [1, 0, 0, 0], [7, 0, 0, 0]]] and sources.tolist() == ["pets"]
        assert turns[0, :2].tolist() == [[0, 0, 1, 2, 2, -1], [0, 1, -1, -1, -1, -1]]
        assert token_rewards[0, 0].tolist() == [0, 0, 0, 0, 5, 0] and mask.sum(2).tolist() == [[5, 2, 0]]
        return np.where(mask, np.take_along_axis(turn_rewards, turns, axis=2), np.nan)

    assert advantages_by(own_turns_reward, ppo()) == [1, 1, 4, -2, -2, 1, 0, 0, 0]
    with pytest.raises(RunError, match="not finite in group 0"):
        advantages_by(lambda turns: np.where(turns == 2, np.nan, 0), ppo())


def test_nothing_is_padded_to_the_limit_for_a_function_that_takes_no_such_array():
    found = advantages_by(lambda rewards, turn_rewards: rewards + turn_rewards[..., 1], ppo(limit=2**60))
    assert found == [9] * 5 + [1] * 2 + [0] * 2


@pytest.mark.parametrize("has_given", [True, False])
def test_a_run_that_began_with_all_rewards_at_the_end_goes_on_so(has_given):
    record = make_record(ppo(), {})
    assert as_it_began(ppo(), record).credit_turns is None
    del record["config"]["credit_turns"]
    if not has_given:
        del record["given"]
    settings = as_it_began(ppo(), record)
    assert settings.credit_turns is False
    assert not changes_between(record, later := make_record(settings, {}, given=ppo()))
    assert as_it_began(ppo(), later).credit_turns is False
