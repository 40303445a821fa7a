"""Which profile a device gets, and the tunings that rest on XLA's pass names or on JAX's inner workings."""

import re
import types

import jax
import jax.numpy as jnp
import pytest

from jaxrlhf import UserError
from jaxrlhf.batching.shapes import BatchShape
from jaxrlhf.commands.planning.hlo import parse_module
from jaxrlhf.kernels.attention.choice import AttentionUse, choose_attention
from jaxrlhf.kernels.attention.patterns import Pattern
from jaxrlhf.kernels.products import project
from jaxrlhf.runtime import mesh
from jaxrlhf.runtime.chips import TPUS
from jaxrlhf.runtime.context import Context
from jaxrlhf.runtime.platform import CPU, platform_of
from jaxrlhf.runtime.programs import Program
from jaxrlhf.tracking.throughput import peak_flops
from tests.models.comparisons import compile_gradient

pytestmark = pytest.mark.usefixtures("few_devices")


@pytest.mark.parametrize(
    ("capability", "head_dim", "kernel"),
    [
        ("7.0", 64, "plain"),
        ("gfx942", 64, "plain"),
        ("8.0", 128, "cudnn"),
        ("8.9", 256, "plain"),
        ("9.0", 256, "cudnn"),
        ("9.0", 100, "plain"),
        ("10.0", 128, "cudnn"),
        ("10.0", 256, "plain"),
    ],
)
def test_a_gpu_gets_cudnn_for_the_heads_that_it_takes(capability, head_dim, kernel):
    platform = platform_of(types.SimpleNamespace(platform="gpu", compute_capability=capability))
    kernel = "hopper" if capability == "9.0" and jax.__version_info__ >= (0, 12) else kernel
    uses, context = [AttentionUse(Pattern(), 2, head_dim)], Context.on_devices(platform=platform)
    assert choose_attention("auto", uses, jnp.bfloat16, context) == kernel
    assert choose_attention("auto", uses, jnp.float32, context) == "plain"
    with pytest.raises(UserError, match="needs a TPU"):
        choose_attention("splash", uses, jnp.bfloat16, context)


def mesh_of_one(kind, stats=None):
    device = types.SimpleNamespace(platform="tpu", device_kind=kind, memory_stats=lambda: stats)
    return types.SimpleNamespace(local_devices=[device], size=1)


@pytest.mark.parametrize(("kind", "name"), [("TPU v5p", "v5p"), ("TPU v5", "v5p"), ("TPU v6e", "v6e")])
def test_each_name_of_a_tpu_gives_the_figures_that_plan_uses(kind, name):
    assert (mesh.device_bytes(mesh_of_one(kind)), peak_flops(mesh_of_one(kind))) == TPUS[name][1:3]


def test_an_unknown_chip_is_sized_by_what_it_reports():
    assert mesh.device_bytes(mesh_of_one("TPU7x", {"bytes_limit": 123})) == 123
    with pytest.raises(UserError, match="does not report the TPU7x's memory"):
        mesh.device_bytes(mesh_of_one("TPU7x"))


def test_the_cpu_compiler_keeps_the_barriers_only_because_a_pass_is_off():
    def keeps_barriers(options):
        def gradient(weight, x):
            return jax.grad(lambda weight: jnp.tanh(project(x, weight, arranged=True)).sum())(weight)

        inputs = [
            mesh.abstract_array(Context.on_devices().mesh, shape, "float32") for shape in ((160, 96), (1, 256, 96))
        ]
        program = Program("test", gradient, tuple(inputs), inputs[0].sharding)
        assert program.compiler_options == CPU.compiler_options
        program.compiler_options = options
        return any(i.opcode == "opt-barrier" for i in parse_module(program.compiled.as_text()).entry.instructions)

    assert keeps_barriers(CPU.compiler_options)
    assert not keeps_barriers({})


def test_a_product_of_few_tokens_keeps_the_weight_on_the_left():
    inputs = tuple(mesh.abstract_array(Context.on_devices().mesh, shape, "float32") for shape in ((8, 96), (160, 96)))
    program = Program("test", lambda x, weight: 2 * project(x, weight, arranged=True), inputs, inputs[0].sharding)
    assert re.findall(r"f32\[([\d,]+)\]\S* dot\(", program.compiled.as_text()) == ["160,8"]


def test_gradients_are_added_in_place_with_no_second_copy(zoo):
    sizes = {"hidden_size": 128, "mlp_size": 512, "num_layers": 32}
    network, compiled = compile_gradient(zoo, BatchShape(1, 8), remat=True, **sizes)
    assert compiled.memory_analysis().temp_size_in_bytes < mesh.bytes_per_device(network.trainable) / 4
