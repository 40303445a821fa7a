"""Sends the actor's weights to vLLM, through files in shared memory or in a shared folder."""

import itertools
import re
import shutil
import uuid
from collections.abc import Callable, Iterable
from pathlib import Path

from etils import epath

from jaxrlhf.engines.vllm.requirements import LORA_RANKS
from jaxrlhf.engines.vllm.server import Refused, Server
from jaxrlhf.errors import RunError, UserError
from jaxrlhf.hf import names
from jaxrlhf.hf.export import HubTensors, Tensor, write_adapter, write_safetensors
from jaxrlhf.hf.pretrained import Pretrained
from jaxrlhf.models.network import Weights, without_adapters
from jaxrlhf.runtime import hosts

PIECE_BYTES = 2 << 30  # The host holds one piece at a time: as arrays and as a file.

# Runs a function on every server, from the leader. All hosts call it.
OnServers = Callable[[Callable[[Server], None]], object]


class Transfer:
    """`folder` must be set before anything is sent."""

    def __init__(self, actor: Pretrained, on_servers: OnServers) -> None:
        self._actor, self._on_servers = actor, on_servers
        network = actor.network
        self._tensors = HubTensors(actor.folder, network, str(network.compute.dtype))
        self._head = f"{actor.folder.family.modules['unembedding']}.weight"
        # vLLM's Gemma 2 has no module for a head, and refuses one.
        self._unwanted = {self._head} if actor.folder.settings["model_type"] == "gemma2" else set()
        self.sends_adapter = self._vllm_takes_the_adapter()
        self.folder = Path()
        self.bytes_sent = 0  # By the last call of `send`.

    def _vllm_takes_the_adapter(self) -> bool:
        """Otherwise it is merged, and the whole model is sent."""
        network = self._actor.network
        has_kernel = network.compute.dtype != "float32" or network.compute.platform.name == "cpu"
        adapters = network.adapters
        fits = adapters is not None and adapters.rank <= LORA_RANKS[-1] and not adapters.saved_whole
        return fits and has_kernel and self._actor.folder.family.vllm_lora

    def require_room(self) -> None:
        needed = max(map(_size, pieces(self._whole_model(self._actor.network.shapes))))
        if (free := shutil.disk_usage(self.folder).free) < needed:
            raise UserError(
                f"Weights pass through {self.folder.parent} in pieces of {needed >> 20} MiB, but it has {free >> 20} "
                "MiB free. Set VLLM.sync_dir to another folder, or in Docker raise --shm-size."
            )

    def send(self, weights: Weights, stamp: str, *, with_base: bool) -> None:
        """`with_base` is for servers that may not hold the frozen weights under the adapter."""
        self.bytes_sent = 0
        self._on_servers(lambda server: server.set_stamp("changing"))
        if not self.sends_adapter:
            self._send_model(weights)
        else:
            if with_base:
                self._send_model(without_adapters(weights))
            self._send_adapter(weights)
        self._on_servers(lambda server: server.set_stamp(stamp))

    def _send_model(self, weights: Weights) -> None:
        tensors = self._whole_model(weights)
        require_complete(tensors, self._actor.inventory.language_tensors(self._actor.network) - self._unwanted)
        # A pause also empties the prefix cache, which holds the old weights' keys and values.
        self._on_servers(lambda server: server.call("POST", "/pause?mode=wait"))
        for piece in pieces(tensors):
            self._send_piece(piece)
        self._on_servers(lambda server: server.call("POST", "/resume"))

    def _send_piece(self, piece: list[Tensor]) -> None:
        folder = self._write("piece", lambda out: write_safetensors(out / "model.safetensors", piece))
        reload = {"method": "reload_weights", "kwargs": {"weights_path": str(folder)}}
        try:
            self._on_servers(lambda server: server.call("POST", "/collective_rpc", reload))
        finally:
            if hosts.is_leader():
                shutil.rmtree(folder)
        self.bytes_sent += _size(piece)

    def _write(self, kind: str, write: Callable[[epath.Path], None]) -> Path:
        """Under a new name each time: a network file system, or the prefix cache, would go by an old one."""
        folder = self.folder / f"{kind}-{hosts.on_leader(lambda: uuid.uuid4().hex)}"
        hosts.on_leader(folder.mkdir)
        write(epath.Path(folder))
        for path in [folder, *folder.iterdir()] if hosts.is_leader() else ():
            path.chmod(0o755 if path.is_dir() else 0o644)  # `self.folder` decides who gets this far.
        return folder

    def _whole_model(self, weights: Weights) -> list[Tensor]:
        tensors = list(self._tensors.merged(weights))
        tensors += self._tensors.tied_head(tensors)  # Unless it is sent too, vLLM keeps the old output head.
        return [tensor for tensor in tensors if tensor[0] not in self._unwanted]

    def _send_adapter(self, weights: Weights) -> None:
        network, family = self._actor.network, self._actor.folder.family
        tensors = list(self._tensors.adapter(weights))
        trained = (names.Stored.of(family, network.described[name]) for name in network.trainable)
        require_complete(tensors, (names.peft_name(tensor) for each in trained for tensor in each.all_names))
        folder = self._write("adapter", lambda out: write_adapter(out, self._tensors, weights))

        def load(server: Server) -> None:
            unload_adapter(server)
            server.call("POST", "/v1/load_lora_adapter", {"lora_name": folder.name, "lora_path": str(folder)})
            server.adapter = folder.name

        self._on_servers(load)
        for old in self.folder.glob("adapter-*") if hosts.is_leader() else ():
            if old != folder:  # The newest stays, as vLLM may read it again.
                shutil.rmtree(old)
        self.bytes_sent += _size(tensors)


def unload_adapter(server: Server) -> None:
    adapter, server.adapter = server.adapter, None
    try:
        if adapter:
            server.call("POST", "/v1/unload_lora_adapter", {"lora_name": adapter})
    except Refused as error:
        if error.status != 404:  # A server that has restarted has lost it already.
            raise


def require_complete(tensors: list[Tensor], expected: Iterable[str]) -> None:
    if missing := sorted(set(expected) - {name for name, _, _ in tensors}):
        raise RunError(f"The weights for vLLM lack {len(missing)} tensor(s), such as {missing[0]}. None was sent.")


def pieces(tensors: list[Tensor]) -> list[list[Tensor]]:
    """Whole layers only. vLLM keeps a module that a reload leaves out, but ruins one of which it gets a part."""

    def layer(tensor: Tensor) -> int:
        number = re.search(r"\.(\d+)\.", tensor[0])
        return int(number[1]) if number else -1

    found: list[list[Tensor]] = []
    for _, members in itertools.groupby(sorted(tensors, key=layer), layer):
        whole = list(members)
        if found and _size(found[-1]) + _size(whole) <= PIECE_BYTES:
            found[-1] += whole
        else:
            found.append(whole)
    return found


def _size(tensors: list[Tensor]) -> int:
    return sum(size for _, size, _ in tensors)
