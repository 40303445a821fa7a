"""Samples one of the model's turns."""

import dataclasses
from collections.abc import Awaitable, Callable

import numpy as np

from jaxrlhf.data.episode import Episode, StopReason
from jaxrlhf.engines.engine import Request, Result

Sample = Callable[[Request], Awaitable[Result]]


async def sample_turn(episode: Episode, request: Request, sample: Sample) -> StopReason:
    """Adds its tokens to the episode. A turn that is interrupted goes on under the next weights."""
    while True:
        result = await sample(request)
        episode.add_sampled(result.ids, result.logprobs, result.version, result.routing)
        if result.stop_reason:
            return result.stop_reason
        request = dataclasses.replace(request, sampled=[*request.sampled, *result.ids])


def seed_of_turn(seed: int, number: int) -> int:
    """A turn's seed, from its episode's `seed`. The first turn uses that as it is."""
    if not number:
        return seed
    return int(np.random.SeedSequence([seed, number]).generate_state(1, np.uint64)[0])
