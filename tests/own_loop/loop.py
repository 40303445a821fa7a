"""A user's loop. As a program it has no `close`: python -m tests.own_loop.loop MODEL RUN_DIR [ADDRESS HOST]"""

import sys

import numpy as np

import jaxrlhf
from jaxrlhf import config
from tests.agents.helpers import Echo
from tests.functions import odd_share

PROMPTS = ["red cat", [{"role": "user", "content": "a blue bird sings"}], {"prompt": "dog", "answer": 3}]
OPTIMIZER = config.Optimizer(3e-3, epsilon=1e-2)


def open_policy(model, run_dir, *, optimizer=OPTIMIZER, lora=None, **options):
    options = {"max_tokens": 64, "microbatch_tokens": 64} | options
    return jaxrlhf.Policy(config.Model(model, optimizer=optimizer, lora=lora), run_dir, **options)


def train(policy, steps):
    """Its calls differ from step to step, and the last of each comes after the update."""
    while policy.step < steps:
        turns = {"environment": Echo, "max_new_tokens": 3} if policy.step == 2 else {"max_new_tokens": 6 + policy.step}
        episodes = policy.sample(PROMPTS[policy.step % 2 :], samples=3, **turns)
        rewards = np.reshape(odd_share([episode.completion_ids for episode in episodes]), (-1, 3))
        pairs = zip(policy.logprobs(episodes), episodes, strict=True)
        gap = max(np.abs(logprobs - episode.logprobs).max() for logprobs, episode in pairs)
        metrics = policy.forward_backward(episodes, (rewards - rewards.mean(1, keepdims=True)).ravel())
        metrics |= policy.optim_step() | {"reward/mean": rewards.mean(), "gap": gap}
        [shown] = policy.sample(["green"], max_new_tokens=4)
        policy.log(metrics | {"shown": sum(shown.completion_ids)})
        policy.save()


def main(model, run_dir, address=None, host=0):
    options = {}
    if address:
        import jax

        jax.distributed.initialize(address, 2, int(host), coordinator_bind_address=address)
        options["mesh"] = config.Mesh(fsdp=2, tensor=2)
    policy = open_policy(model, run_dir, **options)
    train(policy, 3)
    policy.export()
    if address:
        policy.forward_backward(policy.sample(PROMPTS, max_new_tokens=2), advantages=int(host))
    return policy


if __name__ == "__main__":
    sys.modules["torch"] = None  # As in a plain install. Importing it would take seconds.
    held_until_exit = main(*sys.argv[1:])
