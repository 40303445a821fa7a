import pytest

import jaxrlhf
from jaxrlhf import config
from jaxrlhf.tracking.warnings import Watch, standing_warnings
from tests.harness import odd_share, offline_config, online_config
from tests.tiny import read_jsonl

HEALTHY = {
    "kl/mean": 4.0,
    "completion/length": 20,
    "completion/finished": 0.9,
    "actor/entropy": 2.0,
    "groups/no_signal": 0.2,
}


def warnings_for(lines):
    watch = Watch()
    return [warning for line in lines for warning in watch.add(HEALTHY | line)]


@pytest.mark.parametrize(
    ("sign", "words"),
    [
        ({"kl/mean": 25.0}, "KL is running away"),
        ({"kl/mean": -0.5}, "KL stays negative"),
        ({"actor/entropy": 0.1}, "Entropy has collapsed from 2.00 to 0.10"),
        ({"completion/finished": 0.2}, "(80%) are cut off"),
        ({"groups/no_signal": 0.75}, "(75%) all completions get the same reward"),
    ],
)
def test_a_lasting_sign_warns_once_and_a_passing_one_never(sign, words):
    [warning] = warnings_for([{}] * 5 + [sign] * 20)
    assert words in warning
    assert not warnings_for([{}] * 5 + [sign] * 2 + [{}] * 5)


def test_a_source_gets_its_own_warnings_by_the_steps_that_drew_from_it():
    sound = {
        "source/a/episodes": 8,
        "source/a/reward": 1,
        "source/a/completion/finished": 1,
        "source/a/reward/right": 1,
    }
    rare = {"episodes": 2, "reward": 1, "completion/finished": 0, "groups/no_signal": 1, "reward/right": None}
    rare |= {"reward/tidy": 1, "reward/tidy/part": None, "reward/agent": None}
    steps = [sound | {f"source/b/{name}": value for name, value in rare.items()}, sound | {"source/b/episodes": 0}]
    assert not warnings_for(steps * 4)
    cut, flat, silent = warnings_for(steps * 9)
    assert cut.startswith("In the source 'b': Most completions (100%) are cut off")
    assert flat.startswith("In the source 'b': In most groups (100%)")
    assert silent.startswith("In the source 'b': The reward right has given no score in 5 steps")


def test_the_limit_that_cut_episodes_off_is_named():
    def episodes(out_of_turns):
        ended = {"max_new_tokens": 0, "max_turns": out_of_turns, "max_episode_tokens": 0.1}
        line = {f"episode/ended_by_{limit}": share for limit, share in ended.items()}
        return [line | {"episode/turns": 8, "completion/finished": 0.2}] * 5

    [warning] = warnings_for(episodes(0.7))
    assert "70% by rollout.max_turns, 10% by rollout.max_episode_tokens" in warning and "max_new_tokens" not in warning
    assert not warnings_for(episodes(0.3))  # The other unfinished ones have failed.


@pytest.mark.parametrize("kls", [range(90, 30, -3), [4, 4, 4, 4, 4, 90, 80, 70, 60, 50, 40], [40, 42, 39, 41] * 4])
def test_kl_that_is_high_but_does_not_rise_is_not_running_away(kls):
    assert not warnings_for([{"kl/mean": kl} for kl in kls])


def test_only_what_still_holds_is_repeated_at_the_end():
    lines = [HEALTHY] * 5 + [HEALTHY | {"kl/mean": 25.0, "completion/finished": 0.1}] * 5
    [warning] = standing_warnings(lines + [HEALTHY | {"kl/mean": kl} for kl in range(30, 20, -1)])
    assert warning.startswith("KL is 23.0 nats per completion")
    assert not standing_warnings(lines + [HEALTHY] * 5)


@pytest.mark.parametrize(
    ("losses", "words"),
    [
        ([3.0, 10.8, 10.8], "a uniform guess has 10.80"),
        ([10.9] * 10, "a uniform guess has 10.80"),
        ([3.0] + [7.5] * 5, "risen from 3.00 to 7.50"),
        ([3.0, 2.9, 11.0, 2.8, 2.7, 2.6], None),
        ([11.5 - 0.1 * step for step in range(20)], None),
    ],
)
def test_a_loss_that_has_diverged_is_told_from_a_spike_and_from_a_model_that_starts_at_random(losses, words):
    found = standing_warnings({"loss": loss, "uniform_loss": 10.8} for loss in losses)
    assert [words in warning for warning in found] == ([True] if words else [])


def test_rewards_that_normalisation_has_flattened_are_reported():
    [warning] = warnings_for([{"reward/std": 0.4, "normalization/std": 1e28}] * 5)
    assert "divides them by 1e+28" in warning


@pytest.mark.usefixtures("few_devices")
def test_diverged_sft_ends_with_a_warning(zoo, tmp_path, log_lines):
    model = config.Model(zoo(), optimizer=config.Optimizer(10.0))
    jaxrlhf.run(offline_config(config.SFT, zoo, tmp_path, model=model, steps=8))
    assert log_lines[-1].startswith("This still applies at the last step: The loss") and "diverged" in log_lines[-1]


@pytest.mark.usefixtures("few_devices")
def test_one_huge_reward_leaves_normalisation_working(zoo, tmp_path, log_lines):
    huge = iter([[], [1e30]])

    def reward(completion_ids):
        return [*next(huge, []), *odd_share(completion_ids)][: len(completion_ids)]

    options = {"rewards": [config.RewardFunction(reward)], "normalize_rewards": True, "kl": config.KL(0)}
    jaxrlhf.run(online_config(config.GRPO, zoo, tmp_path, steps=3, **options))
    lines = read_jsonl(tmp_path / "run/metrics.jsonl")
    assert [line["normalization/outliers"] for line in lines] == [0, 1, 0]
    assert all(line["normalization/std"] < 2 and line["actor/grad_norm"] > 0.01 for line in lines)
    assert any("a million times" in line for line in log_lines)
