"""Names, converts and orders the actor's weights for vLLM, and sends them over a link."""

import concurrent.futures
import functools
import itertools
import re
import shutil
import uuid
from collections.abc import Iterable
from pathlib import Path

from etils import epath

from jaxrlhf import config
from jaxrlhf.engines.vllm.fleet import Fleet
from jaxrlhf.engines.vllm.links import LINKS, Arrays, FileLink, Link, make_readable
from jaxrlhf.engines.vllm.requirements import LORA_RANKS
from jaxrlhf.engines.vllm.server import Server
from jaxrlhf.errors import RunError, UserError
from jaxrlhf.hf import names
from jaxrlhf.hf.export import HubTensors, Tensor, write_adapter
from jaxrlhf.hf.pretrained import Pretrained
from jaxrlhf.models.network import Weights, without_adapters
from jaxrlhf.runtime import hosts
from jaxrlhf.threads import in_background

_GPT_OSS_EXPERTS = re.compile(r"(.*\.mlp\.experts)\.((?:gate_up|down)_proj(?:_bias)?)")


def adapter_rank(actor: Pretrained, options: config.VLLM) -> int | None:
    """If vLLM takes the adapter itself, which it does only as a file. Otherwise the merged model is sent."""
    compute = actor.network.compute
    adapters = actor.network.adapters
    if not adapters or adapters.rank > LORA_RANKS[-1] or adapters.saved_whole or not actor.folder.family.vllm_lora:
        return None
    # vLLM reads PEFT's adapters on experts for few families. On a CPU, it cannot run experts with LoRA on at all.
    if adapters.on_experts or (actor.network.architecture.expert_layers and compute.platform.name == "cpu"):
        return None
    has_kernel = compute.dtype != "float32" or compute.platform.name == "cpu"
    shares_a_folder = options.sync_dir or not options.remote_urls
    return adapters.rank if has_kernel and shares_a_folder else None


class Transfer:
    """All hosts make the same calls. Before anything is sent, `folder` must be set and `use` called."""

    def __init__(self, actor: Pretrained, options: config.VLLM, fleet: Fleet) -> None:
        self._actor = actor
        self._options = options
        self._fleet = fleet
        network = actor.network
        self._tensors = HubTensors(actor.folder, network, str(network.compute.dtype))
        self._head = f"{actor.folder.family.modules['unembedding']}.weight"
        self._model_type = actor.folder.settings["model_type"]
        # vLLM's Gemma 2 has no module for a head, and refuses one.
        self._unwanted = {self._head} if self._model_type == "gemma2" else set()
        self._sends_adapter = bool(adapter_rank(actor, options))
        self.folder = Path()
        self.link: Link | None = None
        self.bytes_sent = 0  # By the last call of `send`.

    def links(self) -> list[Link]:
        """Those that the config allows and that may work, the fastest first."""
        wanted = self._options.transfer
        lacks = self._fleet.lacks
        allowed = list(LINKS) if wanted == "auto" else [wanted]
        links = [LINKS[name](self._fleet.servers, self.folder) for name in allowed if name not in lacks]
        if not links:
            raise UserError(" ".join(f'VLLM.transfer="{name}" needs {lacks[name]}.' for name in allowed))
        if isinstance(links[0], FileLink):
            hosts.on_leader(self._require_room)
        return links

    def use(self, link: Link) -> None:
        if isinstance(link, FileLink):
            hosts.on_leader(self._require_room)
        self.link = link

    def _require_room(self) -> None:
        tensors = self._whole_model(self._actor.network.shapes, on_device=False)
        needed = max(map(_size, pieces(tensors, FileLink.piece_bytes)))
        free = shutil.disk_usage(self.folder).free
        if free < needed:
            raise UserError(
                f"Weights pass through {self.folder.parent} in pieces of {needed >> 20} MiB, but it has {free >> 20} "
                "MiB free. Set VLLM.sync_dir to another folder, or in Docker raise --shm-size."
            )

    def send(self, weights: Weights, label: str, *, with_base: bool) -> None:
        """`with_base` is for servers that may not hold the frozen weights under the adapter."""
        assert self.link
        self.bytes_sent = 0
        tensors: list[Tensor] = []
        if with_base or not self._sends_adapter:
            sent = without_adapters(weights) if self._sends_adapter else weights
            tensors = self._whole_model(sent, on_device=self.link.on_device)
            require_complete(tensors, self._actor.inventory.language_tensors(self._actor.network) - self._unwanted)
        self._fleet.on_each(lambda server: server.set_label("changing"))
        self._fleet.pause()
        if tensors:
            self._send_model(tensors, self.link)
        if self._sends_adapter:
            self._send_adapter(weights)
        self._fleet.resume()
        self._fleet.on_each(lambda server: server.set_label(label))

    def _send_model(self, tensors: list[Tensor], link: Link) -> None:
        """A piece is gathered while the one before it is sent."""
        on_leader = self._fleet.on_leader
        sending: concurrent.futures.Future | None = None

        def wait() -> None:
            if sending:
                sending.result()

        try:
            on_leader(link.begin)
            for piece in pieces(tensors, link.piece_bytes):
                arrays = self._gathered(piece)
                on_leader(wait)
                if hosts.is_leader():
                    sending = in_background(functools.partial(link.send, arrays))
                self.bytes_sent += _size(piece)
            on_leader(wait)
            on_leader(link.end)
        except BaseException:
            link.close()
            raise

    def _gathered(self, piece: list[Tensor]) -> Arrays:
        fetched = {fetch: fetch() for fetch in dict.fromkeys(fetch for _, _, fetch in piece)}
        arrays: Arrays = {}
        for name, _, fetch in piece:
            stacked = _GPT_OSS_EXPERTS.fullmatch(name)
            if stacked and self._model_type == "gpt_oss":
                # A reload skips these without an error, unless they come an expert at a time.
                arrays |= {f"{stacked[1]}.{index}.{stacked[2]}": each for index, each in enumerate(fetched[fetch])}
            else:
                arrays[name] = fetched[fetch]
        return arrays

    def _whole_model(self, weights: Weights, *, on_device: bool) -> list[Tensor]:
        tensors = list(self._tensors.merged(weights, on_device=on_device))
        tensors += self._tensors.tied_head(tensors)  # Unless it is sent too, vLLM keeps the old output head.
        return [tensor for tensor in tensors if tensor[0] not in self._unwanted]

    def _send_adapter(self, weights: Weights) -> None:
        network = self._actor.network
        family = self._actor.folder.family
        tensors = list(self._tensors.adapter(weights))
        trained = (names.Stored.of(family, network.described[name]) for name in network.trainable)
        require_complete(tensors, (names.peft_name(tensor) for each in trained for tensor in each.all_names))
        # Under a new name each time: a network file system would go by an old one.
        folder = self.folder / f"adapter-{hosts.on_leader(lambda: uuid.uuid4().hex)}"
        hosts.on_leader(folder.mkdir)
        write_adapter(epath.Path(folder), self._tensors, weights)
        hosts.on_leader(lambda: make_readable(folder))

        def load(server: Server) -> None:
            server.unload_adapter()
            server.call("POST", "/v1/load_lora_adapter", {"lora_name": folder.name, "lora_path": str(folder)})
            server.adapter = folder.name

        self._fleet.on_each(load)
        if hosts.is_leader():
            for old in set(self.folder.glob("adapter-*")) - {folder}:  # vLLM may read the newest again.
                shutil.rmtree(old)
        self.bytes_sent += _size(tensors)


def require_complete(tensors: list[Tensor], expected: Iterable[str]) -> None:
    missing = sorted(set(expected) - {name for name, _, _ in tensors})
    if missing:
        raise RunError(f"The weights for vLLM lack {len(missing)} tensor(s), such as {missing[0]}. None was sent.")


def pieces(tensors: list[Tensor], most_bytes: int) -> list[list[Tensor]]:
    """Whole layers only. vLLM keeps a module that a reload leaves out, but ruins one of which it gets a part."""

    def layer(tensor: Tensor) -> int:
        number = re.search(r"\.(\d+)\.", tensor[0])
        return int(number[1]) if number else -1

    found: list[list[Tensor]] = []
    for _, members in itertools.groupby(sorted(tensors, key=layer), layer):
        whole = list(members)
        if found and _size(found[-1]) + _size(whole) <= most_bytes:
            found[-1] += whole
        else:
            found.append(whole)
    return found


def _size(tensors: list[Tensor]) -> int:
    return sum(size for _, size, _ in tensors)
