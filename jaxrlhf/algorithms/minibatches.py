"""Divides a step's episodes among its optimiser updates."""

from typing import NamedTuple

import numpy as np

from jaxrlhf import config
from jaxrlhf.objectives.losses import averaging_weights
from jaxrlhf.rollout.batch import EpisodeBatch


class Minibatch(NamedTuple):
    chosen: np.ndarray  # [episodes]: a mask of those that are in the minibatch.
    token_weight: np.ndarray  # [episodes]: the share of the loss that each of its tokens has, or 0 if it is not chosen.


def minibatches_of(settings: config.Online, step: int, batch: EpisodeBatch, has_loss: np.ndarray) -> list[Minibatch]:
    """The minibatches of all epochs, in order. Each epoch shuffles whole groups, so most still share their prompt.

    `has_loss` is a mask of the episodes to train on. A minibatch with no token to train on is left out.
    """
    if settings.mask_unfinished:
        has_loss = has_loss & batch.finished
    indices = np.arange(len(batch.episodes))
    most_tokens = max(task.rollout.sampled_tokens for task in settings.trained_tasks)
    minibatches = []
    for epoch in range(settings.update_epochs):
        random = np.random.default_rng([settings.seed, step, epoch])
        order = random.permutation(batch.by_group(indices)).ravel()
        for part in np.array_split(order, settings.minibatches):
            chosen = np.isin(indices, part)
            lengths = np.where(chosen & has_loss, batch.lengths, 0)
            if lengths.any():
                weights = averaging_weights(lengths, settings.loss_average, most_tokens)
                minibatches.append(Minibatch(chosen, weights))
    return minibatches
