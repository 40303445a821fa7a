"""A user's own `advantage` and `policy_loss`."""

import dataclasses
from dataclasses import replace

import jax
import jax.numpy as jnp
import numpy as np
import pytest

from jaxrlhf import LossInputs, RunError, UserError, config
from jaxrlhf.core.policy_loss import Objective, PolicyLoss
from jaxrlhf.objectives import advantages, policy_losses
from jaxrlhf.runtime.context import Context
from jaxrlhf.training.loop import make_trainer
from tests.harness import distance, odd_share, online_config, start

pytestmark = pytest.mark.usefixtures("few_devices")


def my_loss(inputs):
    ratio = jnp.exp(inputs.logprobs - inputs.old_logprobs)
    return -jnp.minimum(ratio * inputs.advantages, jnp.clip(ratio, 0.8, 1.2) * inputs.advantages)


def my_advantage(rewards):
    return (rewards - np.nanmean(rewards, 1, keepdims=True)) / (np.nanstd(rewards, 1, ddof=1, keepdims=True) + 1e-4)


def trained(settings):
    stage, gradients = start(settings)
    outcomes = [stage.step(step) for step in (1, 2)]
    return jax.device_get(stage.actor.model.weights), gradients["actor"], outcomes


@pytest.mark.slow
def test_functions_equal_to_the_built_in_ones_give_the_same_weights_however_the_work_is_split(zoo, tmp_path):
    settings = online_config(config.GRPO, zoo, tmp_path, update_epochs=2, minibatches=2)
    weights, gradients, outcomes = trained(settings)
    same = trained(replace(settings, policy_loss=policy_losses.ppo, advantage=advantages.grpo))[0]
    jax.tree.map(np.testing.assert_array_equal, same, weights)
    split = {"microbatch_tokens": 16, "mesh": config.Mesh(fsdp=2, tensor=2)}
    found = trained(replace(settings, policy_loss=my_loss, advantage=my_advantage, **split))
    assert distance(found[0], weights) < 1e-6 and max(map(distance, found[1], gradients)) < 1e-4
    assert found[2][1].metrics["actor/clip_fraction"] == outcomes[1].metrics["actor/clip_fraction"] > 0


def test_what_the_functions_are_given_and_what_is_made_of_their_results(zoo, tmp_path):
    seen = {}

    def advantage(rewards, rewards_by_name, lengths, step):
        seen.update(rewards=rewards, by_name=rewards_by_name, lengths=lengths, step=step)
        return rewards + lengths

    def loss(inputs):  # It is not finite in unused slots, or for a sample without a score.
        assert inputs.logprobs.shape == inputs.sampler_logprobs.shape == inputs.entropy.shape
        return (inputs.logprobs - inputs.reference_logprobs) / inputs.advantages

    rewards = config.RewardFunction(lambda completion_ids: [None, *odd_share(completion_ids)[1:]], name="odd", weight=2)
    functions = {"advantage": advantage, "policy_loss": loss, "rewards": rewards}
    stage, _ = start(online_config(config.GRPO, zoo, tmp_path, kl=config.KL(0), reference=zoo(seed=2), **functions))
    outcome = stage.step(7)
    lines = outcome.samples
    assert seen["step"] == 7 and seen["lengths"].ravel().tolist() == [len(line["completion_ids"]) for line in lines]
    np.testing.assert_array_equal(seen["rewards"], np.reshape([line["reward"] for line in lines], (3, 3)))
    np.testing.assert_array_equal(2 * seen["by_name"]["odd"], seen["rewards"])
    np.testing.assert_allclose([line["advantage"] for line in lines], (seen["rewards"] + seen["lengths"]).ravel(), 1e-6)
    assert np.isnan(lines[0]["advantage"]) and outcome.metrics["kl/mean"] != 0
    assert 0 < outcome.metrics["actor/grad_norm"] < np.inf and np.isfinite(outcome.metrics["actor/loss"])

    for faulty, error, message in (
        (
            lambda rewards, **_: rewards.ravel(),
            UserError,
            r"advantage must give \[groups, samples\], \(3, 3\), not .*\(9,\)",
        ),
        (
            lambda rewards, **_: rewards - rewards.mean(1, keepdims=True),
            RunError,
            "advantage gave .* not finite in group 0",
        ),
        (lambda rewards, **_: rewards["a"], RunError, r"advantage raised IndexError.*test_own_objective.py, line"),
        (lambda rewards, **_: 0 * rewards, RunError, "policy_loss loss gave a loss or a gradient that is not finite"),
    ):
        stage.own_advantage._fn, before = faulty, stage.actor.train_state.updates_begun
        with pytest.raises(error, match=message):
            stage.step(8)
        assert stage.actor.train_state.updates_begun == before


def averages(inputs):
    return -(inputs.advantages * inputs.logprobs).mean()


def centers(inputs):
    return -(inputs.advantages - inputs.advantages.mean(-1, keepdims=True)) * inputs.logprobs


def branches(inputs):
    return inputs.logprobs if (inputs.advantages > 0).any() else -inputs.logprobs


@pytest.mark.parametrize(
    ("options", "message"),
    [
        ({"policy_loss": averages}, r"policy_loss averages must give each token's loss.*the shape \(\)"),
        ({"policy_loss": centers}, "policy_loss centers makes a token's loss depend on other tokens"),
        ({"policy_loss": branches}, "(?s)policy_loss branches raised .*test_own_objective.py.*jnp.where"),
        ({"policy_loss": lambda inputs: inputs.ratio}, "raised AttributeError.*'ratio'"),
        ({"advantage": lambda scores: scores}, "advantage function <lambda> needs 'scores'.*rewards, rewards_by_name"),
        ({"policy_loss": "cispo", "dual_clip": 3}, "dual_clip belongs to"),
        ({"advantage": "gdpo", "reward_clip": 1}, "takes no normalize_rewards or reward_clip"),
        ({"kl": config.KL(unbiased=True, placement="reward")}, "corrects k3 in the loss"),
        ({"importance_mask": "token", "importance_correction": False}, "switched off"),
        ({"truncation_correction": True}, "needs rollout.top_k or"),
    ],
)
def test_a_mistake_is_refused_before_any_weights_load(zoo, tmp_path, options, message):
    with pytest.raises(UserError, match=message):
        make_trainer(online_config(config.GRPO, zoo, tmp_path, **options), Context.on_devices())


def test_a_finite_loss_whose_gradient_is_not_is_noticed():
    objective = Objective(lambda x: jnp.sqrt(abs(x.logprobs - x.old_logprobs)))
    logprobs, ones = jnp.array([-1.0, -2.0, jnp.nan]), jnp.ones(3)
    found = PolicyLoss(objective)(LossInputs(logprobs, -ones, ones, None, ones, ones), ones > 0)
    assert found["loss"][0] == 0 and found["not_finite"].tolist() == [True, False, False]


def test_a_function_that_can_do_without_the_reference_still_gets_it(zoo, tmp_path):
    @dataclasses.dataclass
    class Anchored:
        uses_reference: bool

        def __call__(self, inputs):
            has_reference = self.uses_reference and inputs.reference_logprobs is not None
            return (inputs.logprobs - (inputs.reference_logprobs if has_reference else 0)) ** 2

    for uses in (True, False):
        settings = online_config(config.GRPO, zoo, tmp_path, policy_loss=Anchored(uses), kl=config.KL(0))
        assert bool(make_trainer(settings, Context.on_devices()).reference) == uses
