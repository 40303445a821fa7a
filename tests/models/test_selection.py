"""Qwen4's attention, in which a token selects a few groups of keys. test_families.py has the usual comparisons."""

import jax.numpy as jnp
import numpy as np
import pytest
import torch

import jaxrlhf
from jaxrlhf import config
from jaxrlhf.batching.packing import consecutive
from jaxrlhf.batching.sequences import TokenSequence
from jaxrlhf.models.architecture import Selection
from jaxrlhf.models.mixers.selection import best_groups
from tests.harness import forward, load, online_config, start
from tests.models.comparisons import branching_pairs, tensors_of
from tests.rollout.helpers import make
from tests.stages.plain_torch import PlainOnline, policy_of
from tests.tiny import VOCAB, edited_copy, load_torch

pytestmark = pytest.mark.usefixtures("few_devices")


def our_logprobs(folder, pairs):
    def read(model, batch):
        return {"logprobs": model.logprobs(batch).logprobs}

    sequences = [TokenSequence.completing(*pair) for pair in pairs]
    return forward(*load(folder), sequences, read, consecutive(len(pairs), 5))["logprobs"]


def their_logprobs(folder, pairs):
    theirs = load_torch(folder)
    return torch.cat([policy_of(theirs, *pair)[0] for pair in pairs]).detach().numpy()


def sampled(folder, prompts, **options):
    """Five replies to each prompt, and their log-probabilities."""
    prompts = [prompt for prompt in prompts for _ in range(5)]
    sizes = {"samples": len(prompts), "samples_per_prompt": 5, "longest": max(map(len, prompts))}
    replies = make(folder, [], **sizes | options)[1](prompts, 0)
    pairs = [(prompt, reply.ids) for prompt, reply in zip(prompts, replies, strict=True)]
    return pairs, np.concatenate([reply.logprobs for reply in replies])


def test_only_complete_groups_compete_and_the_earlier_wins_a_tie():
    scores = jnp.array([[0.0, 0.0, 1.0, 0.0, 5.0]] * 4)
    chosen = best_groups(Selection(group=4, kept=2, heads=1, head_dim=1), scores, jnp.array([2, 3, 18, 19]))
    assert chosen.tolist() == [[1, 1, 0], [0, 2, 1], [2, 0, 4], [4, 2, 5]]


def test_branches_and_samples_select_as_each_sequence_would_alone(zoo, tmp_path):
    """The prompts share more than a page, and part within a group, as do the replies."""
    prompts = [prompt for prompt, _ in branching_pairs()[::5]]
    pairs, logprobs = sampled(zoo("qwen4"), prompts, max_new_tokens=8)
    expected = their_logprobs(zoo("qwen4"), pairs)
    np.testing.assert_allclose(logprobs, expected, atol=1e-4)
    np.testing.assert_allclose(our_logprobs(zoo("qwen4"), pairs), expected, atol=1e-4)
    seeing_all = their_logprobs(edited_copy(zoo("qwen4"), tmp_path / "m", indexer_budget=300), pairs[:5])
    assert np.abs(seeing_all - expected[:40]).mean() > 0.01


@pytest.mark.slow
@pytest.mark.exhaustive
@pytest.mark.parametrize(
    "settings",
    [
        {"indexer_budget": 300},  # All are selected, so the usual kernels serve.
        {"indexer_compress_ratio": 1},
        {"layer_types": ["full_attention"] * 2},
    ],
    ids=str,
)
def test_other_settings(zoo, settings):
    folder = zoo("qwen4", **settings)
    pairs, logprobs = sampled(folder, [branching_pairs()[0][0], [7]])
    expected = their_logprobs(folder, pairs)
    np.testing.assert_allclose(logprobs, expected, atol=1e-4)
    np.testing.assert_allclose(our_logprobs(folder, pairs), expected, atol=1e-4)


@pytest.mark.slow
@pytest.mark.exhaustive
def test_sampler_and_trainer_agree_where_scores_tie(zoo):
    """With one head, half of the scores are 0. Transformers leaves their order open."""
    folder = zoo("qwen4", indexer_n_heads=1, indexer_budget=30)
    pairs, logprobs = sampled(folder, [np.random.default_rng(0).integers(VOCAB, size=34).tolist()], max_new_tokens=20)
    np.testing.assert_allclose(our_logprobs(folder, pairs), logprobs, atol=1e-4)


@pytest.mark.slow
@pytest.mark.exhaustive
def test_ppo_with_qwen4_in_every_role_trains_all_but_the_indexer(zoo, tmp_path):
    optimizer, judge = config.Optimizer(1e-2, weight_decay=0.1), zoo("qwen4", "score")
    models = {"actor": config.Model(zoo("qwen4"), optimizer=optimizer), "rewards": [config.RewardModel(judge)]}
    models["critic"] = config.Critic(judge, optimizer=optimizer)
    after = tensors_of(jaxrlhf.run(online_config(config.PPO, zoo, tmp_path, **models)))
    first, second = jaxrlhf.read_metrics(tmp_path / "run")
    assert abs(first["kl/mean"]) < 1e-4 < abs(second["kl/mean"]) and second["sampler/logprob_gap_max"] < 1e-4
    for name, before in tensors_of(zoo("qwen4")).items():
        assert torch.equal(after[name], before) == (".indexer." in name), name


@pytest.mark.slow
@pytest.mark.exhaustive
def test_qwen4_teaches_another_family(zoo, tmp_path):
    settings = online_config(config.Distill, zoo, tmp_path, teacher=zoo("qwen4"), rewards=[])
    outcome = start(settings)[0].step(1)
    expected = torch.cat([PlainOnline(settings).teacher_kl(line) for line in outcome.samples]).mean().item()
    assert outcome.metrics["teacher/kl"] == pytest.approx(expected, rel=1e-4)
