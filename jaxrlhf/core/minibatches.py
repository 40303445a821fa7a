"""Divides a step's episodes among its optimiser updates."""

from typing import NamedTuple

import numpy as np

from jaxrlhf import config
from jaxrlhf.objectives.losses import averaging_weights
from jaxrlhf.rollout.batch import EpisodeBatch


class Minibatch(NamedTuple):
    chosen: np.ndarray  # [episodes]
    weight: np.ndarray  # [episodes, tokens]: each token's share of the loss, and 0 outside the minibatch.


def minibatches_of(settings: config.Online, step: int, batch: EpisodeBatch, scored: np.ndarray) -> list[Minibatch]:
    """In order. Each epoch shuffles whole groups, so that most still share their prompt."""
    has_loss = batch.mask if isinstance(settings, config.Distill) else scored  # A teacher needs no score.
    has_loss = has_loss & batch.finished[:, None] if settings.mask_unfinished else has_loss
    indices, minibatches = np.arange(len(scored)), []
    for epoch in range(settings.update_epochs):
        order = np.random.default_rng([settings.seed, step, epoch]).permutation(batch.by_group(indices)).ravel()
        for part in np.array_split(order, settings.minibatches):
            chosen = np.isin(indices, part)
            if (own := has_loss & chosen[:, None]).any():
                minibatches.append(Minibatch(chosen, averaging_weights(own, settings.loss_average)))
    return minibatches
