"""Chooses a kernel, which must first agree with its reference on the device that will run it."""

import functools
import importlib
from collections.abc import Callable, Collection, Sequence
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
import numpy as np

from jaxrlhf.errors import RunError, UserError
from jaxrlhf.log import logger
from jaxrlhf.runtime.context import Context
from jaxrlhf.runtime.platform import Platform

PLAIN = "plain"  # The name of every reference.
LARGEST_HOPPER_HEAD = 256  # The sums of a larger one would not fit the registers.


class Candidate(NamedTuple):
    name: str
    needs: dict[str, bool]  # Each requirement in words, and whether it is met.


class Trial(NamedTuple):
    """A small piece of work, on which a kernel is compared with its reference."""

    run: Callable[..., list[jax.Array]]  # Takes a kernel's name and then the inputs.
    inputs: tuple[Any, ...]

    def compiled(self, kernel: str, device: Any) -> Callable[[], list[jax.Array]]:
        inputs = jax.device_put(self.inputs, device)
        program = jax.jit(self.run, static_argnums=0).lower(kernel, *inputs).compile()
        return lambda: jax.block_until_ready(program(*inputs))

    def difference(self, kernel: str, device: Any) -> float:
        return difference(self.compiled(kernel, device)(), self.compiled(PLAIN, device)())


def difference(found: Sequence[jax.Array], expected: Sequence[jax.Array]) -> float:
    """The largest error in any array, as a share of that array's largest value."""
    pairs = [(np.asarray(ours, float), np.asarray(theirs, float)) for ours, theirs in zip(found, expected, strict=True)]
    errors = [np.abs(ours - theirs).max() / np.abs(theirs).max() for ours, theirs in pairs]
    return float(np.nan_to_num(errors, nan=np.inf).max())


def tolerance(dtype: Any, device: Any) -> float:
    """An accelerator's kernels may multiply float32 in bfloat16."""
    return 1e-4 if device.platform == "cpu" and dtype == jnp.float32 else 0.05


def choose(
    setting: str,
    wanted: str,
    candidates: Sequence[Candidate],
    uses: Collection[Any],
    difference_in: Callable[..., float],
    dtype: Any,
    context: Context,
) -> str:
    """The kernel that `setting` names, or for "auto" the first that applies and agrees with its reference.

    `difference_in(kernel, use, dtype, platform, device)` gives the kernel's difference from the reference.
    """
    platform = context.platform
    device = context.proof_device
    for name, needs in candidates:
        if name != wanted and not (wanted == "auto" and name in platform.kernels):
            continue
        missing = [need for need, is_met in needs.items() if not is_met]
        if missing:
            if name == wanted:
                raise UserError(f"{setting}={name!r} needs {missing[0]}. Use 'auto' or 'plain'.")
            logger.info(f"{setting}={name!r} is not used, as it needs {missing[0]}.")
            continue
        label = f"{setting}={name!r}"
        failure = context.failed_kernels.get(label)
        if device and not failure:
            differences = (difference_in(name, use, dtype, platform, device) for use in uses)
            failure = failure_of(functools.partial(max, differences), tolerance(dtype, device))
        if not failure:
            return name
        if name == wanted:
            raise RunError(f"The kernel {label} {failure}. Set {setting}='plain' or 'auto', and please report this.")
        if label not in context.failed_kernels:
            logger.warning(f"The kernel {label} {failure}. The run goes on without it, more slowly. Please report it.")
        context.failed_kernels[label] = failure
    return PLAIN


def failure_of(measure: Callable[[], float], bound: float) -> str | None:
    """Why a check failed, in words that follow a kernel's name. None if it passed."""
    try:
        error = measure()
    except Exception as problem:  # Tracing, lowering and each compiler raise kinds of their own.
        return f"does not run here ({type(problem).__name__}: {str(problem).strip()[:500]})"
    return f"differs from the plain one by {error:.1%} here" if error > bound else None


def kernel_module(job: str, kernel: str) -> Any:
    return importlib.import_module(f"jaxrlhf.kernels.{job}.{kernel}")  # Only when needed, as Pallas takes a while.


def hopper_needs(dtype: Any, platform: Platform) -> dict[str, bool]:
    """What every kernel in Mosaic GPU needs."""
    return {
        "a Hopper GPU, such as an H100": "hopper" in platform.kernels,
        "JAX 0.11.2 or later, which needs Python 3.12": jax.__version_info__ >= (0, 11, 2),
        "dtype='bfloat16'": dtype == jnp.bfloat16 or platform.interprets_pallas,
    }
