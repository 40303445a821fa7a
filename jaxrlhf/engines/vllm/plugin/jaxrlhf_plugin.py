"""Lets vLLM's workers take weights from a socket: `--worker-extension-cls jaxrlhf_plugin.WeightReceiver`.

It runs in vLLM's environment, and needs neither JAX nor the rest of jaxrlhf. vLLM's internals are imported where they
are used, so that a version which has moved them still starts.

A worker connects to the trainer and sends the token that it was given. It then reads pieces until an empty one. A piece
is the length of a header in 8 bytes, the header, and its tensors' bytes. The header is JSON: for each tensor its names,
its dtype and its shape.
"""

import contextlib
import json
import logging
import socket
from collections.abc import Iterator
from typing import Any

import torch
from vllm.platforms import current_platform


class WeightReceiver:
    """vLLM mixes this into its worker, so `self` is the worker."""

    def receive_from_jaxrlhf(self: Any, request: str) -> dict[str, Any]:
        """A lost connection is an answer too: if a worker raises, vLLM 0.32 leaves the others' answers in its queue."""
        try:
            return {"skipped": _reload(self, json.loads(request))}
        except OSError as error:
            return {"error": str(error)}


def _reload(worker: Any, request: dict[str, Any]) -> list[str]:
    """Reloads the whole model. Gives the kinds of module whose weights vLLM left as they were."""
    model = worker.model_runner.get_model()
    with _connect(**request) as connection, _skipped_modules() as skipped:
        stream = _Stream(connection)
        worker.reload_weights(weights_iterator=iter(stream))
    if stream.error:
        raise stream.error
    if stream.sinks:  # vLLM 0.32 drops gpt-oss's during a reload, and takes them outside one.
        with torch.no_grad():
            model.load_weights(stream.sinks)
        skipped.discard("OAIAttention")
    with_weights = {type(module).__name__ for module in model.modules() if list(module.parameters(recurse=False))}
    return sorted(skipped & with_weights)


class _Stream:
    """If it breaks, it ends after its last whole piece. An error in a reload would leave the model unusable."""

    def __init__(self, connection: socket.socket) -> None:
        self._connection = connection
        self.error: OSError | None = None
        self.sinks: list[tuple[str, torch.Tensor]] = []

    def __iter__(self) -> Iterator[tuple[str, torch.Tensor]]:
        try:
            while piece := self._read_piece():
                self.sinks += [(name, tensor) for name, tensor in piece if name.endswith(".sinks")]
                while piece:
                    yield piece.pop(0)
        except OSError as error:
            self.error = error

    def _read_piece(self) -> list[tuple[str, torch.Tensor]]:
        length = int.from_bytes(self._fill(bytearray(8)), "little")
        piece = []
        for names, dtype, shape in json.loads(self._fill(bytearray(length))):
            tensor = torch.empty(shape, dtype=getattr(torch, dtype), device="cpu")
            self._fill(tensor.view(-1).view(torch.uint8).numpy())
            piece += [(name, tensor) for name in names]
        return piece

    def _fill(self, buffer: Any) -> Any:
        rest = memoryview(buffer)
        while rest:
            count = self._connection.recv_into(rest)
            if not count:
                raise ConnectionError("The trainer stopped sending weights.")
            rest = rest[count:]
        return buffer


@contextlib.contextmanager
def _connect(family: int, address: Any, token: str, timeout: float) -> Iterator[socket.socket]:
    with socket.socket(family) as connection:
        connection.settimeout(10)
        connection.connect(address if isinstance(address, str) else tuple(address))
        connection.settimeout(timeout)
        connection.sendall(token.encode())
        yield connection


@contextlib.contextmanager
def _skipped_modules() -> Iterator[set[str]]:
    """vLLM tells only its log."""
    from vllm.model_executor.model_loader.reload import layerwise

    names: set[str] = set()

    def note(record: logging.LogRecord) -> bool:
        if record.msg == "%s: Failed to load weights":
            names.add(record.getMessage().partition(":")[0])
        return True

    layerwise.logger.addFilter(note)
    try:
        yield names
    finally:
        layerwise.logger.removeFilter(note)


def _pack_experts_at_each_reload() -> None:
    """The CPU kernel reads experts in a packed form, which vLLM makes only when it sets the kernel up."""
    from vllm.model_executor.layers.fused_moe.unquantized_fused_moe_method import UnquantizedFusedMoEMethod

    set_up = UnquantizedFusedMoEMethod._setup_kernel

    def set_up_anew(method: Any, *arguments: Any, **options: Any) -> None:
        method.moe_kernel = None
        set_up(method, *arguments, **options)

    UnquantizedFusedMoEMethod._setup_kernel = set_up_anew


if current_platform.is_cpu():
    _pack_experts_at_each_reload()
