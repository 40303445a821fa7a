"""Recurrent states: none leaks, none is lost, and each completion starts from its prompt's."""

import numpy as np
import pytest

from jaxrlhf import config
from jaxrlhf.batching.packing import consecutive, pack
from jaxrlhf.batching.sequences import TokenSequence
from jaxrlhf.batching.shapes import BatchShape, most_sequences
from jaxrlhf.hf.folder import open_model
from jaxrlhf.hf.pretrained import Pretrained
from jaxrlhf.runtime.context import Context
from tests.agents.checks import assert_logprobs_are_torch_s, first_step
from tests.agents.helpers import Echo
from tests.agents.setups import agent_config
from tests.harness import load, online_config, start
from tests.marks import EXHAUSTIVE
from tests.models.comparisons import branching_pairs, check_gradients, gradients_of
from tests.rollout.helpers import make
from tests.stages.plain_torch import policy_of
from tests.tiny import VOCAB, load_torch

pytestmark = pytest.mark.usefixtures("few_devices")


@pytest.mark.parametrize("mesh", [None, pytest.param(config.Mesh(fsdp=2, tensor=2), marks=pytest.mark.slow)])
def test_lines_with_as_many_forks_as_they_may_have_give_pytorchs_gradient(zoo, tmp_path, mesh):
    random = np.random.default_rng(0)
    trunk = random.integers(VOCAB, size=140).tolist()
    pairs = [
        (trunk[:fork], random.integers(VOCAB, size=3).tolist()) for fork in (1, 2, 62, 63, 64, 65, 66, 127, 128, 129)
    ]
    pairs += [(trunk[:fork], [5, 6]) for fork in (3, 30, 31, 90, 139, 140)]
    (model, context), theirs = load(zoo("qwen3_5"), mesh=mesh, trained=True), load_torch(zoo("qwen3_5"))
    gradients, losses, _ = gradients_of(model, context, pairs, 176)
    for own, pair in zip(losses, pairs, strict=True):
        (expected := -policy_of(theirs, *pair)[0]).sum().backward()
        np.testing.assert_allclose(own, expected.detach(), atol=1e-4)
    check_gradients(model, gradients, theirs, tmp_path)


@pytest.mark.parametrize("together", [False, True])
def test_a_line_holds_no_more_sequences_than_a_recurrent_layer_has_states_for(together):
    sequences = [TokenSequence.completing([1, number // 8], [number, 0]) for number in range(200)]
    groups = consecutive(200, 2 if together else 8)
    packed = pack(sequences, groups, BatchShape(2, 96, (24, 56), spacing=16), together=together)
    assert packed.target_count == 400
    for batch in (placed.batch for placed in packed.microbatches):
        assert batch.target_sequences.max() < most_sequences(batch.size, 16)


@pytest.mark.parametrize("name", ["qwen3_5", pytest.param("qwen4", marks=EXHAUSTIVE)])
@pytest.mark.slow
def test_states_follow_their_sequences_through_waits_refills_and_evictions(zoo, name):
    random = np.random.default_rng(0)
    prompts = [random.integers(VOCAB, size=size).tolist() for size in (40, 1, 17, 2)]
    prompts = [prompt for prompt in prompts for _ in range(3)]
    engine, theirs = config.JaxSampler(slots=5, cache_tokens=14 * 32), load_torch(zoo(name))
    options = {"samples": 12, "longest": 40, "max_new_tokens": 120, "samples_per_prompt": 3, "engine": engine}
    sampler, generate = make(zoo(name), range(1), **options)
    for prompt, reply in zip(prompts, generate(prompts, 0), strict=True):
        np.testing.assert_allclose(reply.logprobs, policy_of(theirs, prompt, reply.ids)[0].detach(), atol=1e-4)
    assert sampler.take_metrics()["sampler/evictions"] > 0


@pytest.mark.parametrize(
    ("name", "stop"),
    [
        ("qwen3_5", ["e", "s"]),
        *(pytest.param(x, [], marks=pytest.mark.slow) for x in ("qwen3_5_moe", "gemma4", "gpt_oss")),
        pytest.param("qwen4", [], marks=EXHAUSTIVE),
    ],
)
def test_an_episode_goes_on_from_its_state_whenever_its_answers_come(zoo, tmp_path, monkeypatch, name, stop):
    rollout = {"environment": Echo, "stop": stop, "engine": config.JaxSampler(slots=5)}
    episodes, stage = first_step(agent_config(config.GRPO, zoo, tmp_path, rollout=rollout, model=name))
    assert max(len(episode.turn_lengths) for episode in episodes) == 3
    assert_logprobs_are_torch_s(stage.actor.model.folder.name, episodes)
    monkeypatch.setenv("NAP", "0.05")
    with stage.running():
        again = stage.collector.collect(1, {"prompts": 0})[0].episodes
    assert [episode.as_line() for episode in again] == [episode.as_line() for episode in episodes]


@pytest.mark.slow
def test_a_dense_actor_packs_for_its_recurrent_critic(zoo, tmp_path):
    critic = config.Critic(zoo("qwen3_5", "score"))
    stage, _ = start(online_config(config.PPO, zoo, tmp_path, critic=critic, rollout={"samples_per_prompt": 8}))
    assert stage.shape.spacing and np.isfinite(stage.step(1).metrics["critic/loss"])


@pytest.mark.parametrize("name", ["qwen3_5_moe", "glm4_moe", "gpt_oss", "gemma4", "qwen4_moe"])
@pytest.mark.slow
@pytest.mark.exhaustive
def test_in_bfloat16_each_weight_gets_its_own_gradient(zoo, name):
    """Some stay in float32. All experts and keys are active, so that no rounding changes a choice."""
    all_active = {"num_experts_per_tok": 8} | ({"topk_group": 4} if name == "glm4_moe" else {})
    all_active |= {"indexer_budget": 300} if name == "qwen4_moe" else {}
    folder = zoo(name) if name == "gemma4" else zoo(name, **all_active)
    exact, rounded = (
        gradients_of(*load(folder, trained=True, dtype=x), branching_pairs())[0] for x in ("float32", "bfloat16")
    )
    largest = max(map(np.linalg.norm, exact.values()))
    bound = 0.3 if name == "gemma4" else 0.15  # On that one's six layers, PyTorch's bfloat16 is off by 0.19.
    for weight, expected in exact.items():
        assert np.linalg.norm(rounded[weight] - expected) < bound * np.linalg.norm(expected) + 1e-3 * largest, weight


def test_a_critic_with_lora_may_be_cut_before_its_first_attention_layer(zoo):
    options, context = config.Critic(zoo("qwen3_5"), num_layers=1, lora=config.LoRA(2)), Context.on_devices()
    critic = Pretrained("critic", open_model(options), options, context, head="linear", trained=True)
    assert "layers.delta.qkv.lora_a" in critic.network.trainable and len(critic.network.architecture.stacks) == 1
