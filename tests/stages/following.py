"""Runs online steps, and has the plain PyTorch version follow them."""

from dataclasses import replace

import numpy as np

from jaxrlhf.data.order import Stream
from tests.harness import distance, start
from tests.stages.plain_torch import PlainOnline

TOLERANCE = 1e-4  # Of the largest entry of a gradient.


def run_ours(settings):
    """The gradients, each step's outcome with what the plain version needs to follow it, and the advantages."""
    stage, gradients = start(settings)
    steps, advantages, update = [], [], stage.actor.update
    stage.actor.update = lambda *arguments: advantages.append(arguments[3]) or update(*arguments)
    with stage.running():
        for step in range(1, settings.steps + 1):
            outcome, minibatches = stage.step(step), minibatches_of(settings, step)
            steps.append((outcome, minibatches, pretraining_ids(settings, stage.data.pretrain, step, len(minibatches))))
    return gradients, steps, advantages


def minibatches_of(settings, step):
    """Each update's samples. A resumed run must get the same, so this order can never change."""
    rollout, minibatches = settings.rollout, []
    groups = np.arange(rollout.prompts_per_step * rollout.samples_per_prompt).reshape(rollout.prompts_per_step, -1)
    for epoch in range(settings.update_epochs):
        order = np.random.default_rng([settings.seed, step, epoch]).permutation(groups)
        minibatches += np.array_split(order.ravel(), settings.minibatches)
    return minibatches


def pretraining_ids(settings, datasets, step, updates):
    if not settings.pretrain:
        return []
    size, stream = settings.pretrain.batch_size, Stream(datasets, [1], seed=settings.seed, mixing="batch", names=[""])
    positions = range((step - 1) * updates * size, step * updates * size, size)
    return [[row.ids.tolist() for row in stream.take(position, size)] for position in positions]


def with_options(settings, options):
    for path, value in options.items():
        name, _, rest = path.partition(".")
        settings = replace(settings, **{name: with_options(getattr(settings, name), {rest: value}) if rest else value})
    return settings


def check_options(base, options):
    """Our gradients are the plain version's with all the options, and not if it lacks any one of them."""
    gradients, steps, _ = run_ours(settings := with_options(base, options))
    assert worst_distance(gradients, run_plain(settings, steps)) < TOLERANCE
    for ignored in options:
        without = with_options(base, {name: value for name, value in options.items() if name != ignored})
        assert worst_distance(gradients, run_plain(without, steps)) > 10 * TOLERANCE, ignored
    return settings, gradients, steps


def run_plain(settings, steps, kind=PlainOnline):
    plain = kind(settings)
    for step, (outcome, minibatches, texts) in enumerate(steps, 1):
        plain.step(step, outcome.samples, minibatches, texts)
    return plain


def worst_distance(gradients, plain):
    pairs = [(gradients[role], getattr(plain, role).gradients) for role in gradients]
    if any(len(ours) != len(theirs) for ours, theirs in pairs):
        return np.inf
    updates = [update for pair in pairs for update in zip(*pair, strict=True)]
    # Where every token is clipped, the gradient is 0 and has no scale to measure by.
    return max(distance(ours, theirs) if has_any(theirs) else float(has_any(ours)) for ours, theirs in updates)


def has_any(gradient):
    return any(array.any() for array in gradient.values())
