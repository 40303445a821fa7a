"""The mesh over several TPU slices, on stand-ins for their chips."""

import dataclasses
import itertools

import pytest

from jaxrlhf import UserError, config
from jaxrlhf.runtime.mesh import make_mesh


@dataclasses.dataclass(frozen=True)
class Chip:
    id: int
    slice_index: int
    coords: tuple
    platform = "tpu"
    device_kind = "TPU v5 lite"
    core_on_chip = process_index = 0


CHIPS = [Chip(8 * s + 4 * x + y, s, (x, y, 0)) for s, x, y in itertools.product(range(2), range(2), range(4))]


def test_only_replicas_span_slices():
    devices = make_mesh(config.Mesh(4, expert=2), CHIPS).devices
    assert [{chip.slice_index for chip in replica.flat} for replica in devices] == [{0}, {0}, {1}, {1}]
    with pytest.raises(UserError, match="must be a multiple of 2"):
        make_mesh(config.Mesh(), CHIPS)
