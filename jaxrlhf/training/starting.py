"""The first steps of any run, a stage's or a `Policy`'s: the devices, the record and the folder's lock."""

import contextlib
import logging
from collections.abc import Callable, Iterator
from typing import Any, TypeVar

from jaxrlhf.engines.vllm.gpus import leave_room_for_vllm
from jaxrlhf.errors import UserError
from jaxrlhf.log import log_to_console, logger, unrecorded_warnings
from jaxrlhf.runtime import hosts
from jaxrlhf.runtime.allocator import collect_garbage_less_often, keep_freed_memory
from jaxrlhf.runtime.attached import warn_of_mixed_cuda
from jaxrlhf.runtime.context import Context
from jaxrlhf.runtime.host_memory import allow_pinning_all_memory
from jaxrlhf.runtime.mesh import devices_in_words
from jaxrlhf.runtime.programs import use_compilation_cache
from jaxrlhf.runtime.storage_failures import mute_orbax_tracebacks
from jaxrlhf.storage.record import changes_between
from jaxrlhf.storage.recorded_settings import by_path
from jaxrlhf.storage.run_folder import RunFolder
from jaxrlhf.training.state import Settings

Made = TypeVar("Made")


def start_devices(settings: Settings) -> Context:
    """Sets this process up to run programs."""
    log_to_console()
    unrecorded_warnings.clear()  # They are of something that this process did before.
    mute_orbax_tracebacks()
    keep_freed_memory()
    collect_garbage_less_often()
    allow_pinning_all_memory()
    leave_room_for_vllm(settings)
    context = Context.on_devices(settings.mesh, settings.microbatch_tokens)
    if not hosts.is_leader():
        logger.setLevel(logging.ERROR)
    logger.info(f"Running on {devices_in_words(context.mesh)}.")
    warn_of_mixed_cuda()
    use_compilation_cache()
    return context


def make_on_all_hosts(make: Callable[[], Made], context: Context) -> Made:
    """Calls `make` on each host. All hosts raise one host's `UserError`, and none uses a kernel that fails on one."""
    resident_bytes = dict(context.resident_bytes)
    made = hosts.on_each(make)
    failures = hosts.gather(context.failed_kernels)
    if all(own.keys() == failures[0].keys() for own in failures):
        return made
    context.failed_kernels = {kernel: why for own in failures for kernel, why in own.items()}
    logger.warning(f"No host uses these kernels, as they fail on some: {', '.join(context.failed_kernels)}.")
    context.resident_bytes = resident_bytes
    return hosts.on_each(make)


def record_of_all_hosts(own_record: Callable[[], dict[str, Any]]) -> dict[str, Any]:
    """Returns the record, and raises on all hosts if any host's differs."""
    records = hosts.gather_results(own_record)
    for host, record in enumerate(records):
        changes = changes_between(records[0], record, between_hosts=True)
        if changes:
            raise UserError(f"Host {host} differs from host 0: {'; '.join(changes)}.")
    return records[0]


@contextlib.contextmanager
def holding(folder: RunFolder) -> Iterator[None]:
    """Locks the folder. Each host writes its own part of a checkpoint, so all must see the same one."""
    with contextlib.ExitStack() as stack:
        hosts.on_leader(lambda: stack.enter_context(folder.locked()))
        apart = hosts.not_sharing(folder.path)
        if apart:
            raise UserError(f"Host {apart[0]} does not see host 0's run folder. Use gs:// or a shared file system.")
        hosts.on_leader(folder.warn_of_soft_delete)
        yield


def tell_of_open_settings(record: dict[str, Any]) -> None:
    used = by_path(record["config"])
    shown = [f"{path}={used[path]}" for path in record["given"] if path.endswith(("learning_rate", "_correction"))]
    if shown:
        logger.info(f"The config leaves these settings open, so the run uses: {', '.join(shown)}.")
