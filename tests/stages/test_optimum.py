"""A task small enough to enumerate, whose best policy is known: the reference tilted by exp(reward / coefficient)."""

import itertools

import numpy as np
import pytest
import torch

from jaxrlhf import config
from tests.harness import by_hub_name, start
from tests.marks import exhaustive
from tests.stages.plain_torch import policy_of
from tests.tiny import load_torch, write_jsonl

pytestmark = pytest.mark.usefixtures("few_devices")
TOKENS, PROMPT = 4, [1]
# The stop token is 0, and a reply has up to three tokens.
REPLIES = [
    list(reply)
    for length in (1, 2, 3)
    for reply in itertools.product(range(TOKENS), repeat=length)
    if 0 not in reply[:-1] and (length == 3 or reply[-1] == 0)
]


def toy_reward(completion_ids):
    return [0.6 * ids.count(2) + 0.9 * (ids[:2] == [3, 1]) - 0.5 * (ids[-1] == 3) for ids in completion_ids]


def probabilities(model):
    with torch.no_grad():
        return np.array([policy_of(model, PROMPT, reply)[0].sum().exp().item() for reply in REPLIES])


def divergence(p, q):
    return float((p * np.log(p / q)).sum())


def train(kind, zoo, folder, steps, optimizer, **options):
    path = zoo(vocab_size=TOKENS, num_hidden_layers=1)
    group = 1 if kind is config.PPO else 8
    settings = kind(
        folder / "run",
        steps=steps,
        actor=config.Model(path, optimizer=optimizer),
        data=[config.Source(write_jsonl(folder / "prompt.jsonl", [{"text": "<s>"}]))],
        rewards=[config.RewardFunction(toy_reward)],
        rollout=config.Rollout(64 // group, samples_per_prompt=group, max_new_tokens=3),
        **options | ({"critic": config.Critic(optimizer=config.Optimizer(1e-2))} if kind is config.PPO else {}),
    )
    stage, _ = start(settings)
    metrics = [stage.step(step).metrics for step in range(1, steps + 1)]
    model, reference = load_torch(path), probabilities(load_torch(path))
    weights = by_hub_name(stage.actor.model, stage.actor.model.weights)
    model.load_state_dict({name: torch.tensor(array) for name, array in weights.items()})
    assert reference.sum() == pytest.approx(1, abs=1e-5)
    return probabilities(model), reference, metrics


def tilted(reference, coefficient):
    weights = reference * np.exp(np.array(toy_reward(REPLIES)) / coefficient)
    return weights / weights.sum()


@pytest.mark.parametrize(("kind", "options"), [(config.PPO, {}), *exhaustive((config.GRPO, {"advantage": "rloo"}))])
@pytest.mark.slow
def test_the_policy_approaches_the_known_optimum(zoo, tmp_path, kind, options):
    kl = config.KL(0.4, estimator="k1", placement="reward")
    policy, reference, _ = train(kind, zoo, tmp_path, 200, config.Optimizer(4e-3, schedule="linear"), kl=kl, **options)
    before, after = (divergence(one, tilted(reference, 0.4)) for one in (reference, policy))
    print(f"KL to the optimum: {before:.3f} at the start, {after:.4f} at the end")
    assert before > 0.5 and after < 0.01
    assert min(divergence(policy, tilted(reference, other)) for other in (0.3, 0.55)) > 0.03


@pytest.mark.parametrize("first", [*exhaustive(0.15), 2.0])
@pytest.mark.slow
def test_adaptive_kl_settles_on_its_target_from_either_side(zoo, tmp_path, first):
    kl = config.KL(first, target=0.5, horizon=400)
    _, reference, metrics = train(config.PPO, zoo, tmp_path, 400, config.Optimizer(1e-3), kl=kl)
    reached, coefficient = (np.mean([line[name] for line in metrics[-150:]]) for name in ("kl/mean", "kl/coef"))
    right = min(np.linspace(0.1, 2, 200), key=lambda guess: abs(divergence(tilted(reference, guess), reference) - 0.5))
    print(f"KL {reached:.3f} at coefficient {coefficient:.3f}; in theory {right:.3f}")
    assert not 0.5 < first / right < 2
    assert reached == pytest.approx(0.5, rel=0.1) and coefficient == pytest.approx(right, rel=0.15)
