"""Fused attention. Splash runs in Pallas's interpreter, and cuDNN only where there is a GPU."""

import jax
import jax.numpy as jnp
import pytest
from jaxrlhf.models.mixers.kernels import check_kernel

from jaxrlhf import RunError, UserError, config
from jaxrlhf.kernels.attention.patterns import Pattern
from jaxrlhf.models.mixers import kernels
from tests.harness import distance, load, offline_config, start

pytestmark = pytest.mark.usefixtures("few_devices")
PATTERNS = [Pattern(), Pattern(window=40, softcap=2.0), Pattern(causal=False)]


@pytest.mark.parametrize("pattern", PATTERNS)
def test_splash_matches_plain_attention_and_its_gradients(pattern):
    assert check_kernel("splash", pattern, 2, 64, jnp.dtype("float32"), jax.devices()[0]) < 1e-4


@pytest.mark.parametrize("pattern", [Pattern(), Pattern(window=40), Pattern(causal=False)])
def test_the_keys_and_masks_made_for_cudnn_give_the_same_through_xlas_attention(pattern, monkeypatch):
    attend = jax.nn.dot_product_attention
    monkeypatch.setattr(
        jax.nn, "dot_product_attention", lambda *qkv, **given: attend(*qkv, **given | {"implementation": "xla"})
    )
    assert check_kernel.__wrapped__("cudnn", pattern, 2, 16, jnp.dtype("float32"), jax.devices()[0]) < 1e-4


@pytest.mark.skipif(jax.default_backend() != "gpu", reason="needs a GPU, and JAXRLHF_TEST_PLATFORM=cuda")
@pytest.mark.parametrize("pattern", [Pattern(), Pattern(window=40), Pattern(causal=False)])
def test_cudnn_matches_plain_attention_and_its_gradients(pattern):
    assert check_kernel("cudnn", pattern, 2, 64, jnp.dtype("bfloat16"), jax.devices()[0]) < 0.03


def test_a_model_on_splash_has_the_plain_gradient_on_a_mesh_and_with_shared_prompts(zoo, tmp_path):
    def gradient(attention):
        model = config.Model(zoo("gemma2"), attention=attention)
        stage, found = start(offline_config(config.DPO, zoo, tmp_path, model=model, mesh=config.Mesh(fsdp=2, tensor=2)))
        stage.step(1)
        assert stage.model.network.compute.kernel == attention
        return found["actor"][0]

    assert distance(gradient("splash"), gradient("plain")) < 1e-4


def test_a_kernel_that_is_wrong_on_the_device_stops_the_run_at_its_start(zoo, monkeypatch):
    def leaks_between_segments(pattern, *arrays, **options):
        return splash(pattern, *arrays[:4], arrays[4]._replace(subtree_ends=arrays[4].subtree_ends + 9999), **options)

    splash = kernels._splash
    monkeypatch.setattr(kernels, "_splash", leaks_between_segments)
    with pytest.raises(RunError, match=r"differs from the plain one.*attention='plain'"):
        load(zoo(), attention="splash")


def test_a_kernel_that_cannot_run_here_is_refused_and_not_replaced(zoo):
    with pytest.raises(UserError, match="needs an NVIDIA GPU"):
        load(zoo(), attention="cudnn")
