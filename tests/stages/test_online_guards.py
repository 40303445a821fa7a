"""Ways in which an online run could go wrong without a word."""

import json
import threading
from pathlib import Path

import jax
import numpy as np
import pytest
import torch

import jaxrlhf
from jaxrlhf import RunError, UserError, config
from jaxrlhf.runtime.context import Context
from jaxrlhf.training.loop import make_trainer
from tests.harness import (
    OPTIMIZER,
    by_hub_name,
    distance,
    odd_share,
    online_config,
    script_replies,
    start,
    torch_logits,
)
from tests.stages.plain_torch import PlainOnline, scores_of
from tests.tiny import BOS, END, PAD, VOCAB, edited_copy, load_torch, make_tokenizer, read_jsonl, write_jsonl

pytestmark = pytest.mark.usefixtures("few_devices")


def describe(settings):
    return make_trainer(settings, Context.on_devices())


def test_the_sampled_ids_are_trained_on_with_their_terminator_even_where_it_is_the_pad_id(zoo, tmp_path):
    options = {"tokenizer": {"pad": "<|end|>"}, "pad_token_id": END}
    turns = [{"role": role, "content": "good cat"} for role in ("user", "assistant", "user")]
    settings = online_config(
        config.PPO,
        zoo,
        tmp_path,
        actor=config.Model(zoo(**options), optimizer=OPTIMIZER),
        critic=config.Critic(zoo(head="score", seed=1, **options), optimizer=OPTIMIZER),
        data=[config.Source(write_jsonl(tmp_path / "chat.jsonl", [{"messages": turns}]))],
        rollout={"prompts_per_step": 3, "stop_token_ids": None, "top_k": 50},
        truncation_correction=False,  # So that the scripted log-probabilities are not taken for the actor's.
    )
    tokenizer = make_tokenizer()
    spelt = tokenizer.convert_tokens_to_ids(["c", "a", "t", "ä"])  # The last is the first byte of a Chinese character.
    assert tokenizer.encode(tokenizer.decode(spelt), add_special_tokens=False) != spelt
    stage, gradients = start(settings)
    script_replies(stage, replies := [spelt, [END], [*spelt[:2], END]])
    lines = stage.step(1).samples
    assert [line["completion_ids"] for line in lines] == replies
    assert [line["completion"] for line in lines] == ["cat\ufffd", "", "ca"]
    assert lines[0]["prompt_ids"] == tokenizer.apply_chat_template(turns, add_generation_prompt=True)["input_ids"]
    assert lines[0]["prompt_ids"].count(END) == 3 and lines[0]["prompt_ids"].count(BOS) == 1
    (plain := PlainOnline(settings)).step(1, lines, [range(3)])
    assert distance(gradients["actor"][0], plain.actor.gradients[0]) < 1e-4
    assert distance(gradients["critic"][0], plain.critic.gradients[0]) < 1e-4


def test_generation_settings_and_dropout_are_ignored_so_that_an_unmoved_actor_has_ratio_1(zoo, tmp_path):
    folder = Path(edited_copy(zoo("gpt2"), tmp_path / "m", resid_pdrop=0.5, attn_pdrop=0.5))
    (folder / "generation_config.json").write_text(
        json.dumps({"do_sample": True, "top_k": 1, "repetition_penalty": 5.0})
    )
    actor = config.Model(folder, optimizer=config.Optimizer(0))
    settings = online_config(
        config.GRPO, zoo, tmp_path, actor=actor, update_epochs=2, minibatches=4, rollout={"temperature": 0.5}
    )
    stage, _ = start(settings)
    ratios, train = [], stage.actor.forward_backward

    def noting(batch, advantages, weights, objective, **inputs):
        found = train(batch, advantages, weights, objective, **inputs)
        ratios.extend(np.exp(found.logprobs - inputs["old_logprobs"])[weights > 0])
        return found

    stage.actor.forward_backward = noting
    outcome = stage.step(1)
    np.testing.assert_allclose(ratios, 1, atol=1e-5)
    assert outcome.metrics["actor/clip_fraction"] == 0 and outcome.metrics["actor/updates"] == 8
    assert abs(outcome.metrics["kl/mean"]) < 1e-5 and outcome.metrics["sampler/logprob_gap"] < 1e-5
    assert len({line["completion_ids"][0] for line in outcome.samples}) > 3


@pytest.mark.slow
def test_spare_embedding_rows_can_be_sampled_and_are_trained_like_any_other(zoo, tmp_path):
    rewards = [
        config.RewardModel(zoo(head="score")),
        config.RewardFunction(lambda completions: list(map(len, completions))),
    ]
    actor = config.Model(zoo(vocab_size=3 * VOCAB))
    jaxrlhf.run(online_config(config.PPO, zoo, tmp_path, actor=actor, rewards=rewards, steps=1))
    lines, [metrics] = (read_jsonl(tmp_path / "run" / name) for name in ("rollouts/step_000001.jsonl", "metrics.jsonl"))
    assert sum(token >= VOCAB for line in lines for token in line["completion_ids"]) > 5
    assert metrics["sampler/logprob_gap_max"] < 1e-5 and metrics["skipped_updates"] == 0


@pytest.mark.slow
def test_a_token_past_the_embedding_is_refused_or_gets_a_row_in_every_model_and_the_export(zoo, tmp_path):
    folder = zoo(tokenizer={"pad": "[PAD]"})
    data = [config.Source(write_jsonl(tmp_path / "padded.jsonl", [{"text": "a [PAD] cat"}]))]
    with pytest.raises(UserError, match=rf"'\[PAD\]' has id {VOCAB}.*only {VOCAB} .* {VOCAB + 1} tokens"):
        describe(
            online_config(config.PPO, zoo, tmp_path, actor=config.Model(folder), critic=config.Critic(), data=data)
        )
    actor = config.Model(folder, resize_embeddings=True)
    settings = online_config(config.PPO, zoo, tmp_path, actor=actor, critic=config.Critic(), data=data, steps=1)
    stage = describe(settings)
    for model in (stage.actor.model, stage.critic.model, stage.reference.model):
        assert model.network.shapes["embedding.weight"].shape[0] == VOCAB + 1
    exported = load_torch(jaxrlhf.run(settings))
    assert torch_logits(exported, [VOCAB]).shape == (1, VOCAB + 1)


def test_long_prompts_are_dropped_whole_and_a_reply_must_fit_the_positions(zoo, tmp_path, log_lines):
    data = [config.Source(write_jsonl(tmp_path / "long.jsonl", [{"prompt": "cat"}, {"prompt": "cat " * 40}]))]
    [[prompt]] = describe(online_config(config.PPO, zoo, tmp_path, data=data)).data.train
    assert make_tokenizer().decode(prompt.ids).endswith("<|turn|>assistant\n")
    assert any("dropped 1: over 32 tokens" in line for line in log_lines)
    with pytest.raises(UserError, match=r"max_new_tokens \(250\).*only 256 positions"):
        describe(online_config(config.PPO, zoo, tmp_path, data=data, rollout={"max_new_tokens": 250}))


def test_rewards_stay_fractional_and_are_summed_by_weight_while_the_models_run(zoo, tmp_path):
    reference_has_run = threading.Event()

    def first(prompts):
        assert reference_has_run.wait(60)
        return np.array([0.7, 1.9, -0.4])

    async def second(prompts):
        return [1, None, True]

    rewards = [config.RewardFunction(first), config.RewardFunction(second, weight=-0.25)]
    stage, _ = start(online_config(config.PPO, zoo, tmp_path, rewards=rewards, rollout={"prompts_per_step": 3}))
    read, learn, seen = stage.reference.logprobs, stage.critic.forward_backward, []
    stage.reference.logprobs = lambda batch: (read(batch), reference_has_run.set())[0]
    stage.critic.forward_backward = lambda batch, *a, **k: seen.append(batch.sums(a[0])) or learn(batch, *a, **k)
    outcome = stage.step(1)
    assert [line["reward"] for line in outcome.samples] == pytest.approx([0.45, 1.9, -0.65])
    np.testing.assert_allclose(seen[0], [0.45, 1.9, -0.65], atol=1e-5)
    assert [outcome.metrics[f"reward/{name}"] for name in ("first", "second", "mean")] == pytest.approx(
        [2.2 / 3, 1, 1.7 / 3]
    )


def test_a_reward_model_reads_text_in_its_own_vocabulary_but_a_critic_must_have_the_actors(zoo, tmp_path):
    other = zoo(
        head="score",
        tokenizer={"words": ("une", "autre", "langue", "entièrement", "différente", "vraiment", "toujours")},
    )
    stage, _ = start(online_config(config.GRPO, zoo, tmp_path, rewards=[config.RewardModel(other)], kl=config.KL(0)))
    assert stage.reference is None and len(stage.frozen_models) == 1
    tokenizer, judge = stage.frozen_models[0].folder.tokenizer.hf, load_torch(other, "score")
    for line in stage.step(1).samples:
        ids = tokenizer.encode(line["prompt"] + line["completion"])
        assert line["reward"] == pytest.approx(torch_logits(judge, ids)[0], abs=1e-4)
    for role, model in (("critic", config.Critic(other)), ("reference", config.Model(other))):
        with pytest.raises(UserError, match=f"The {role} .* same vocabulary"):
            describe(online_config(config.PPO, zoo, tmp_path, **{role: model}))


def state_of(stage):
    return jax.tree.map(np.array, {role: train_state.arrays for role, train_state in stage.train_states.items()})


def test_equal_rewards_and_unscored_steps_change_nothing(zoo, tmp_path):
    scores = [[0.1] * 9, [None] * 9]
    rewards = [config.RewardFunction(lambda prompts: scores.pop(0))]
    stage, gradients = start(online_config(config.GRPO, zoo, tmp_path, rewards=rewards, kl=config.KL(0)))
    assert stage.step(1).metrics["groups/no_signal"] == 1
    assert not any(array.any() for array in gradients["actor"][0].values())
    before = state_of(stage)
    assert stage.step(2).metrics["reward/unscored"] == 9
    jax.tree.map(np.testing.assert_array_equal, state_of(stage), before)


@pytest.mark.filterwarnings("ignore::RuntimeWarning")
@pytest.mark.slow
def test_a_step_that_is_not_finite_changes_nothing_is_counted_and_ends_the_run_if_it_repeats(zoo, tmp_path):
    rewards = [config.RewardFunction(lambda prompts: [1e39, 0, 1, 2, 3])]  # Beyond float32.
    settings = online_config(config.PPO, zoo, tmp_path, rewards=rewards, steps=9, kl=config.KL(target=1))
    stage, _ = start(settings)
    before = state_of(stage)
    stage.step(1)
    jax.tree.map(np.testing.assert_array_equal, state_of(stage), before)
    assert stage.counters["kl_factor"] == 1 and stage.counters["reward_moments"] == [0, 0, 0]
    with pytest.raises(RunError, match="3 steps in a row were not finite"):
        jaxrlhf.run(settings)
    assert [line["skipped_updates"] for line in read_jsonl(tmp_path / "run/metrics.jsonl")] == [2, 2, 2]
    assert not list(tmp_path.glob("run/checkpoints/*"))  # Weights that may be ruined must displace no sound ones.


def test_the_adaptive_kl_coefficient_waits_for_the_critics_warm_up(zoo, tmp_path):
    kl = config.KL(0.1, target=1, horizon=10)
    stage, _ = start(online_config(config.PPO, zoo, tmp_path, steps=4, critic_warmup_steps=2, kl=kl))
    coefficients = [stage.step(step).metrics["kl/coef"] for step in range(1, 5)]
    # Step 3's five samples still have no KL, which takes 20% x 5 / 10 off.
    assert coefficients == pytest.approx([0.1, 0.1, 0.1, 0.09])


def test_tiny_updates_add_up_on_a_bfloat16_checkpoint(zoo, tmp_path):
    model = load_torch(zoo()).to(torch.bfloat16)
    model.model.norm.weight.data.fill_(1)
    model.save_pretrained(tmp_path / "m"), make_tokenizer().save_pretrained(tmp_path / "m")
    actor = config.Model(tmp_path / "m", dtype="bfloat16", optimizer=config.Optimizer(1e-6))
    train_state = start(online_config(config.GRPO, zoo, tmp_path, actor=actor, steps=100))[0].train_states["actor"]
    for step in range(1, 101):
        train_state.update({name: np.ones(shape.shape) for name, shape in train_state.shapes["weights"].items()}, step)
    np.testing.assert_allclose(1 - np.array(train_state.model.weights["norm.weight"]), 1e-4, rtol=0.05)


def test_the_update_donates_its_state_and_the_actor_waits_out_the_warm_up(zoo, tmp_path):
    stage, _ = start(online_config(config.PPO, zoo, tmp_path, critic_warmup_steps=1))
    actor, critic = (jax.tree.leaves(stage.train_states[role].arrays) for role in ("actor", "critic"))
    assert "actor/loss" not in stage.step(1).metrics
    assert all(array.is_deleted() for array in critic) and not any(array.is_deleted() for array in actor)
    assert abs(stage.step(2).metrics["kl/mean"]) < 1e-5
    assert all(array.is_deleted() for array in actor)


def test_a_critic_of_the_first_layers_never_reads_the_rest(zoo, tmp_path, monkeypatch):
    from jaxrlhf.hf import tensors

    critic = config.Critic(zoo("gemma3", "score"), num_layers=1)
    stage = describe(online_config(config.PPO, zoo, tmp_path, critic=critic, update_epochs=2))
    read, read_file = [], tensors.ocp.load
    monkeypatch.setattr(tensors.ocp, "load", lambda file, wanted: read.extend(wanted) or read_file(file, wanted))
    stage.critic.train_state.load(0, None)
    assert any(".layers.0." in name for name in read) and not any(".layers.1." in name for name in read)
    stage.actor.model.load(), stage.reference.model.load()
    batch, _ = stage.collector.collect(1, stage.counters)
    found = stage.critic.estimate(batch, np.zeros(batch.size))
    theirs, episode = load_torch(critic.path, "score"), batch.episodes[0]
    theirs.model.layers = theirs.model.layers[:1]
    expected = scores_of(theirs, episode.prompt_ids + episode.completion_ids)[len(episode.prompt_ids) - 1 : -1]
    np.testing.assert_allclose(batch.split(found.values)[0], expected.detach(), atol=1e-4)


@pytest.mark.slow
def test_the_gated_head_matches_pytorch_and_all_of_it_learns(zoo, tmp_path):
    critic = config.Critic(head="mlp", optimizer=OPTIMIZER)
    settings = online_config(config.PPO, zoo, tmp_path, critic=critic)
    stage, gradients = start(settings)
    stage.step(1), stage.step(2)
    assert all(gradients["critic"][1][name].any() for name in ("head.gate.weight", "head.up.weight", "score.weight"))
    model = stage.critic.model
    weights = {name: torch.tensor(array) for name, array in by_hub_name(model, model.weights).items()}
    x = torch.randn(3, 32)
    gated = torch.nn.functional.silu(x @ weights["head.gate.weight"].T) * (x @ weights["head.up.weight"].T)
    np.testing.assert_allclose(
        model.network.bind(model.weights).head(x.numpy()), gated @ weights["score.weight"].T, atol=1e-6
    )


@pytest.mark.parametrize(("rounds", "drawn", "with_signal"), [(0, 1, 1), (1, 2, 2), (9, 3, 3)])
def test_groups_without_signal_are_resampled_a_bounded_number_of_times(zoo, tmp_path, rounds, drawn, with_signal):
    rewards = [config.RewardFunction(lambda prompts: [1, 1, 1, 0, 0, 1, 0, None, 0])]
    stage, _ = start(
        online_config(config.GRPO, zoo, tmp_path, rewards=rewards, resample_rounds=rounds, kl=config.KL(0))
    )
    outcome = stage.step(1)
    groups = [outcome.samples[start : start + 3] for start in (0, 3, 6)]
    assert outcome.metrics["groups/rounds"] == drawn and stage.counters["prompts"] == 3 * drawn
    assert sum([line["reward"] for line in group] == [0, 0, 1] for group in groups) == with_signal
    assert [len({line["prompt"] for line in group}) for group in groups] == [1, 1, 1]
    assert len({group[0]["prompt"] for group in groups}) == 3
    assert outcome.metrics["reward/mean"] == 0.5


@pytest.mark.slow
def test_each_source_brings_its_share_its_system_prompt_and_its_reward_prompt(zoo, tmp_path):
    def source(name, **options):
        return config.Source(write_jsonl(tmp_path / f"{name}.jsonl", [{"prompt": name, name: 1}]), **options)

    seen = []
    data = [
        source("cat", weight=3, system_prompt="good"),
        source("dog", system_prompt="good", reward_prompt="bad bird"),
    ]
    noting = config.RewardFunction(
        lambda cat, dog, completion_ids: seen.extend(zip(cat, dog, strict=True)) or odd_share(completion_ids)
    )
    rewards = [config.RewardModel(judge := zoo(head="score", seed=3)), noting]
    stage, _ = start(
        online_config(config.PPO, zoo, tmp_path, data=data, rewards=rewards, rollout={"prompts_per_step": 4})
    )
    lines, tokenizer, theirs = stage.step(1).samples, make_tokenizer(), load_torch(judge, "score")
    assert sorted(line["prompt"] for line in lines) == ["cat", "cat", "cat", "dog"]
    assert seen == [(1, None) if line["prompt"] == "cat" else (None, 1) for line in lines]
    for line in lines:
        assert tokenizer.decode(line["prompt_ids"]).startswith("<s><|turn|>system\ngood<|end|>")
        contents = {"system": "good" if line["prompt"] == "cat" else "bad bird", "user": line["prompt"]}
        contents["assistant"] = line["completion"].lstrip(" ")
        ids = tokenizer.apply_chat_template([{"role": role, "content": text} for role, text in contents.items()])[
            "input_ids"
        ]
        assert ids[-1] != PAD and line["rewards"]["model"] == pytest.approx(torch_logits(theirs, ids)[0], abs=1e-4)


def test_evaluation_repeats_its_samples_or_takes_the_likeliest_tokens(zoo, tmp_path):
    held_out = [config.Source(write_jsonl(tmp_path / "held_out.jsonl", [{"text": text} for text in ("cat", "dog")]))]
    for greedy in (False, True):
        stage, _ = start(
            online_config(config.GRPO, zoo, tmp_path, eval_data=held_out, eval_greedy=greedy, kl=config.KL(0))
        )
        lines = stage.evaluate(0).samples
        assert [line["prompt"] for line in lines] == ["cat", "dog"] and lines == stage.evaluate(0).samples
        likeliest = [torch_logits(load_torch(zoo()), line["prompt_ids"])[-1].argmax() for line in lines]
        assert ([line["completion_ids"][0] for line in lines] == likeliest) == greedy


@pytest.mark.parametrize("mixing", ["batch", "stream"])
def test_sources_keep_their_shares_in_each_batch_or_only_over_the_stream(zoo, tmp_path, mixing):
    data = [config.Source(write_jsonl(tmp_path / f"{name}.jsonl", [{"text": name}])) for name in ("cat", "dog")]
    stream = describe(online_config(config.GRPO, zoo, tmp_path, data=data, mixing=mixing)).collector.stream
    cats = [sum(prompt.content == "cat" for prompt in stream.take(4 * step, 4)) for step in range(100)]
    assert (set(cats) == {2}) == (mixing == "batch") and np.mean(cats) == pytest.approx(2, abs=0.3)


def test_the_actors_schedule_begins_after_the_critics_warm_up(zoo, tmp_path):
    actor = config.Model(zoo(), optimizer=config.Optimizer(1e-3, warmup_steps=2, schedule="linear"))
    stage, _ = start(online_config(config.PPO, zoo, tmp_path, actor=actor, critic_warmup_steps=1, steps=5))
    stage.step(1)
    before = np.array(stage.actor.model.weights["norm.weight"])
    rates = [stage.step(2).metrics["actor/learning_rate"]]
    # Adam's first step moves a weight by the rate itself.
    np.testing.assert_allclose(np.abs(stage.actor.model.weights["norm.weight"] - before), 5e-4, rtol=1e-2)
    rates += [stage.step(step).metrics["actor/learning_rate"] for step in (3, 4, 5)]
    assert rates == pytest.approx([5e-4, 1e-3, 1e-3, 5e-4])


def test_a_run_in_which_mask_unfinished_leaves_nothing_says_so_and_stops(zoo, tmp_path, log_lines):
    settings = online_config(config.GRPO, zoo, tmp_path, mask_unfinished=True, rollout={"stop_token_ids": []})
    with pytest.raises(RunError, match="No sample has finished in steps 1 to 2"):
        jaxrlhf.run(settings)
    assert any("mask_unfinished left nothing to train on" in line for line in log_lines)


@pytest.mark.parametrize(("steps", "last"), [(3, 3), pytest.param(100, 10, marks=pytest.mark.slow)])
@pytest.mark.slow
def test_a_source_that_never_gets_a_score_stops_the_run(zoo, tmp_path, steps, last):
    def correct(answer):
        return [None if each is None else 1.0 for each in answer]

    data = [
        config.Source([{"prompt": "cat", "answer": 1}], label="sound"),
        config.Source([{"prompt": "dog", "solution": 1}], label="misnamed"),
    ]
    options = {"data": data, "rewards": correct, "steps": steps, "kl": config.KL(0), "rollout": {"prompts_per_step": 2}}
    stage, _ = start(online_config(config.GRPO, zoo, tmp_path, **options))
    for step in range(1, last):
        assert stage.step(step).metrics["reward/unscored"] == 3
    with pytest.raises(RunError, match=r"source 'misnamed' .* reward correct .* it has solution"):
        stage.step(last)


def test_neither_a_rare_source_without_a_score_nor_one_that_is_all_held_out_ends_a_run(zoo, tmp_path, log_lines):
    def correct(answer):
        return [None if each is None else 1.0 for each in answer]

    data = [
        config.Source([{"prompt": "cat", "answer": 1}], weight=5),
        config.Source([{"prompt": "dog"}], label="rare"),
        config.Source([{"prompt": "bird"}]),
    ]
    options = {"data": data, "rewards": correct, "kl": config.KL(0), "rollout": {"prompts_per_step": 2}}
    options |= {"eval_data": [{"prompt": "bird"}], "steps": None, "epochs": 3}
    stage, _ = start(online_config(config.GRPO, zoo, tmp_path, **options))
    assert stage.steps == 3
    assert sum(stage.step(step).metrics["reward/unscored"] for step in (1, 2, 3)) == 3
    assert "source 'rare' was scored in the 1 step(s)" in log_lines[-1]
