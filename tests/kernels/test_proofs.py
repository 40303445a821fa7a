"""A kernel that does not prove itself is not used."""

import dataclasses

import jax.numpy as jnp
import pytest

from jaxrlhf import RunError, UserError, config
from jaxrlhf.kernels import graphs
from jaxrlhf.kernels.attention import choice as attention_choice
from jaxrlhf.kernels.attention import splash
from jaxrlhf.kernels.grouped import choice as grouped_choice
from jaxrlhf.kernels.grouped import megablox
from jaxrlhf.kernels.paged import choice as paged_choice
from jaxrlhf.kernels.paged import tpu
from jaxrlhf.runtime import context
from jaxrlhf.runtime.platform import CPU, TPU
from jaxrlhf.training import loop
from tests.harness import load, online_config, start

pytestmark = pytest.mark.usefixtures("few_devices")


@pytest.fixture(autouse=True)
def unproven():
    def forget():
        for cached in (attention_choice._difference, grouped_choice._difference, paged_choice._difference):
            cached.cache_clear()
        graphs.graph_difference.cache_clear()

    forget()
    yield
    forget()


@pytest.fixture
def broken_kernels(monkeypatch):
    """Attention leaks between sequences, paged attention reads a token too few, and the experts' does not compile."""
    monkeypatch.setattr(context, "platform_of", lambda _: dataclasses.replace(CPU, kernels=TPU.kernels))
    attend, read = splash.attend, tpu.attend
    monkeypatch.setattr(splash, "attend", lambda *given, **sinks: attend(*given[:-1], given[-1] + 9999, **sinks))
    monkeypatch.setattr(
        tpu, "attend", lambda q, pool, reads, *rest: read(q, pool, reads._replace(ends=reads.ends - 1), *rest)
    )
    monkeypatch.setattr(megablox, "outer", lambda *_: jnp.ones(2) @ jnp.ones(3))


@pytest.mark.usefixtures("broken_kernels")
@pytest.mark.slow
def test_a_run_says_which_kernels_failed_and_goes_on_with_the_plain_ones(zoo, tmp_path, log_lines):
    stage, _ = start(online_config(config.GRPO, zoo, tmp_path, actor=config.Model(zoo("mixtral"))))
    compute = stage.actor.model.network.compute
    assert [compute.attention, compute.experts, stage.collector.engine.decoding.kernel] == ["plain"] * 3
    for part in ("attention='splash' differs from", "experts='megablox' does not run", "attention='tpu' differs from"):
        assert sum(part in line for line in log_lines) == 1  # Though the reference model has the same layers.
    assert stage.step(1).metrics["sampler/logprob_gap_max"] < 1e-4


@pytest.mark.usefixtures("broken_kernels")
@pytest.mark.parametrize(
    ("actor", "engine", "message"),
    [
        ({"attention": "splash"}, {}, r"differs from the plain one.*attention='plain'"),
        ({"attention": "plain", "experts": "megablox"}, {}, r"does not run here \(TypeError.*experts='plain'"),
        ({"attention": "plain", "experts": "plain"}, {"attention": "tpu"}, r"differs.*JaxSampler.attention='plain'"),
    ],
)
def test_one_that_was_asked_for_by_name_stops_the_run_at_its_start(zoo, tmp_path, actor, engine, message):
    options = {"actor": config.Model(zoo("mixtral"), **actor), "rollout": {"engine": config.JaxSampler(**engine)}}
    with pytest.raises(RunError, match=message):
        start(online_config(config.GRPO, zoo, tmp_path, **options))


def test_a_kernel_that_cannot_run_here_is_refused_and_not_replaced(zoo):
    with pytest.raises(UserError, match="needs an NVIDIA GPU"):
        load(zoo(), attention="cudnn")


def test_a_kernel_that_fails_on_another_host_is_not_used_here(zoo, tmp_path, monkeypatch):
    here = context.Context.on_devices(platform=dataclasses.replace(TPU, dtype="float32"))
    monkeypatch.setattr(loop.hosts, "gather", lambda own: [own, {"attention='splash'": "differs"}])
    stage = loop.make_trainer_on_all_hosts(online_config(config.GRPO, zoo, tmp_path), here)
    assert (stage.actor.model.network.compute.attention, stage.collector.engine.decoding.kernel) == ("plain", "tpu")


def test_without_cuda_graph_none_is_tried(zoo, tmp_path, monkeypatch):
    monkeypatch.setattr("jaxrlhf.engines.jax.sampler.graphs_work", lambda *_: pytest.fail("It was tried."))
    rollout = {"engine": config.JaxSampler(cuda_graph=False)}
    stage = loop.make_trainer(online_config(config.GRPO, zoo, tmp_path, rollout=rollout), context.Context.on_devices())
    with stage.running():
        assert not any(program.is_one_graph for program in stage.programs)


@pytest.mark.slow
@pytest.mark.parametrize("works", [True, False])
def test_decoding_is_one_graph_only_if_a_small_loop_runs_as_one(zoo, tmp_path, monkeypatch, log_lines, works):
    """A CPU takes the option and ignores it. Here it fails by refusing another."""
    platform = dataclasses.replace(CPU, has_graphs=True)
    for module in ("context", "programs"):
        monkeypatch.setattr(f"jaxrlhf.runtime.{module}.platform_of", lambda _: platform)
    if not works:
        monkeypatch.setattr(type(platform), "graph_options", {"xla_no_such_option": True})
    stage, _ = start(online_config(config.GRPO, zoo, tmp_path, mesh=config.Mesh(fsdp=2)))
    with stage.running():
        assert stage.step(1).metrics["sampler/logprob_gap_max"] < 1e-4
    assert [program.is_one_graph for program in stage.collector.engine.run.decode.values()] == [works]
    assert any("CUDA graph does not run here" in line for line in log_lines) != works
