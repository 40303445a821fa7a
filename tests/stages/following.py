"""Runs online steps, and has the plain PyTorch version follow them."""

import numpy as np

from tests.harness import distance, start
from tests.stages.plain_torch import PlainOnline


def run_ours(settings):
    """The stage, its gradients, and for each step its outcome and what the plain version needs to follow it."""
    stage, gradients = start(settings)
    minibatches, texts, advantages = [], [], []

    def spy(owner, name, note):
        original = getattr(owner, name)
        setattr(owner, name, lambda *args, **kwargs: (result := original(*args, **kwargs), note(result, kwargs))[0])

    spy(stage, "_minibatches", lambda found, _: minibatches.extend(np.flatnonzero(m.weight.any(1)) for m in found))
    spy(stage.actor, "learn", lambda _, inputs: advantages.append(inputs["advantages"]))
    if settings.pretrain:
        spy(stage.actor._pretraining._stream, "take", lambda rows, _: texts.append([row.ids.tolist() for row in rows]))
    steps = []
    with stage.running():
        for step in range(1, settings.steps + 1):
            outcome = stage.step(step)
            scored = [index for index, line in enumerate(outcome.samples) if not np.isnan(line["reward"])]
            assert sorted(np.concatenate(minibatches)) == sorted(scored * settings.update_epochs)
            assert len(minibatches) == settings.update_epochs * settings.minibatches
            steps.append((outcome, list(minibatches), list(texts)))
            minibatches.clear(), texts.clear()
    return gradients, steps, advantages


def run_plain(settings, steps):
    plain = PlainOnline(settings)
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
