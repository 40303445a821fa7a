"""The machines that `--topology` names. Parsing a name does not start JAX."""

import math
import re
from typing import NamedTuple

from jaxrlhf.errors import UserError
from jaxrlhf.runtime.chips import GPUS, TPUS, Chip

GPUS_PER_HOST = 8
_TORI = ("v4", "v5p")  # Three-dimensional, and named by cores, two to a chip.
_MOST_GPUS = 4096


class Machine(NamedTuple):
    kind: str  # A key of `GPUS` or `TPUS`.
    size: int  # As in its name.

    def __str__(self) -> str:
        return f"{self.kind}-{self.size}"

    @property
    def is_gpu(self) -> bool:
        return self.kind in GPUS

    @property
    def is_torus(self) -> bool:
        return self.kind in _TORI

    @property
    def chip(self) -> Chip:
        return (GPUS | TPUS)[self.kind]

    @property
    def chips(self) -> int:
        return self.size // 2 if self.is_torus else self.size

    @property
    def tpu_topology(self) -> str:
        """The compiler's name for a slice, such as "v5e:4x4"."""
        sides = [2, 2, 1] if self.is_torus else [2, 2]
        while math.prod(sides) < self.chips:
            last_shortest = len(sides) - 1 - sides[::-1].index(min(sides))
            sides[last_shortest] *= 2
        generation = "v5" if self.kind == "v5p" else self.kind
        return f"{generation}:{'x'.join(map(str, sides))}"


def parse_topology(name: str) -> list[Machine]:
    """The machine of this name or, if the name has no count, the usual sizes of its kind in rising order."""
    kinds = [*GPUS, *TPUS]
    match = re.fullmatch(rf"({'|'.join(kinds)})(?:-(\d{{1,5}}))?", name.strip().lower().replace("v5litepod", "v5e"))
    if not match:
        raise UserError(f"--topology takes a name such as h100-8, v5e-16 or h100, of {', '.join(kinds)}; not {name!r}.")
    kind = match[1]
    if kind in GPUS:
        powers = range(11)
    elif kind in _TORI:
        powers = range(3, 13)
    else:
        powers = range(2, 9)
    sizes = [2**power for power in powers]
    if match[2] is None:
        return [Machine(kind, size) for size in sizes]
    size = int(match[2])
    if kind in TPUS and size not in sizes:
        raise UserError(f"{kind} slices can be planned in the sizes {', '.join(map(str, sizes))}.")
    if not 1 <= size <= _MOST_GPUS:
        raise UserError(f"From 1 to {_MOST_GPUS} GPUs can be planned, not {size}.")
    return [Machine(kind, size)]
