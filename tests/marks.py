"""Marks for the cases of a parametrised test."""

import pytest

EXHAUSTIVE = [pytest.mark.slow, pytest.mark.exhaustive]


def tiered(names, quick, longest=()):
    """Cases that are slow, but for those named. The longest are exhaustive."""
    marks = dict.fromkeys(quick, ()) | dict.fromkeys(longest, EXHAUSTIVE)
    return [pytest.param(name, marks=marks.get(name, pytest.mark.slow)) for name in names]


def exhaustive(*cases):
    """Cases of a slow or a vLLM test that CI runs only once in four weeks."""
    return [pytest.param(*case if isinstance(case, tuple) else [case], marks=pytest.mark.exhaustive) for case in cases]
