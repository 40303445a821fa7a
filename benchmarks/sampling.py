"""Drives the JAX sampler by itself, without episodes."""

import itertools
from collections.abc import Sequence

import numpy as np

from jaxrlhf.engines.engine import Request, Result
from jaxrlhf.engines.jax.sampler import Sampler
from jaxrlhf.rollout.group import shared_length


def seeded_requests(sampler: Sampler, prompts: Sequence[list[int]], temperature: float, *seeds: int) -> list[Request]:
    """Adjacent equal prompts are a group."""
    rollout, requests = sampler.decoding.rollout, list[Request]()
    own_seeds = np.random.SeedSequence(seeds).generate_state(len(prompts), np.uint64).tolist()
    for _, run in itertools.groupby(prompts):
        group = list(run)
        common = {"stop": rollout.stop, "shared": shared_length(group), "has_turns": rollout.has_turns}
        for episode, prompt in enumerate(group, len(requests)):
            seed = own_seeds[episode]
            requests.append(Request(prompt, seed, temperature, rollout.max_new_tokens, episode=episode, **common))
    return requests


def complete(sampler: Sampler, requests: Sequence[Request]) -> list[Result]:
    sampler.submit(requests)
    results: dict[Request, Result] = {}
    while len(results) < len(requests):
        results |= sampler.poll()
    sampler.interrupt()
    return [results[request] for request in requests]
