"""What we know of each TPU generation."""

import glob
import math
import re
from typing import NamedTuple

from jaxrlhf.errors import UserError


class Generation(NamedTuple):
    device_kind: str
    compiler_name: str
    memory_gib: float  # What programs can use of a chip's memory.
    teraflops: int  # In bfloat16.
    is_3d: bool  # A three-dimensional torus, whose slices are named by cores, two to a chip.


GENERATIONS = {
    "v4": Generation("TPU v4", "v4", 30.75, 275, True),
    "v5e": Generation("TPU v5 lite", "v5e", 15.75, 197, False),
    "v5p": Generation("TPU v5", "v5", 95.0, 459, True),
    "v6e": Generation("TPU v6 lite", "v6e", 31.25, 918, False),
}


# These keep libtpu from asking a cloud metadata server. On a pod they would keep the hosts from finding each other.
WITHOUT_A_TPU = {
    "TPU_SKIP_MDS_QUERY": "1",
    "TPU_ACCELERATOR_TYPE": "v5litepod-4",
    "TPU_WORKER_HOSTNAMES": "localhost",
    "ALLOW_MULTIPLE_LIBTPU_LOAD": "true",
}


def has_tpu_devices() -> bool:
    return bool(glob.glob("/dev/accel[0-9]*") or glob.glob("/dev/vfio/[0-9]*"))


def generation_of(device_kind: str) -> Generation | None:
    return next((generation for generation in GENERATIONS.values() if generation.device_kind == device_kind), None)


def parse_slice(name: str) -> tuple[Generation, str]:
    """A name such as "v5e-16" to its generation, and to the compiler's name for it, such as "v5e:4x4"."""
    match = re.fullmatch(r"(v\w+)-(\d{1,5})", name.replace("v5litepod", "v5e"))
    if not match or match[1] not in GENERATIONS:
        raise UserError(f"--topology takes a name such as v5e-16, of {', '.join(GENERATIONS)}; not {name!r}.")
    generation = GENERATIONS[match[1]]
    sizes = [2**power for power in (range(3, 13) if generation.is_3d else range(2, 9))]
    if int(match[2]) not in sizes:
        raise UserError(f"{match[1]} slices can be planned in the sizes {', '.join(map(str, sizes))}.")
    chips, sides = int(match[2]) // (1 + generation.is_3d), [2, 2, 1] if generation.is_3d else [2, 2]
    while math.prod(sides) < chips:
        sides[len(sides) - 1 - sides[::-1].index(min(sides))] *= 2
    return generation, f"{generation.compiler_name}:{'x'.join(map(str, sides))}"
