"""`Mesh.sequence`: each packed sequence split over devices."""

import re
import shutil
from dataclasses import replace

import jax
import numpy as np
import pytest

import jaxrlhf
from jaxrlhf import config
from jaxrlhf.batching.lengths import Lengths
from jaxrlhf.batching.sequences import TokenSequence
from jaxrlhf.batching.shapes import BatchShape
from jaxrlhf.core.language import language_loss
from jaxrlhf.engines.jax.sampler import Sampler
from jaxrlhf.errors import UserError
from jaxrlhf.models.mixers.exchange import Exchange
from jaxrlhf.models.passes import GradientPass
from jaxrlhf.runtime.context import Context
from jaxrlhf.runtime.mesh import batch_shards, make_mesh
from tests.harness import distance, forward, load, online_config
from tests.marks import EXHAUSTIVE
from tests.models.comparisons import SEQUENCES, branching_pairs, check_greedy_decoding, gradients_of
from tests.tiny import load_torch, read_jsonl

pytestmark = pytest.mark.usefixtures("few_devices")

UNEVEN = {"hidden_size": 72, "num_attention_heads": 9, "num_key_value_heads": 3}


@pytest.mark.parametrize(
    ("name", "settings", "mesh"),
    [
        # Windows, sinks, experts, and fewer key heads than devices.
        pytest.param("gpt_oss", {}, config.Mesh(expert=2, sequence=4), marks=pytest.mark.slow, id="gpt_oss"),
        pytest.param("qwen3_5", {}, config.Mesh(fsdp=2, sequence=2, tensor=2), marks=pytest.mark.slow, id="recurrent"),
        pytest.param("qwen3_5_moe", {}, config.Mesh(sequence=3), marks=EXHAUSTIVE, id="recurrent, uneven"),
        pytest.param("llama", UNEVEN, config.Mesh(2, sequence=4), marks=EXHAUSTIVE, id="uneven heads"),
        pytest.param("gemma4", {}, config.Mesh(sequence=4, tensor=2), marks=EXHAUSTIVE, id="reused keys"),
        pytest.param("deepseek_v3", {}, config.Mesh(sequence=4), marks=EXHAUSTIVE, id="latent"),
        pytest.param("qwen4_moe", {}, config.Mesh(fsdp=2, sequence=2, tensor=2), marks=EXHAUSTIVE, id="selected keys"),
    ],
)
def test_losses_gradients_and_samples_change_by_rounding_only(zoo, name, settings, mesh):
    folder, pairs = zoo(name, **settings), branching_pairs()
    whole, split = (load(folder, mesh=each, trained=True) for each in (None, mesh))
    expected, found = (gradients_of(*each, pairs, balance_coef=0.1) for each in (whole, split))
    np.testing.assert_allclose(found[2]["loss"], expected[2]["loss"], atol=1e-4)
    assert distance(jax.device_get(found[0]), jax.device_get(expected[0])) < 1e-4
    check_greedy_decoding(*split, load_torch(folder), [SEQUENCES[0], *SEQUENCES], 5)


@pytest.mark.slow
@pytest.mark.parametrize("name", ["deberta", pytest.param("modernbert_mean", marks=pytest.mark.exhaustive)])
def test_an_encoder_gives_the_same_scores(zoo, name):
    queries = [TokenSequence.reading(ids, 0) for ids in SEQUENCES]
    expected, found = (
        forward(*load(zoo(name, "score"), "linear", mesh=mesh), queries, lambda m, batch: {"x": m.scores(batch)})["x"]
        for mesh in (None, config.Mesh(sequence=8))
    )
    np.testing.assert_allclose(found, expected, atol=1e-5)


@pytest.mark.slow
@pytest.mark.exhaustive
def test_a_run_with_every_role_goes_on_with_its_sequences_split(zoo, tmp_path):
    models = {"reference": config.Model(zoo(seed=2)), "rewards": [config.RewardModel(zoo(head="score", seed=3))]}
    settings = online_config(config.PPO, zoo, tmp_path, steps=1, **models)
    jaxrlhf.run(settings)
    runs = []
    for sequence in (1, 4):
        folder = shutil.copytree(tmp_path / "run", tmp_path / f"over {sequence}")
        jaxrlhf.run(replace(settings, run_dir=folder, steps=3, mesh=config.Mesh(sequence=sequence)))
        names = ("reward/mean", "kl/mean", "actor/grad_norm", "critic/loss", "critic/grad_norm")
        runs.append([[line[name] for name in names] for line in read_jsonl(folder / "metrics.jsonl")])
    assert len(runs[0]) == 3
    np.testing.assert_allclose(*runs, rtol=1e-3)


def largest_array(program, tokens):
    """The most floats that a device holds in one array along a whole packed sequence."""
    shapes = [list(map(int, sizes.split(","))) for sizes in re.findall(r"f32\[([\d,]+)\]", program.compiled.as_text())]
    return max(np.prod(shape) for shape in shapes if tokens in shape)


@pytest.mark.parametrize("name", ["llama", pytest.param("qwen3_5_moe", marks=EXHAUSTIVE)])
def test_no_device_holds_the_activations_of_a_whole_sequence(zoo, name):
    tokens, programs = 4 * 1472, []
    for sequence in (1, 4):
        model, context = load(zoo(name), mesh=config.Mesh(sequence=sequence), trained=True, remat=True)
        shape = BatchShape(1, tokens)
        programs.append(GradientPass("test", model.network, shape, language_loss, context.meter, ("weight",)).program)
    whole, split = (program.compiled.memory_analysis().temp_size_in_bytes for program in programs)
    assert split < 0.35 * whole
    assert largest_array(programs[1], tokens) <= largest_array(programs[0], tokens) / 4
    assert " all-to-all(" in programs[1].compiled.as_text()


def test_prefill_and_the_cache_are_split_even_with_fewer_key_heads(zoo):
    model, context = load(zoo(hidden_size=40, intermediate_size=72), mesh=config.Mesh(sequence=4))
    sampler = Sampler(model, config.Rollout(max_new_tokens=4), [], context, samples=1, prompts=Lengths(99, 99, 99, 0))
    pool, tokens = sampler.decoding.abstract_cache().pages[0], sampler.sizes.chunks * sampler.sizes.chunk
    assert pool.sharding.shard_shape(pool.shape)[:3] == (1, pool.shape[1], 1)
    text = sampler.run.prefill.compiled.as_text()
    assert " all-to-all(" in text
    rows_of_hidden_states = set(map(int, re.findall(r"(\d+),40\]", text)))
    assert tokens // 4 in rows_of_hidden_states and tokens not in rows_of_hidden_states


@pytest.mark.parametrize(
    ("key_heads", "group", "devices", "own"),
    [(8, 4, 4, (2, 8)), (2, 8, 8, (1, 2)), (2, 7, 4, (1, 4)), (3, 3, 4, (1, 3)), (25, 1, 4, (7, 7))],
)
def test_a_device_gets_the_fewest_key_and_query_heads_that_it_can(key_heads, group, devices, own):
    exchange = Exchange(make_mesh(config.Mesh(sequence=devices), jax.devices()[:devices]), key_heads, group)
    given = (np.zeros((1, 8, heads, 2), np.float32) for heads in (key_heads, key_heads * group))
    assert tuple(jax.eval_shape(exchange.to_heads, x).shape[2] / devices for x in given) == own


def test_the_devices_divide_every_microbatch_and_keep_their_usual_number_of_tokens():
    context = Context.on_devices(config.Mesh(2, sequence=3))
    shape = context.batch_shape(10_001)
    assert (batch_shards(context.mesh), shape.tokens) == (2, 3 * 1024)
    assert len(shape.sizes) > 2 and all(size % 3 == 0 for size in shape.sizes)
    with pytest.raises(UserError, match=r"mesh.sequence x mesh.tensor is 1 x 2 x 3 x 1 = 6, but JAX has 8"):
        make_mesh(config.Mesh(sequence=3), jax.devices())
