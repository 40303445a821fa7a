import dataclasses
import re

import jax
import jax.numpy as jnp
import numpy as np
import pytest
import torch
import transformers

from jaxrlhf import UserError, config
from jaxrlhf.batching.lengths import Lengths
from jaxrlhf.engines.jax.decoding import draw
from jaxrlhf.engines.jax.sizing import size_sampler
from jaxrlhf.models.logprobs import Settings, Unembedding, chunked_logprobs, scaled_logits
from jaxrlhf.models.truncation import truncate
from jaxrlhf.runtime.mesh import bytes_per_device
from jaxrlhf.runtime.platform import PLAIN_GPU
from tests.harness import load, torch_logits
from tests.rollout.helpers import STOPS, make
from tests.tiny import VOCAB, load_torch

pytestmark = pytest.mark.usefixtures("few_devices")
PROMPTS = [
    np.random.default_rng(size).integers(VOCAB, size=size).tolist() for size in (5, 1, 17, 9, 2) for _ in range(2)
]


def test_draws_follow_the_distribution():
    logits = jnp.array([0.0, 1, -jnp.inf, 2, -1, -jnp.inf, -jnp.inf, -jnp.inf, 0.5, 1.5, -3])
    keys = jax.random.split(jax.random.key(0), 40_000)
    tokens, logprobs = jax.jit(jax.vmap(draw, (None, 0, None)))(logits, keys, False)
    expected = torch.tensor(logits.tolist()).softmax(0).numpy()
    error = np.sqrt(expected * (1 - expected) / len(keys))
    assert (np.abs(np.bincount(tokens, minlength=11) / len(keys) - expected) <= 4 * error).all()
    np.testing.assert_allclose(np.exp(logprobs), expected[np.asarray(tokens)], rtol=1e-5)


def test_sampler_and_trainer_both_apply_the_temperature():
    hidden, weight = jnp.ones((1, 1, 1)), jnp.array([[0.0], [1.0]])
    sampled = draw(scaled_logits(hidden, weight, 0.5, None)[0, 0], jax.random.key(0), True)[1]
    one = jnp.ones((1, 1), int)
    trained = chunked_logprobs(Unembedding(hidden, weight), one, one > 0, Settings(0.5, None, 8)).logprobs[0, 0]
    np.testing.assert_allclose(np.exp([sampled, trained]), 0.881, atol=5e-4)


@pytest.mark.parametrize(("top_k", "top_p"), [(5, None), (None, 0.7), (8, 0.6), (500, 1.0), (None, 1e-6)])
def test_truncation_matches_transformers(top_k, top_p):
    logits = np.random.default_rng(0).normal(size=(6, 50)).astype("f4")
    expected = transformers.TopKLogitsWarper(top_k or 50)(None, torch.tensor(logits))
    expected = transformers.TopPLogitsWarper(top_p or 1.0)(None, expected)
    np.testing.assert_array_equal(truncate(logits, top_k, top_p), expected)


def test_top_p_sorts_nothing_and_keeps_ties_on_a_real_size_of_vocabulary():
    logits = 4 * np.random.default_rng(0).normal(size=(8, 150_000)).astype("f4") + np.float32([[0], [-90]] * 4)
    expected = transformers.TopPLogitsWarper(0.9)(None, torch.tensor(logits).double()).isfinite()
    np.testing.assert_array_equal(np.isfinite(truncate(logits, None, 0.9)), expected)
    assert not re.search(r"\b(sort|top_k)\[", str(jax.make_jaxpr(lambda x: truncate(x, None, 0.9))(logits)))
    tied = np.float32([1, 0, -np.inf, 0, -1])
    assert np.isfinite(truncate(tied, None, 0.6)).tolist() == [True, True, False, True, False]


def test_replies_end_at_any_stop_id_and_carry_the_logprobs_they_were_drawn_with(zoo):
    replies = make(zoo(), temperature=0.7, top_k=60, top_p=0.9)[1](PROMPTS, 0)
    theirs = load_torch(zoo())
    for prompt, reply in zip(PROMPTS, replies, strict=True):
        assert not set(reply.ids[:-1]) & set(STOPS)
        assert reply.stop_reason == ("stop" if reply.ids[-1] in STOPS else "length")
        assert reply.stop_reason == "stop" or len(reply.ids) == 10
        logits = torch.tensor(torch_logits(theirs, prompt + reply.ids)[len(prompt) - 1 : -1]) / 0.7
        logits = transformers.TopPLogitsWarper(0.9)(None, transformers.TopKLogitsWarper(60)(None, logits))
        np.testing.assert_allclose(reply.logprobs, logits.log_softmax(-1)[range(len(logits)), reply.ids], atol=1e-4)
    assert len({reply.ids[-1] for reply in replies if reply.stop_reason == "stop"}) > 2
    assert any(reply.stop_reason == "length" for reply in replies)


def test_decoding_ends_when_all_rows_have(zoo):
    sampler, generate = make(zoo(), range(150), max_new_tokens=200)
    lengths = [len(reply.ids) for reply in generate(PROMPTS, 0)]
    assert max(lengths) < 30
    assert sampler.take_metrics()["sampler/slot_use"] == sum(lengths) / (max(lengths) * len(lengths))


def test_samples_differ_by_index_step_and_seed_and_a_rerun_repeats_them(zoo):
    _, generate = make(zoo(), [])
    runs = [generate(PROMPTS[:1] * 8, seed, step) for seed in (1, 2) for step in (1, 2)]
    assert len({tuple(reply.ids) for replies in runs for reply in replies}) == 32
    assert generate(PROMPTS[:1] * 8, 1, 1) == runs[0]


@pytest.mark.parametrize(
    ("mesh", "engine"),
    [
        (None, config.JaxSampler(slots=3)),
        (config.Mesh(2, fsdp=2, tensor=2), config.JaxSampler()),
        (config.Mesh(fsdp=4), config.JaxSampler(2, slots=4)),
    ],
)
def test_samples_depend_on_neither_slots_nor_mesh(zoo, mesh, engine):
    expected, found = make(zoo("gemma3"))[1](PROMPTS, 0), make(zoo("gemma3"), mesh=mesh, engine=engine)[1](PROMPTS, 0)
    assert [reply.ids for reply in found] == [reply.ids for reply in expected]
    for ours, theirs in zip(found, expected, strict=True):
        np.testing.assert_allclose(ours.logprobs, theirs.logprobs, atol=1e-5)


@pytest.mark.slow
def test_refilled_slots_do_useful_work_on_long_tailed_lengths(zoo):
    sampler, generate = make(
        zoo(), range(100, 120), samples=400, max_new_tokens=128, engine=config.JaxSampler(slots=16)
    )
    lengths = np.array([len(reply.ids) for reply in generate(PROMPTS * 40, 0)])
    assert lengths.reshape(-1, 16).sum() / (lengths.reshape(-1, 16).max(1).sum() * 16) < 0.4
    assert sampler.take_metrics()["sampler/slot_use"] > 0.8


def test_a_tensor_size_that_does_not_divide_the_devices_is_refused(zoo):
    with pytest.raises(UserError, match=r"engine\.tensor is 3.*1, 2, 4"):
        make(zoo(), mesh=config.Mesh(fsdp=4), engine=config.JaxSampler(3))


LONG = {"max_new_tokens": 150, "samples_per_prompt": 4}
LONG_PROMPTS = [
    np.random.default_rng(size).integers(VOCAB, size=size).tolist() for size in (70, 1, 33, 40) for _ in range(4)
]


@pytest.fixture(scope="module")
def roomy(zoo):
    """Gemma 3 has layers of both kinds, and so two pools."""
    folder = zoo("gemma3", max_position_embeddings=256)
    return folder, lambda **options: make(folder, [100, 101, 102], samples=16, longest=70, **LONG | options)


@pytest.mark.slow
def test_decoding_over_many_shared_own_and_sliding_pages_matches_pytorch(roomy):
    folder, make_one = roomy
    sampler, generate = make_one(platform=dataclasses.replace(PLAIN_GPU, decoding_steps=16))
    results, theirs = generate(LONG_PROMPTS, 0), load_torch(folder)
    assert max(len(result.ids) for result in results) == 150 and min(len(result.ids) for result in results) < 32
    for prompt, result in zip(LONG_PROMPTS, results, strict=True):
        logits = torch.tensor(torch_logits(theirs, prompt + result.ids)[len(prompt) - 1 : -1])
        np.testing.assert_allclose(result.logprobs, logits.log_softmax(-1)[range(len(logits)), result.ids], atol=1e-4)
    full, sliding = sampler.decoding.pools
    # Prompts once for each group. With a window, two pages for each, and one whole prompt while it is prefilled.
    assert full.pages == 4 * 2 + 16 * 3 and sliding.pages <= 20 * 2 + 2
    assert sampler.take_metrics()["sampler/evictions"] == 0

    for engine in (config.JaxSampler(cache_tokens=1), config.JaxSampler(slots=6, cache_tokens=20 * 32)):
        sampler, generate = make_one(mesh=config.Mesh(fsdp=2), engine=engine)
        for found, expected in zip(generate(LONG_PROMPTS, 0), results, strict=True):
            assert found.ids == expected.ids
            np.testing.assert_allclose(found.logprobs, expected.logprobs, atol=1e-4)
        assert sampler.take_metrics()["sampler/evictions"] > 0


def test_slots_and_tensor_size_follow_the_memory_that_is_left(zoo):
    model, context = load(zoo(), mesh=config.Mesh(fsdp=4))
    context.platform, rollout = PLAIN_GPU, config.Rollout(max_new_tokens=100)

    def sized(free):
        context.resident_bytes["others"] = 0
        context.resident_bytes["others"] = context.device_bytes - sum(context.resident_bytes.values()) - free
        sizes = size_sampler(model.network, rollout, STOPS, context, 256, Lengths(17, 17, 5, 0))
        assert bytes_per_device([sizes.decoding.abstract_cache(), sizes.decoding.abstract_weights()]) < free
        return sizes.decoding.mesh.shape["tensor"], sizes.slots[0] * sizes.decoding.shards

    assert sized(1 << 30) == (1, 256)
    (_, more), (tensor, fewer) = sized(1_600_000), sized(1_000_000)
    assert fewer < more < 256 and tensor == 1
