"""Worked values for each estimator and loss."""

import math

import jax
import jax.numpy as jnp
import numpy as np
import pytest
from numpy.testing import assert_allclose

from jaxrlhf import LossInputs
from jaxrlhf.core.policy_loss import Objective, PolicyLoss
from jaxrlhf.objectives import advantages, kl, losses, policy_losses, shaping

NAN = np.nan


@pytest.mark.parametrize("unused", [0, 2])
def test_gae_of_a_final_reward_whether_or_not_the_reply_fills_the_buffer(unused):
    rewards, values = jnp.array([[0, 0, 2.0] + [NAN] * unused]), jnp.array([[0, 0, 0.0] + [NAN] * unused])
    places = jnp.arange(3 + unused)[None]
    assert advantages.gae(rewards, values, places < 3, places == 2, 1, 0.5).tolist() == [[0.5, 1, 2] + [0] * unused]


def test_gae_stops_at_each_episodes_end():
    rewards, values = jnp.array([[1, 2, 10.0, NAN]]), jnp.array([[0.5, 1, 4, NAN]])
    mask, is_last = jnp.array([[1, 1, 1, 0]], bool), jnp.array([[0, 1, 1, 0]], bool)
    # The first: (1 + 0.9 x 1 - 0.5) + 0.9 x 0.5 x (2 - 1).
    assert_allclose(advantages.gae(rewards, values, mask, is_last, 0.9, 0.5), [[1.85, 1, 6, 0]], rtol=1e-6)


def test_whitening():
    assert_allclose(advantages.whiten(np.array([1, NAN, 5]), np.array([True, False, True])), [-1, 0, 1], rtol=1e-6)
    assert advantages.whiten(np.array([NAN]), np.array([False])).tolist() == [0]


@pytest.mark.parametrize(("kind", "scale"), [("dr_grpo", 1), ("rloo", 3 / 2), ("grpo", 1 / (math.sqrt(1 / 3) + 1e-4))])
def test_group_advantages_leave_out_a_sample_without_a_score(kind, scale):
    rewards = jnp.array([[1, 1, NAN, 0], [0.1, 0.1, 0.1, NAN], [NAN, 7, NAN, NAN], [NAN] * 4])
    found = getattr(advantages, kind)(rewards)
    assert_allclose(found[0], scale * np.array([1 - 2 / 3, 1 - 2 / 3, 0, -2 / 3]), rtol=1e-5)
    assert not found[1:].any()


def test_reinforce_plus_plus_whitens_returns():
    found = advantages.reinforce_plus_plus([np.array([1, 2.0]), np.array([NAN]), np.ones(1)], np.arange(4) != 2)
    assert_allclose(found, np.array([1, 0, 0, -1]) * math.sqrt(3 / 2), atol=1e-6)


def test_kl_estimators():
    found = [kl.kl_estimate(jnp.log(0.5), jnp.log(0.25), name) for name in ("k1", "k2", "k3")]
    assert_allclose(found, [math.log(2), math.log(2) ** 2 / 2, math.log(2) - 0.5], rtol=1e-6)


def test_in_the_loss_k1_pulls_nowhere_k2_on_the_reverse_kl_and_k3_on_the_forward_kl():
    logits, reference = jnp.array([0.3, -1.0, 1.2]), jnp.log(jnp.array([0.6, 0.3, 0.1]))

    def gradient(fn):
        return jax.grad(lambda logits: fn(jax.nn.log_softmax(logits)).sum())(logits)

    def expected_pull(name):
        return gradient(lambda policy: jax.nn.softmax(logits) * kl.kl_estimate(policy, reference, name))

    assert_allclose(expected_pull("k1"), 0, atol=1e-6)
    assert_allclose(expected_pull("k2"), gradient(lambda policy: jnp.exp(policy) * (policy - reference)), atol=1e-6)
    assert_allclose(expected_pull("k3"), gradient(lambda policy: jnp.exp(reference) * (reference - policy)), atol=1e-6)


def test_adaptive_coefficient():
    assert_allclose([kl.adapted_coefficient(0.1, value, 10, 0.5) for value in (11, 100, 0)], [0.105, 0.11, 0.09])


@pytest.mark.parametrize(
    ("ratio", "advantage", "loss", "slope"),
    [(1.25, 2, -2.5, -2.5), (1.5, 2, -2.6, 0), (0.5, 2, -1, -1), (0.5, -2, 1.8, 0), (2, -2, 4, 4), (5, -2, 6, 0)],
)
def test_policy_loss_with_all_three_clips(ratio, advantage, loss, slope):
    def fn(log_ratio):
        return policy_losses.ppo(LossInputs(log_ratio, 0, None, None, jnp.float32(advantage), None), 0.1, 0.3, 3.0)

    found, gradient = jax.value_and_grad(fn)(jnp.log(ratio))
    assert_allclose([found, gradient], [loss, slope], rtol=1e-6)
    inputs = LossInputs(jnp.log(ratio), 0.0, 0.0, None, jnp.float32(advantage), 0.0)
    policy_loss = PolicyLoss(Objective(clip_low=0.1, clip_high=0.3, dual_clip=3.0))
    assert policy_loss(inputs, True)["clip_fraction"] == (slope == 0)


@pytest.mark.parametrize("dual_clip", [None, 3.0])
def test_a_huge_log_ratio_leaves_gradients_finite(dual_clip):
    log_ratio, gains = jnp.array([200.0, 200, 200, -200, -200, 200]), jnp.array([1.0, -1, 0, 1, -1, -1])
    weight = jnp.array([1, 1, 1, 1, 1, 0])

    def total(x):
        policy = policy_losses.ppo(LossInputs(x, 0, None, None, gains, None), 0.2, 0.2, dual_clip)
        return (weight * (policy + kl.kl_estimate(x, 0, "k3") + kl.kl_estimate(x, 0, "k2"))).sum()

    value, gradient = jax.value_and_grad(total)(log_ratio)
    assert jnp.isfinite(value) and jnp.isfinite(jnp.square(gradient).sum()) and gradient[-1] == 0


def test_sequence_ratio_is_the_mean_of_a_reply():
    found = losses.sequence_means(jnp.array([[1, 3, 5, 99.0]]), jnp.array([[0, 0, 1, 0]]), jnp.arange(4)[None] < 3)
    assert found[0, :3].tolist() == [2, 2, 5]


def test_value_loss():
    values, old, returns = jnp.array([1, 1, 0.1]), jnp.zeros(3), jnp.array([2, -1, 2.0])
    assert_allclose(losses.clipped_value_loss(values, old, returns, 0.2), [1.62, 2, 1.805], rtol=1e-6)
    assert_allclose(losses.clipped_value_loss(values, old, returns, None), [0.5, 2, 1.805], rtol=1e-6)


@pytest.mark.parametrize(
    ("average", "short", "long"), [("token", 1 / 10, 1 / 10), ("sequence", 1 / 2, 1 / 18), ("constant", 1 / 24, 1 / 24)]
)
def test_averaging_weights(average, short, long):
    assert_allclose(losses.averaging_weights(np.array([1, 9, 0]), average, 12), [short, long, 0], rtol=1e-6)


def test_pair_losses():
    two, one = jnp.float32(2), jnp.float32(1)
    assert_allclose(losses.ranking_loss(two, one, one, 0.1), math.log(2) + 0.9, rtol=1e-6)
    assert_allclose(losses.preference_loss(two, one, 0.5, "dpo"), math.log(1 + math.exp(-0.5)), rtol=1e-6)
    assert_allclose(losses.preference_loss(two, one, 0.1, "ipo"), 16, rtol=1e-6)


def test_running_moments_equal_those_of_all_rewards():
    moments = shaping.Moments()
    for batch in ([0.7, 1.9], [NAN], [-0.4, NAN, 5, 2]):
        moments = moments.including(np.array(batch))
    assert_allclose(moments, [5, np.mean(every := [0.7, 1.9, -0.4, 5, 2]), np.var(every)])


def test_overlong_share():
    assert shaping.overlong_share(np.array([1, 6, 7, 10]), 10, 4).tolist() == [0, 0, 0.25, 1]
    assert not shaping.overlong_share(np.array([1, 10]), 10, 0).any()
