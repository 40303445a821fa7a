"""Packed lines and chunked log-probabilities."""

import re

import jax
import jax.numpy as jnp
import numpy as np
import pytest
import torch

from jaxrlhf.batching.packing import consecutive, pack
from jaxrlhf.batching.sequences import TokenSequence
from jaxrlhf.batching.shapes import BatchShape
from jaxrlhf.core.language import language_loss
from jaxrlhf.models.logprobs import Settings, Unembedding, chunked_logprobs
from jaxrlhf.models.passes import ForwardPass, GradientPass
from jaxrlhf.models.quantization import NF4_LEVELS, dequantize, quantize
from jaxrlhf.runtime.mesh import bytes_per_device
from tests.harness import by_hub_name, distance, load, next_token_query
from tests.models.comparisons import compile_gradient
from tests.stages.plain_torch import policy_of
from tests.tiny import VOCAB, load_torch

pytestmark = pytest.mark.usefixtures("few_devices")


@pytest.mark.parametrize("name", ["gpt2", "gemma3"])
@pytest.mark.parametrize("head", ["language", "linear"])
def test_a_row_scores_the_same_alone_and_packed_among_junk(zoo, name, head):
    model, context = load(zoo(name, "language" if head == "language" else "score"), head)
    random = np.random.default_rng(0)
    prompts = [random.integers(VOCAB, size=size) for size in (7, 2, 11)]
    queries = [next_token_query(p, random.integers(VOCAB, size=size)) for p in prompts for size in (1, 6)]

    def read(model, batch):
        return {"found": model.logprobs(batch)[0] if head == "language" else model.scores(batch)[..., 0]}

    shape = BatchShape(1, 64)
    run = ForwardPass("test", model.network, shape, read, context.meter)
    alone = sum(run(model.weights, pack(queries, [[index]], shape))["found"] for index in range(6))
    packed = pack(queries, consecutive(6, 2), shape)
    [batch] = [microbatch.batch for microbatch in packed.microbatches]
    assert packed.token_count == 7 + 2 + 11 + 3 * 5
    for array, unused, limit in (
        (batch.token_ids, np.arange(64)[None] >= packed.token_count, 10 * VOCAB),
        (batch.positions, np.arange(64)[None] >= packed.token_count, 1000),
        (batch.target_indices, ~batch.target_mask, 64),
        (batch.target_labels, ~batch.target_mask, 10 * VOCAB),
    ):
        array[unused] = random.integers(limit, size=unused.sum())
    assert np.count_nonzero(alone) == 21
    np.testing.assert_allclose(run(model.weights, packed)["found"], alone, atol=1e-5)


@pytest.mark.parametrize("name", ["llama", "mistral"])
def test_attention_over_several_blocks_and_nested_prefixes_gives_pytorchs_gradient(zoo, name):
    model, context = load(zoo(name), trained=True)
    random = np.random.default_rng(0)
    system = random.integers(VOCAB, size=70).tolist()
    prompts = [system[: size + 50] + random.integers(VOCAB, size=size).tolist() for size in (20, 3, 14, 17)]
    pairs = [(prompt, random.integers(VOCAB, size=size).tolist()) for prompt in prompts for size in (20, 9, 17, 21, 2)]
    theirs = load_torch(zoo(name))
    (-sum(policy_of(theirs, *pair)[0].sum() for pair in pairs)).backward()
    expected = {name: parameter.grad.numpy() for name, parameter in theirs.named_parameters()}
    shape = BatchShape(1, 600, (408, 200))
    packed = pack([TokenSequence.completing(*pair) for pair in pairs], consecutive(20, 5), shape)
    assert len(packed.microbatches) == 1 and packed.token_count <= 70 + 54 + 4 * 64
    gradients = {name: jnp.zeros_like(weight) for name, weight in model.weights.items()}
    run = GradientPass("test", model.network, shape, language_loss, context.meter, ("weight",))
    run(model.weights, gradients, packed, weight=1.0)
    assert distance(by_hub_name(model, gradients), expected) < 1e-4
    assert [program.name for program in run.programs if program._compiled] == ["408-token test"]


@pytest.mark.parametrize(("cap", "temperature"), [(None, 1.0), (2.0, 0.7)])
def test_chunked_logprobs_and_their_gradients_match_pytorch(cap, temperature):
    random = np.random.default_rng(0)
    hidden, weight, mix = (random.normal(size=shape).astype("f4") for shape in ((2, 19, 8), (50, 8), (2, 2, 19)))
    labels, mask = random.integers(50, size=(2, 19)), np.arange(19) < np.array([[11], [5]])

    def ours(hidden, weight):
        found = jnp.stack(
            chunked_logprobs(Unembedding(hidden, weight), labels, mask, Settings(temperature, cap, 4))[:2]
        )
        return (found * mix).sum(), found

    gradients, found = jax.jit(jax.grad(ours, (0, 1), has_aux=True))(hidden, weight)
    inputs = [torch.tensor(array, requires_grad=True) for array in (hidden, weight)]
    logits = inputs[0] @ inputs[1].T
    policy = torch.distributions.Categorical(logits=(cap * (logits / cap).tanh() if cap else logits) / temperature)
    expected = torch.stack([policy.log_prob(torch.tensor(labels)), policy.entropy()]) * torch.tensor(mask)
    (expected * torch.tensor(mix)).sum().backward()
    np.testing.assert_allclose(found, expected.detach(), atol=1e-5)
    for gradient, tensor in zip(gradients, inputs, strict=True):
        np.testing.assert_allclose(gradient, tensor.grad, atol=2e-5)


def test_memory_follows_the_chunk_and_not_tokens_times_vocabulary(zoo):
    tokens, vocabulary = 8 * 2048, 151_936
    _, compiled = compile_gradient(zoo, BatchShape(1, tokens), remat=True, vocab_size=vocabulary, num_heads=2)
    rows = {int(rows) for rows in re.findall(rf"\[(?:1,)?(\d+),{vocabulary}\]", compiled.as_text())}
    assert max(rows) == 256
    assert compiled.memory_analysis().temp_size_in_bytes < 0.2 * tokens * vocabulary * 4


def test_rematerialisation_saves_memory_and_the_accumulator_is_donated(zoo):
    plain, saving = (compile_gradient(zoo, BatchShape(1, 256), remat=remat, num_layers=48) for remat in (False, True))
    assert saving[1].memory_analysis().temp_size_in_bytes < plain[1].memory_analysis().temp_size_in_bytes / 3
    assert plain[1].memory_analysis().alias_size_in_bytes >= bytes_per_device(plain[0].trainable)


@pytest.mark.parametrize("remat", [False, True])
def test_a_4_bit_base_stays_under_a_third_of_bfloat16_during_the_step(zoo, remat):
    sizes = {"hidden_size": 512, "mlp_size": 2048, "num_heads": 64, "num_kv_heads": 32, "num_layers": 160}
    options = {"remat": remat, "dtype": jnp.bfloat16, "lora": True, "quantize": "nf4"}
    network, compiled = compile_gradient(zoo, BatchShape(1, 2), **options, **sizes)
    codes = [shape for name, shape in network.frozen.items() if name.endswith(".codes")]
    in_bfloat16 = 2 * 2 * bytes_per_device(codes)
    assert in_bfloat16 == 2 * 160 * 512 * (3 * 2048 + 2 * 512 + 2 * 256)
    memory = compiled.memory_analysis()
    adapters_and_accumulator = 2 * bytes_per_device(network.trainable)
    assert memory.argument_size_in_bytes - adapters_and_accumulator + memory.temp_size_in_bytes < in_bfloat16 / 3


def test_nf4_takes_the_nearest_level_in_each_block_of_64():
    weight = np.random.default_rng(0).normal(size=(3, 128)).astype("f4") * np.repeat([1, 100], 64).astype("f4")
    weight[2, :64] = 0
    blocks = weight.reshape(3, 2, 64)
    scales = np.abs(blocks).max(-1, keepdims=True)
    nearest = NF4_LEVELS[np.abs(blocks[..., None] - scales[..., None] * NF4_LEVELS).argmin(-1)] * scales
    np.testing.assert_allclose(dequantize(*quantize(weight, "nf4"), "float32"), nearest.reshape(3, 128), rtol=1e-6)


def test_nf4_levels_are_normal_quantiles():
    edge = 1 - (1 / 32 + 1 / 30) / 2
    quantile = torch.distributions.Normal(0, 1).icdf
    levels = torch.cat([-quantile(torch.linspace(edge, 0.5, 8)), quantile(torch.linspace(0.5, edge, 9))[1:]])
    np.testing.assert_allclose(NF4_LEVELS, levels / levels.max(), atol=1e-5)


def test_int8_is_within_half_a_step():
    weight = np.random.default_rng(0).normal(size=(4, 40)).astype("f4")
    error = np.abs(dequantize(*quantize(weight, "int8"), "float32") - weight)
    assert (error <= np.abs(weight).max(1, keepdims=True) / 254 + 1e-7).all()


def test_needed_flops_count_a_shared_prompt_once_and_attention_within_its_window(zoo):
    network = load(zoo("gemma3"))[0].network
    a, prompt = network.architecture, list(range(20))
    sequences = [TokenSequence.completing(prompt, [30 + size] * size) for size in (3, 6)]
    packed = pack(sequences, [[0, 1]], BatchShape(1, 64))
    positions = [*range(20), 20, 21, *range(20, 25)]
    windows = [a.window if layer in a.sliding_layers else 99 for layer in range(a.num_layers)]
    assert min(windows) < 20 < max(windows)
    keys = sum(min(position + 1, window) for position in positions for window in windows)
    matrices = sum(x.size for name, x in network.shapes.items() if name.startswith("layers.") and x.ndim == 3)
    expected = (
        2 * len(positions) * matrices + 2 * 9 * a.hidden_size * a.vocab_size + 4 * a.num_heads * a.head_dim * keys
    )
    assert network.forward_flops(packed.spans, packed.target_count) == expected
