"""Each kernel in its interpreter. Hopper's need JAX 0.12, and so run in scripts/test_compilers.sh."""

import jax
import jax.numpy as jnp
import numpy as np
import pytest
from jax.experimental.pallas import tpu as pltpu

from jaxrlhf.kernels.attention.choice import AttentionUse, attention_trial
from jaxrlhf.kernels.attention.patterns import Pattern
from jaxrlhf.kernels.grouped.choice import grouped_trial
from jaxrlhf.kernels.paged import hopper
from jaxrlhf.kernels.paged.choice import paged_attention
from jaxrlhf.kernels.paged.reads import Reads, merged
from jaxrlhf.runtime.platform import CPU
from tests.kernels import hopper_interpreter

FLOAT32 = jnp.dtype("float32")
NEEDS_NEW_JAX = [pytest.mark.compiler, pytest.mark.skipif(jax.__version_info__ < (0, 12), reason="needs JAX 0.12")]
PAGED = ["plain", "tpu", pytest.param("hopper", marks=NEEDS_NEW_JAX)]


@pytest.fixture(autouse=True)
def interpreted(request, monkeypatch):
    if request.node.get_closest_marker("compiler"):
        hopper_interpreter.install(monkeypatch.setattr)


def paged(kernel, queries, pool, reads, cap=None, sinks=None):
    def run(queries, pool, reads):
        return merged([paged_attention(kernel, queries, pool, reads, cap, CPU)], sinks)

    with pltpu.force_tpu_interpret_mode():  # This one also simulates copies in flight and unwritten memory.
        return np.asarray(jax.jit(run)(queries, pool, reads))


def some_reads(tasks, rows, head_dim, pages):
    random = np.random.default_rng(0)
    queries = np.float32(random.normal(size=(tasks, 2, rows, head_dim)) * 2 / head_dim**0.5)
    pool = np.float32(random.normal(size=(tasks * pages, 2, 64, 2 * head_dim)))
    ends = random.integers(1, pages * 64, (tasks, rows))
    ends[0, 0] = pages * 64
    starts = np.where(random.random(ends.shape) < 0.4, np.maximum(ends - 70, 0), 0)
    return queries, pool, Reads(random.permutation(len(pool)).reshape(tasks, pages), starts, ends)


@pytest.mark.parametrize("kernel", PAGED)
@pytest.mark.parametrize(
    ("tasks", "rows", "head_dim", "pages", "cap", "sink"),
    [
        (9, 3, 64, 2, None, None),
        (2, 7, 128, 17, 2.0, 1.5),
        pytest.param(1, 270, 256, 3, None, None, id="blocks of rows"),
    ],
)
def test_paged_attention_is_a_softmax_over_each_rows_span(kernel, tasks, rows, head_dim, pages, cap, sink):
    queries, pool, reads = some_reads(tasks, rows, head_dim, pages)
    found = paged(kernel, queries, pool, reads, cap, sink and jnp.float32(sink))
    for task, head, row in np.ndindex(queries.shape[:3]):
        tokens = np.concatenate(pool[reads.pages[task], head])[reads.starts[task, row] : reads.ends[task, row]]
        scores = tokens[:, :head_dim].astype(float) @ queries[task, head, row]
        weights = np.exp(cap * np.tanh(scores / cap) if cap else scores)
        expected = weights @ tokens[:, head_dim:] / (weights.sum() + (np.exp(sink) if sink else 0))
        np.testing.assert_allclose(found[task, head, row], expected, atol=2e-5)


@pytest.mark.parametrize(
    ("kernel", "width"), [("plain", 576), ("tpu", 640), pytest.param("hopper", 192, marks=NEEDS_NEW_JAX)]
)
def test_a_latent_is_both_key_and_value(kernel, width):
    queries, pool, reads = some_reads(2, 5, width, 2)
    queries, pool = queries[:, :1], pool[:, :1, :, :width]
    found = paged(kernel, queries, pool, reads)
    for task, row in np.ndindex(2, 5):
        tokens = np.concatenate(pool[reads.pages[task], 0])[reads.starts[task, row] : reads.ends[task, row]]
        weights = np.exp(tokens.astype(float) @ queries[task, 0, row])
        np.testing.assert_allclose(found[task, 0, row], weights @ tokens / weights.sum(), atol=2e-5)


@pytest.mark.parametrize("kernel", PAGED)
def test_a_rows_bits_depend_on_neither_its_neighbours_nor_its_place(kernel):
    queries, pool, reads = some_reads(3, 2, 64, 17)
    reads.starts[0], reads.ends[0] = (600, 0), (1000, 1088)
    expected = paged(kernel, queries, pool, reads)[0, :, 0]
    moved = np.roll(np.arange(len(pool)), 5)
    ends = np.where([[0, 0], [0, 0], [0, 1]], reads.ends[::-1, ::-1], 0)  # It is last, and nothing else sees a key.
    others = Reads(np.argsort(moved)[reads.pages[::-1]], reads.starts[::-1, ::-1], ends)
    found = paged(kernel, queries[::-1, :, ::-1], pool[moved], others)
    np.testing.assert_array_equal(found[2, :, 1], expected)
    assert not found[:2].any()


def test_hopper_splits_only_long_sequences_of_which_there_are_few():
    assert [hopper.split_count(*given) for given in ((2048, 256), (16, 8), (16, 256), (128, 256))] == [1, 1, 16, 4]


@pytest.mark.parametrize("kernel", ["splash", pytest.param("hopper", marks=NEEDS_NEW_JAX)])
@pytest.mark.parametrize(
    "use",
    [
        AttentionUse(Pattern(), 2, 64, has_sinks=True),
        AttentionUse(Pattern(window=40, softcap=2.0), 1, 256),
        AttentionUse(Pattern(causal=False), 1, 80),
    ],
)
def test_attention_and_its_gradients_match_the_plain_kernel(kernel, use):
    tokens = 1200 if kernel == "splash" else 300
    assert attention_trial(use, FLOAT32, CPU, tokens).difference(kernel, jax.devices()[0]) < 1e-4


@pytest.mark.slow
def test_splash_skips_the_groups_of_keys_that_the_plain_kernel_skips():
    trial = attention_trial(AttentionUse(Pattern(key_group=3), 1, 64), FLOAT32, CPU, 1200)
    assert trial.difference("splash", jax.devices()[0]) < 1e-4


@pytest.mark.parametrize("pattern", [Pattern(), Pattern(window=40), Pattern(causal=False), Pattern(key_group=3)])
def test_the_keys_and_masks_made_for_cudnn_give_the_same_through_xlas_attention(pattern, monkeypatch):
    attend = jax.nn.dot_product_attention
    monkeypatch.setattr(
        jax.nn, "dot_product_attention", lambda *qkv, **given: attend(*qkv, **given | {"implementation": "xla"})
    )
    trial = attention_trial(AttentionUse(pattern, 2, 16), FLOAT32, CPU, 1200)
    assert trial.difference("cudnn", jax.devices()[0]) < 1e-4


@pytest.mark.parametrize(
    ("kernel", "dtype", "bound"),
    [
        ("plain", "float32", 1e-5),
        ("megablox", "float32", 1e-5),
        pytest.param("hopper", "float32", 1e-5, marks=NEEDS_NEW_JAX),
    ],
)
def test_a_grouped_product_and_its_gradients_are_each_experts_own(kernel, dtype, bound):
    loads = (150, 0, 3)
    trial = grouped_trial((128, 192), jnp.dtype(dtype), CPU, loads)
    rows, weights, direction = (x.astype(float) for x in trial.inputs)
    experts = np.repeat(range(3), loads)
    expected = [
        np.einsum("ri,roi->ro", rows, weights[0, experts]),
        np.einsum("ri,roi->ro", rows, weights[1, experts]),
        np.einsum("ro,roi->ri", direction, weights[1, experts]),
        np.stack([direction[experts == number].T @ rows[experts == number] for number in range(3)]),
    ]
    for ours, theirs in zip(trial.compiled(kernel, jax.devices()[0])(), expected, strict=True):
        np.testing.assert_allclose(np.asarray(ours, float), theirs, atol=bound * np.abs(theirs).max())
