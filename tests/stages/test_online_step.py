"""Whole online steps against the plain PyTorch version, option by option."""

from dataclasses import replace

import numpy as np
import pytest

from jaxrlhf import config
from tests.harness import OPTIMIZER, distance, odd_share, online_config, phrases, script_replies, start
from tests.marks import EXHAUSTIVE, tiered
from tests.stages.following import TOLERANCE, check_options, run_ours, run_plain, worst_distance
from tests.stages.helpers import some_unscored
from tests.tiny import write_jsonl

pytestmark = pytest.mark.usefixtures("few_devices")


@pytest.mark.parametrize("name", ["llama", "gpt2"])
def test_a_whole_ppo_step(zoo, tmp_path, name):
    models = {
        "actor": config.Model(zoo(name), optimizer=OPTIMIZER),
        "critic": config.Critic(zoo(name, "score", seed=1), optimizer=OPTIMIZER),
        "reference": config.Model(zoo(name, seed=2)),
    }
    settings = online_config(config.PPO, zoo, tmp_path, steps=1, rollout={"temperature": 0.8}, **models)
    gradients, steps, [advantages] = run_ours(settings)
    plain, outcome = run_plain(settings, steps), steps[0][0]
    assert len({len(line["completion_ids"]) for line in outcome.samples}) > 2
    for index, expected in plain.advantages.items():
        np.testing.assert_allclose(advantages[index, : len(expected)], expected, atol=1e-4)
    found = [outcome.metrics[name] for name in ("actor/loss", "critic/loss", "kl/mean", "actor/entropy")]
    np.testing.assert_allclose(found, [*plain.actor.losses, *plain.critic.losses, plain.kl, *plain.entropy], atol=1e-4)
    assert worst_distance(gradients, plain) < TOLERANCE


def length(completion_ids):
    return list(map(len, completion_ids))


SEVERAL_UPDATES = {"update_epochs": 2, "minibatches": 2}
# Each case has settings that it needs, and options. Dropping any one option must change the plain version's result.
CASES = {
    "discounting": (config.PPO, {}, {"gamma": 0.9, "gae_lambda": 0.5, "loss_average": "sequence", "entropy_coef": 0.3}),
    "shaping": (
        config.PPO,
        {"rewards": [config.RewardFunction(some_unscored)]},
        {
            "normalize_rewards": True,
            "reward_clip": 0.8,
            "unfinished_penalty": 0.7,
            "overlong_tokens": 3,
            "overlong_penalty": 2,
        },
    ),
    "clipping": (
        config.PPO,
        SEVERAL_UPDATES,
        {"clip_low": 0.05, "clip_high": 0.1, "dual_clip": 1.05, "value_clip": 0.02},
    ),
    "warm-up and early stop": (config.PPO, {"update_epochs": 6}, {"critic_warmup_steps": 1, "max_update_kl": 0.03}),
    "adaptive k2": (config.PPO, {}, {"kl.coef": 0.3, "kl.target": 0.5, "kl.horizon": 10, "kl.estimator": "k2"}),
    "kl in the loss": (config.PPO, {"rollout": {"top_k": 40, "samples_per_prompt": 2}}, {"kl.placement": "loss"}),
    "truncation uncorrected": (
        config.PPO,
        {"rollout": {"top_p": 0.8}},
        {"kl.estimator": "k3", "truncation_correction": False},
    ),
    "optimiser": (
        config.GRPO,
        {"steps": 3},
        {
            f"actor.optimizer.{name}": value
            for name, value in (("weight_decay", 2), ("beta1", 0.5), ("beta2", 0.6), ("max_grad_norm", 0.2))
        },
    ),
    "dr_grpo": (config.GRPO, {}, {"advantage": "dr_grpo", "loss_average": "constant", "kl.estimator": "k2"}),
    "rloo": (
        config.GRPO,
        {"rewards": [config.RewardFunction(some_unscored)]},
        {"advantage": "rloo", "kl.placement": "reward"},
    ),
    "reinforce++": (
        config.GRPO,
        {"rollout": {"samples_per_prompt": 1}, "advantage": "reinforce++"},
        {"kl.placement": "reward"},
    ),
    "gspo": (config.GRPO, SEVERAL_UPDATES, {"ratio": "sequence", "loss_average": "sequence"}),
    "truncation corrected": (
        config.PPO,
        {"rollout": {"top_k": 40, "top_p": 0.8, "temperature": 0.8}, "entropy_coef": 0.2},
        {"mask_unfinished": True},
    ),
    "gdpo and masked sequences": (
        config.GRPO,
        {
            "rewards": [config.RewardFunction(odd_share, name="a"), config.RewardFunction(length, name="b", weight=-2)],
            "rollout": {"top_k": 30},
            "truncation_correction": False,  # So that the sampler differs from the trainer.
            "unfinished_penalty": 0.7,
            "importance_floor": 0.29,
        },
        {"advantage": "gdpo", "importance_mask": "sequence"},
    ),
}


@pytest.mark.parametrize("case", tiered(CASES, quick=("clipping", "kl in the loss", "shaping")))
def test_each_option_acts_as_in_the_plain_version(zoo, tmp_path, case):
    kind, needed, options = CASES[case]
    check_options(online_config(kind, zoo, tmp_path, reference=config.Model(zoo(seed=2)), **needed), options)


@pytest.mark.slow
def test_pretraining_loss_is_on_its_own_rows(zoo, tmp_path):
    texts = write_jsonl(tmp_path / "texts.jsonl", [{"text": text} for text in phrases(7, seed=5, longest=20)])
    pretrain = config.Pretrain([config.Source(texts)], weight=0.6, batch_size=3)
    settings = online_config(config.PPO, zoo, tmp_path, pretrain=pretrain, minibatches=2, rollout={"temperature": 0.7})
    gradients, steps, _ = run_ours(settings)
    assert [len(rows) for _, _, texts in steps for rows in texts] == [3] * 4
    assert worst_distance(gradients, run_plain(settings, steps)) < TOLERANCE
    assert worst_distance(gradients, run_plain(replace(settings, pretrain=None), steps)) > 0.1
    assert 4 < steps[0][0].metrics["pretrain/loss"] < 8


def gradients_and_samples(settings):
    stage, gradients = start(settings)
    samples = stage.step(1).samples
    return stage, {role: found[0] for role, found in gradients.items()}, [line["completion_ids"] for line in samples]


@pytest.mark.parametrize("average", ["token", "sequence", pytest.param("constant", marks=EXHAUSTIVE)])
def test_microbatches_do_not_change_the_gradient(zoo, tmp_path, average):
    settings = online_config(
        config.PPO, zoo, tmp_path, loss_average=average, rollout={"max_new_tokens": 9, "samples_per_prompt": 3}
    )
    _, whole, samples = gradients_and_samples(settings)
    stage, split, split_samples = gradients_and_samples(replace(settings, microbatch_tokens=16))
    assert split_samples == samples and {1, 9} <= set(map(len, samples))
    assert sum(map(len, samples)) > 2 * stage.shape.tokens
    assert max(distance(split[role], whole[role]) for role in whole) < 1e-5


@pytest.mark.parametrize(
    ("mesh", "sizes", "parts"),
    [
        (config.Mesh(2, fsdp=2, tensor=2), {}, 4),
        pytest.param(
            config.Mesh(tensor=2),
            {"hidden_size": 24, "num_attention_heads": 3, "num_key_value_heads": 1},
            2,
            marks=pytest.mark.slow,
        ),
    ],
)
def test_meshes_split_the_state_and_do_not_change_the_gradient(zoo, tmp_path, mesh, sizes, parts):
    models = {"actor": config.Model(zoo(**sizes)), "critic": config.Critic(zoo(head="score", seed=1, **sizes))}
    settings = online_config(config.PPO, zoo, tmp_path, reference=config.Model(zoo(seed=2, **sizes)), **models)
    _, expected, samples = gradients_and_samples(settings)
    stage, found, found_samples = gradients_and_samples(replace(settings, mesh=mesh, microbatch_tokens=24))
    assert found_samples == samples
    assert max(distance(found[role], expected[role]) for role in expected) < 1e-5
    trees = [
        train_state.arrays[part]
        for train_state in stage.train_states.values()
        for part in ("weights", "mean", "variance")
    ]
    for tree in [*trees, stage.reference.model.weights]:
        matrices = [array for name, array in tree.items() if "norm" not in name and "head." not in name]
        assert len(matrices) >= 8
        assert all(shard.data.size * parts == array.size for array in matrices for shard in array.addressable_shards)


@pytest.mark.slow
def test_rematerialisation_keeps_the_gradient_and_bfloat16_stays_near_it(zoo, tmp_path):
    def gradient(**options):
        actor = config.Model(zoo(), optimizer=OPTIMIZER, **options)
        # Scripted replies have no real log-probabilities to correct by.
        stage, found = start(online_config(config.GRPO, zoo, tmp_path, actor=actor, importance_correction=False))
        if replies:
            script_replies(stage, replies)
        outcome = stage.step(1)
        replies[:] = [line["completion_ids"] for line in outcome.samples]
        assert outcome.metrics["kl/mean"] == pytest.approx(0, abs=1e-5)
        assert {str(array.dtype) for array in stage.train_states["actor"].arrays["weights"].values()} == {"float32"}
        return found["actor"][0]

    replies = []
    expected = gradient(remat=False)
    assert distance(gradient(remat=True), expected) < 1e-5
    assert 1e-4 < distance(gradient(dtype="bfloat16"), expected) < 0.05


@pytest.mark.parametrize("flat_groups", [2, 3])
def test_groups_without_advantages_leave_the_update_and_the_gradient_stays(zoo, tmp_path, flat_groups):
    def reward(completions):
        return [0.7] * 3 * flat_groups + [1.0, 0.0, 0.2] * (3 - flat_groups)

    settings = online_config(config.GRPO, zoo, tmp_path, rewards=[reward], kl=config.KL(0), steps=1)
    gradients, steps, _ = run_ours(settings)
    assert worst_distance(gradients, run_plain(settings, steps)) < TOLERANCE
    outcome = steps[0][0]
    skipped = outcome.samples[:6] if flat_groups == 2 else outcome.samples[3:]  # If all are flat, the first stays.
    assert outcome.metrics["perf/skipped_tokens"] == sum(len(line["completion_ids"]) for line in skipped)
    assert outcome.metrics["actor/entropy"] > 0 and outcome.metrics["sampler/logprob_gap_max"] < 1e-4


@pytest.mark.parametrize(
    "options", [{"kl": config.KL(0.1)}, {"entropy_coef": 0.1}, {"policy_loss": lambda inputs: -inputs.logprobs}]
)
def test_flat_groups_stay_where_another_loss_needs_them(zoo, tmp_path, options):
    options = {"rewards": [lambda completions: [1.0] * len(completions)], "kl": config.KL(0), "steps": 1} | options
    assert run_ours(online_config(config.GRPO, zoo, tmp_path, **options))[1][0][0].metrics["perf/skipped_tokens"] == 0
