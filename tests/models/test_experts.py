"""Mixtures of experts: meshes, counted work, the balance loss, and replayed routing."""

import dataclasses
import math
import re

import jax.numpy as jnp
import numpy as np
import pytest
import torch
from transformers.models.mixtral.modeling_mixtral import load_balancing_loss_func

import jaxrlhf
from jaxrlhf import UserError, config
from jaxrlhf.batching.packing import consecutive, pack
from jaxrlhf.batching.sequences import TokenSequence
from jaxrlhf.batching.shapes import BatchShape
from jaxrlhf.commands.planning.work import count_work
from jaxrlhf.core.language import language_loss, read_logprobs
from jaxrlhf.hf.folder import open_model
from jaxrlhf.models.compute import Compute
from jaxrlhf.models.heads import Head
from jaxrlhf.models.network import Adapters, Network
from jaxrlhf.models.passes import REPLAYED, ForwardPass, GradientPass, load_imbalance
from jaxrlhf.runtime.context import Context
from jaxrlhf.runtime.platform import CPU, PLAIN_GPU
from tests.harness import load, offline_config, online_config, start
from tests.marks import EXHAUSTIVE
from tests.models.comparisons import SEQUENCES, branching_pairs, check_gradients, check_greedy_decoding, gradients_of
from tests.stages.plain_torch import policy_of
from tests.tiny import load_torch

pytestmark = pytest.mark.usefixtures("few_devices")


def with_summed_loss(folder, pairs):
    theirs = load_torch(folder)
    (-sum(policy_of(theirs, *pair)[0].sum() for pair in pairs)).backward()
    return theirs


@pytest.mark.parametrize(
    ("name", "mesh", "variant"),
    [
        ("gpt_oss", config.Mesh(fsdp=2, expert=2, tensor=2), None),
        pytest.param("qwen3_5_moe", config.Mesh(2, expert=4), None, marks=EXHAUSTIVE),
        pytest.param("glm4_moe", config.Mesh(fsdp=4, tensor=2), None, marks=EXHAUSTIVE),
        pytest.param("gpt_oss", config.Mesh(expert=2), "all experts at once", marks=pytest.mark.slow),
        pytest.param("gpt_oss", config.Mesh(expert=2), "the usual rows", marks=EXHAUSTIVE),
        pytest.param("gpt_oss", config.Mesh(expert=2), "more than the usual rows", marks=pytest.mark.slow),
    ],
)
def test_meshes_with_and_without_the_expert_axis_give_pytorchs_gradient(
    zoo, tmp_path, monkeypatch, name, mesh, variant
):
    if variant == "all experts at once":
        monkeypatch.setattr("jaxrlhf.kernels.grouped.plain._takes_all_at_once", lambda _, is_sampler: is_sampler)
    elif variant:
        monkeypatch.setattr("jaxrlhf.models.feedforward.routed._ROWS_WORTH_A_BRANCH", 0)
        monkeypatch.setattr(
            "jaxrlhf.models.feedforward.routed._USUAL_EXCESS", 1.5 if variant == "the usual rows" else 0.01
        )
    (model, context), pairs = load(zoo(name), mesh=mesh, trained=True), branching_pairs()
    theirs = with_summed_loss(zoo(name), pairs)
    if variant != "all experts at once":  # Only the sampler takes them so.
        check_gradients(model, gradients_of(model, context, pairs, 104)[0], theirs, tmp_path)
    check_greedy_decoding(model, context, theirs, SEQUENCES, 3)
    up = next(weight for name, weight in model.weights.items() if name.endswith("experts.up.weight"))
    assert up.addressable_shards[0].data.shape[1] == 8 // mesh.expert


def test_the_balance_loss_is_transformers_own_for_each_sequence_and_layer(zoo, tmp_path):
    (model, context), pairs = load(zoo("mixtral"), trained=True), branching_pairs()
    theirs, loads = with_summed_loss(zoo("mixtral"), pairs), {}
    for prompt, completion in pairs:
        ids = prompt + completion[:-1]
        logits = theirs(torch.tensor([ids]), output_router_logits=True).router_logits
        (len(completion) * 5 * sum(load_balancing_loss_func((x,), 8, 3) / 3 for x in logits) / 2).backward()
        chosen = torch.stack(logits, 1).topk(3).indices
        loads |= {tuple(ids[: n + 1]): torch.nn.functional.one_hot(chosen[n], 8).sum(1) for n in range(len(ids))}
    gradients, _, found = gradients_of(model, context, pairs, balance_coef=5.0)
    check_gradients(model, gradients, theirs, tmp_path)
    loads = sum(loads.values()).double()  # Of the distinct tokens, and of no padding.
    assert load_imbalance(found) == pytest.approx((loads.amax(1) / loads.mean(1)).mean().item())


def test_a_replayed_choice_is_weighed_by_the_router_and_counted_where_it_differs(zoo):
    (model, context), theirs = load(zoo("mixtral"), trained=True), load_torch(zoo("mixtral"))
    prompt, completion, forced, differs = SEQUENCES[2], SEQUENCES[0][:6], [6, 1, 2], []

    def force(_, __, outputs):
        logits, _, chosen = outputs
        differs.append([set(own) != set(forced) for own in chosen[-6:-1].tolist()])
        chosen = torch.cat([chosen[:-6], torch.tensor([forced] * 5), chosen[-1:]])
        return logits, logits.gather(1, chosen).softmax(-1), chosen

    for layer in theirs.model.layers:
        layer.mlp.gate.register_forward_hook(force)
    logits = theirs(torch.tensor([prompt + completion[:-1]])).logits[0, -6:].detach()
    replayed = np.array([[forced] * 2] * 5 + [[[-1] * 3] * 2])
    shape = BatchShape(1, 24)
    packed = pack([TokenSequence.completing(prompt, completion)], consecutive(1), shape)
    read = ForwardPass("test", model.network, shape, read_logprobs, context.meter, (REPLAYED,))
    found = read(model.weights, packed, **{REPLAYED: replayed})["logprobs"]
    np.testing.assert_allclose(found, logits.log_softmax(-1)[range(6), completion], atol=1e-4)
    train = GradientPass("test", model.network, shape, language_loss, context.meter, ("weight", REPLAYED))
    gradients = {name: jnp.zeros_like(weight) for name, weight in model.weights.items()}
    found = train(model.weights, gradients, packed, weight=1.0, **{REPLAYED: replayed})["routing_mismatch"]
    assert found.tolist() == [*np.mean(differs, 0), 0] and found.any()


@pytest.mark.parametrize("extra_prompts", [pytest.param(0, marks=EXHAUSTIVE), pytest.param(2, marks=pytest.mark.slow)])
def test_a_step_replays_what_the_sampler_chose(zoo, tmp_path, extra_prompts):
    rollout = {
        "replay_routing": True,
        "max_new_tokens": 20,
        "stop_token_ids": [*range(20)],
        "extra_prompts": extra_prompts,
    }
    actor = config.Model(zoo("glm4_moe"), optimizer=config.Optimizer(0))
    stage, _ = start(online_config(config.GRPO, zoo, tmp_path, actor=actor, rollout=rollout, kl=config.KL(0.0)))
    collect, batches = stage.collector.collect, []
    stage.collector.collect = lambda *given: batches.append(found := collect(*given)) or found
    for step in (1, 2):
        metrics = stage.step(step).metrics
        assert metrics["moe/routing_mismatch"] == 0 and metrics["sampler/logprob_gap_max"] < 1e-4
    batch, theirs, chosen = batches[0][0], load_torch(actor.path), []
    for layer in theirs.model.layers[1:]:
        layer.mlp.gate.register_forward_hook(lambda _, __, outputs: chosen.append(outputs[2]))
    for episode, replayed in zip(batch.episodes, batch.split(batch.routing((2, 3))), strict=True):
        theirs(torch.tensor([episode.prompt_ids + episode.completion_ids[:-1]]))
        expected = torch.stack(chosen[-2:], 1)[-len(episode.completion_ids) :].sort().values
        assert np.sort(replayed).tolist() == expected.tolist()


@pytest.mark.parametrize("frozen", [True, False])
@pytest.mark.slow
def test_a_frozen_router_and_the_choice_bias_stay_even_under_weight_decay(zoo, tmp_path, frozen):
    model = config.Model(zoo("glm4_moe"), optimizer=config.Optimizer(1e-2, weight_decay=1), freeze_router=frozen)
    after = load_torch(jaxrlhf.run(offline_config(config.SFT, zoo, tmp_path, model=model, steps=1))).state_dict()
    same = {name for name, before in load_torch(model.path).state_dict().items() if torch.equal(before, after[name])}
    assert {name.partition(".mlp.")[2] for name in same} == {"gate.e_score_correction_bias", *["gate.weight"] * frozen}
    assert jaxrlhf.read_metrics(tmp_path / "run")[0]["moe/load_imbalance"] > 1


@pytest.mark.parametrize(
    "settings",
    [{"rollout": {"replay_routing": True}}, {"actor": {"balance_coef": 0.1}}, {"actor": {"freeze_router": True}}],
)
def test_a_dense_model_refuses_the_settings_of_experts(zoo, tmp_path, settings):
    actor = config.Model(zoo(), **settings.get("actor", {}))
    with pytest.raises(UserError, match="is for a mixture of experts"):
        start(online_config(config.GRPO, zoo, tmp_path, actor=actor, rollout=settings.get("rollout")))


@pytest.mark.parametrize(
    ("platform", "lora"),
    [(PLAIN_GPU, False), *(pytest.param(*x, marks=pytest.mark.slow) for x in ((CPU, False), (PLAIN_GPU, True)))],
)
def test_work_follows_the_active_experts_and_no_array_is_tokens_by_experts(zoo, platform, lora):
    """At the sizes of Qwen3-30B-A3B's layers."""
    tiny, tokens, context = open_model(config.Model(zoo("mixtral"))).architecture, 4096, Context.on_devices()
    experts = dataclasses.replace(tiny.experts, count=128, active=8, size=768)
    a = dataclasses.replace(tiny, experts=experts, hidden_size=2048, num_heads=32, num_kv_heads=4, head_dim=128)
    adapters = Adapters(4, 1.0, ("layers.attention.query",)) if lora else None
    network = Network(
        a, Head("language"), Compute(context.mesh, platform, jnp.float32), trained=True, adapters=adapters
    )
    run = GradientPass("test", network, BatchShape(1, tokens), language_loss, context.meter, ("weight",))
    text = run.program.compiled.as_text()
    active = 2 * 2048 * (2 * 36 * 128 + 8 * 3 * 768)
    assert 1 <= count_work(text)["call"].flops / ((2 if lora else 3) * 2 * tokens * active) <= 1.3
    shapes = {tuple(map(int, sizes.split(","))) for sizes in re.findall(r"f32\[([\d,]+)\]", text)}
    weights = {math.prod(x.shape) // part for x in network.shapes.values() for part in (1, 2)}
    rows = tokens * 8 + 128 * 128  # One for each choice, and a tile's padding for each expert.
    assert max(size for size in map(math.prod, shapes) if size not in weights) <= 2 * rows * 2 * 768
