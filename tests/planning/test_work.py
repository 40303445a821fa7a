"""The counts of FLOPs and bytes, against worked values and against XLA's own analysis where that holds."""

import jax
import jax.numpy as jnp
import pytest

from jaxrlhf import config
from jaxrlhf.commands.planning.work import CALL, Work, count_work
from jaxrlhf.models.logprobs import CHUNK_LOOP
from jaxrlhf.runtime.chips import Chip
from jaxrlhf.runtime.mesh import abstract_array, make_mesh, sharding


def compiled(fn, *shapes, **options):
    arrays = [jax.ShapeDtypeStruct(s, "float32") if isinstance(s, tuple) else s for s in shapes]
    return jax.jit(fn, **options).lower(*arrays).compile()


def test_a_product_reads_its_operands_and_writes_its_result():
    counts = count_work(compiled(jnp.matmul, (64, 96), (96, 128)).as_text())
    assert counts == {CALL: Work(2 * 64 * 96 * 128, 4 * (64 * 96 + 96 * 128 + 64 * 128), launches=1)}


@pytest.mark.parametrize("states_its_length", [True, False])
def test_a_scan_counts_for_each_layer_and_reads_each_layers_weight_once(states_its_length):
    def layers(x, weights):
        return jax.lax.scan(lambda x, weight: (x @ weight, None), x, weights)[0]

    text = compiled(layers, (2, 256), (24, 256, 256)).as_text()
    work = count_work(text if states_its_length else text.replace("known_trip_count", "unknown"))[CALL]
    assert work.flops == 24 * 2 * 2 * 256 * 256
    assert 1 <= work.bytes_moved / (24 * 256 * 256 * 4) < 3.1  # A slice may be copied before it is used.


def test_a_loop_of_open_length_is_counted_apart():
    def chunks(x, turns):
        with jax.named_scope(CHUNK_LOOP):
            return jax.lax.fori_loop(0, turns, lambda _, y: y @ x, x @ x.T)

    counts = count_work(compiled(chunks, (32, 32), jax.ShapeDtypeStruct((), "int32")).as_text())
    assert counts[CALL].flops == counts[CHUNK_LOOP].flops == 2 * 32**3


def test_the_host_waits_at_each_turn_of_an_open_loop_and_at_each_branch_unless_they_are_in_a_graph():
    def layers(x, weights, turns):
        x = jax.lax.scan(lambda x, w: (jax.lax.cond(x[0, 0] > 0, jnp.matmul, jnp.add, x, w), None), x, weights)[0]
        with jax.named_scope(CHUNK_LOOP):
            return jax.lax.fori_loop(0, turns, lambda _, y: y @ y, x)

    text = compiled(layers, (32, 32), (5, 32, 32), jax.ShapeDtypeStruct((), "int32")).as_text()
    counts = count_work(text, needs_host=True)
    assert (counts[CALL].host_waits, counts[CHUNK_LOOP].host_waits) == (5, 1) and counts[CALL].launches >= 5
    assert not any(work.host_waits for work in count_work(text).values())


def test_a_write_into_a_cache_moves_only_what_is_written():
    def write(cache, new, place):
        return jax.lax.dynamic_update_slice_in_dim(cache, 2 * new, place, 0)

    text = compiled(write, (4096, 64), (1, 64), jax.ShapeDtypeStruct((), "int32"), donate_argnums=0).as_text()
    assert 2 * 64 * 4 <= count_work(text)[CALL].bytes_moved < 5 * 64 * 4


def test_collectives_count_what_a_chip_receives():
    mesh = make_mesh(config.Mesh())
    split, whole = abstract_array(mesh, (64, 32), "float32", ("batch",)), sharding(mesh, (), ())
    gathered, summed = (compiled(fn, split, out_shardings=whole) for fn in (lambda x: x, lambda x: x.sum(0)))
    assert count_work(gathered.as_text())[CALL].collective_bytes == 64 * 32 * 4 * 7 / 8
    assert count_work(summed.as_text())[CALL].collective_bytes == 32 * 4


@pytest.mark.parametrize(
    ("left", "options"),
    [
        ((5, 7, 3), {"window_strides": [2], "padding": [(0, 0)], "lhs_dilation": [3]}),  # A batch of 3 products.
        ((5, 7, 1), {"window_strides": [1], "padding": [(2, 2)]}),  # One input for 3 weights.
    ],
)
def test_products_that_are_written_as_convolutions(left, options):
    lowered = jax.jit(lambda x, w: jax.lax.conv_general_dilated(x, w, **options)).lower(
        jnp.ones(left), jnp.ones((11, 7, 3))
    )
    assert count_work(lowered.compile().as_text())[CALL].flops == lowered.cost_analysis()["flops"] == 2 * 3 * 5 * 7 * 11


def test_the_bound_is_that_of_the_slowest_part():
    chip = Chip((), 0, flops=100, memory_bandwidth=10, link_bandwidth=1)
    assert [work.least_seconds(chip) for work in (Work(500, 10, 1), Work(1, 70, 1), Work(1, 1, 9))] == [5, 7, 9]
    gpu = chip._replace(launch_seconds=2, wait_seconds=10)
    assert [Work(500, launches=launches, host_waits=3).least_seconds(gpu) for launches in (1, 4)] == [35, 38]
