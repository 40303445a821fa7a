"""Runs online steps, and has the plain PyTorch version follow them."""

from dataclasses import replace

import numpy as np

from tests.harness import distance, run_ours
from tests.stages.plain_torch import PlainOnline

TOLERANCE = 1e-4  # Of the largest entry of a gradient.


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
