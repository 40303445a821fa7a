"""Turns a failed allocation into one message that names the setting to change."""

import contextlib
import re
from collections.abc import Iterator
from typing import NamedTuple

from jaxrlhf.errors import HostError

PROGRAM_NOTE = "In the program: "  # Begins the note that a program adds to its errors.


class Advice(NamedTuple):
    """What to change, by where the memory ran out."""

    generation: str
    passes: str
    state: str


FOR_TRAIN = Advice(
    generation="Lower rollout.engine.slots or rollout.engine.cache_tokens, or raise rollout.engine.tensor.",
    passes=(
        "Lower microbatch_tokens, set the trained model's remat to True or 'offload', raise mesh.sequence, or allow "
        "fewer tokens in a sequence."
    ),
    state="Train with `lora`, set optimizer.offload, `quantize` the frozen weights, or raise mesh.fsdp.",
)
FOR_POLICY = FOR_TRAIN._replace(generation=FOR_TRAIN.generation.replace("rollout.", ""))
_SMALLER_WEIGHTS = "Use --quantize or --dtype bfloat16."
FOR_GENERATE = Advice("Lower --max-new-tokens or --samples.", "Lower --max-new-tokens.", _SMALLER_WEIGHTS)
FOR_SERVE = Advice("Lower --max-tokens or --slots.", "Lower --max-tokens.", _SMALLER_WEIGHTS)
FOR_SCORE = Advice("", "Lower --max-tokens.", _SMALLER_WEIGHTS)

_ACTIVITIES = {"generation": "generating", "passes": "running a model", "state": "placing weights or optimisers"}
# The status alone does not tell: a full disk is RESOURCE_EXHAUSTED too, and a late failure on CPU is INTERNAL.
_SIGNS = re.compile(
    r"out of memory(?! in memory space [sv]mem)"  # Those two are a TPU kernel's scratch space, which no setting sizes.
    r"|RESOURCE_EXHAUSTED.*(allocat|attempting to reserve|hbm)(?!.*[sv]mem)",
    re.IGNORECASE,
)


@contextlib.contextmanager
def allocating_for(place: str) -> Iterator[None]:
    """Marks work as one of `Advice`'s. Programs run asynchronously, so one may fail only where its result is read."""
    try:
        yield
    except Exception as error:
        if isinstance(error, MemoryError) or _is_from_a_device(error):
            vars(error).setdefault("place", place)
        raise


@contextlib.contextmanager
def explaining_out_of_memory(advice: Advice) -> Iterator[None]:
    try:
        yield
    except (RuntimeError, ValueError, MemoryError) as error:  # JAX raises each of the first two, by the call.
        notes = [note for note in getattr(error, "__notes__", ()) if note.startswith(PROGRAM_NOTE)]
        program = notes[0].removeprefix(PROGRAM_NOTE) if notes else None
        place = place_of_program(program) if program else vars(error).get("place")
        is_explained = bool(place) if isinstance(error, MemoryError) else _is_from_a_device(error)
        if not is_explained:
            raise
        where = f" while {_ACTIVITIES[place]}" if place else ""
        if program:
            where += f" (the program {program!r})"
        remedy = getattr(advice, place) if place else ""
        if not remedy:
            remedy = " ".join(filter(None, advice))
        cause = str(error).strip().partition("\n")[0][:300]  # XLA goes on to list every buffer.
        raise HostError(f"Out of memory{where}. {remedy} The allocator said: {cause or 'nothing'}") from error


def _is_from_a_device(error: Exception) -> bool:
    """Our own errors are left alone, though they may quote a reward function or a server that ran out of memory."""
    text = str(error)
    is_xla_error = type(error).__name__ == "JaxRuntimeError" or text.startswith("RESOURCE_EXHAUSTED")
    return is_xla_error and "Error writing" not in text and bool(_SIGNS.search(text))


def place_of_program(name: str) -> str:
    if re.match(r"(\d+-\w+ )?(sampler|prefill|decode)", name):
        return "generation"
    return "state" if name.endswith((" optimiser", " gradients", " update", "perturbation")) else "passes"
