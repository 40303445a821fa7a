"""The servers of a run. The leader alone talks to them, and all hosts learn the outcome."""

import contextlib
import os
import shutil
import sys
import tempfile
from collections.abc import Callable, Iterator
from pathlib import Path
from typing import Any

import jax
from etils import epath

from jaxrlhf import config
from jaxrlhf.engines.vllm import cuda, gpus
from jaxrlhf.engines.vllm.managed import ManagedServer, SupervisedProcess, require_vllm
from jaxrlhf.engines.vllm.requirements import NCCL_CONFIG, Abilities, Requirements
from jaxrlhf.engines.vllm.server import Server, ServerDown
from jaxrlhf.errors import RunError, UserError
from jaxrlhf.hf.description import description_files, write_files
from jaxrlhf.hf.export import HubTensors, write_weights
from jaxrlhf.hf.pretrained import Pretrained
from jaxrlhf.log import logger
from jaxrlhf.models.network import without_adapters
from jaxrlhf.runtime import hosts
from jaxrlhf.runtime.attached import visible_gpus
from jaxrlhf.threads import side_by_side

_SHARED_MEMORY = "/dev/shm"
_LONGEST_SOCKET_PARENT = 48  # A socket's path has 103 bytes at most. Our folder and vLLM's names take 54.


class Fleet:
    def __init__(self, options: config.VLLM, actor: Pretrained, requirements: Requirements) -> None:
        self._options = options
        self._actor = actor
        self._requirements = requirements
        self.servers: list[Server] = [Server(url, options.timeout) for url in options.urls]
        self._failed: list[Server] = []
        self.abilities: list[Abilities] = []  # Of each server, once it is up.
        self._gives_back = False
        if not options.urls and (hosts.count() > 1 or actor.network.compute.platform.name == "tpu"):
            raise UserError("On several hosts or on a TPU, start the vLLM servers yourself and name them in VLLM.urls.")
        if options.remote_urls and not options.sync_dir and options.transfer == "files":
            raise UserError(f'VLLM.transfer="files" needs {self.lacks["files"]}.')

    @property
    def lacks(self) -> dict[str, str]:
        """For each transfer that is known not to be possible, what it needs."""
        lacks = {name: need for each in self.abilities for name, need in each.lacks.items()}
        options = self._options
        if options.remote_urls and not options.sync_dir:
            lacks["files"] = (
                f"VLLM.sync_dir, a folder that this machine and {options.remote_urls[0]} see under one path"
            )
        nccl_need = self._nccl_needs()
        if nccl_need:
            lacks["nccl"] = nccl_need
        return lacks

    def _nccl_needs(self) -> str | None:
        return gpus.nccl_needs(self._options, self._actor.network.compute.platform.name)

    @contextlib.contextmanager
    def running(self) -> Iterator[Path]:
        """Checks running servers, or else the settings for its own. Gives the folder for weights in transit."""
        with contextlib.ExitStack() as self._stack:
            if self._options.urls:
                self._check()
                self._stack.callback(self._leave)
            else:
                self._python = self._find_python()
                self._division = gpus.divide(self._options, visible_gpus())
                self._gives_back = self._options.sleep and bool(self._division.vllm_share)
                self._arguments("")  # Mistakes show before any weights are loaded.
            sync_folder = Path(hosts.on_leader(self._make_sync_folder))
            # With `sleep`, JAX takes memory as it loads, and vLLM would count that against its own share.
            if not (self._options.urls or self._options.sleep) and self._reads_the_actors_files():
                self._start()  # So they load while the run does.
            yield sync_folder

    def wait_until_up(self) -> None:
        """The actor must be loaded."""
        if not self.servers:
            self._start()
        if not self._options.urls and not self.abilities:
            try:
                for server in self._own:
                    server.wait_until_up()
            except ServerDown as error:
                raise RunError(f"{error} {server.last_words()}") from None
            self._check()

    def _check(self) -> None:
        found = hosts.on_leader(lambda: [self._requirements.check(server) for server in self.servers])
        self.abilities = [Abilities(*each) for each in found]

    def _start(self) -> None:
        where = "the CPU" if not self._division.vllm_share else f"GPUs {self._division.servers}"
        logger.info(f"Starting {self._options.data_parallel} vLLM server(s) on {where}.")
        # JAX takes its share of a card with its first array. vLLM would count that against its own, if it came later.
        jax.block_until_ready([jax.device_put(0, device) for device in self._actor.network.mesh.local_devices])
        arguments = self._arguments(str(self._write_model()))
        self._make_room()
        parent = None if len(os.fsencode(tempfile.gettempdir())) <= _LONGEST_SOCKET_PARENT else "/tmp"
        self._own = [
            ManagedServer(self._python, arguments, part, self._options.timeout, self._scratch(parent))
            for part in self._division.servers
        ]
        self.servers += self._own
        for server in self._own:
            self._stack.callback(server.stop)
            server.start()

    def _reads_the_actors_files(self) -> bool:
        actor = self._actor
        return actor.inventory.is_just_the_model(actor.network) and "://" not in actor.folder.files.address

    def on_leader(self, work: Callable[[], Any]) -> Any:
        """Like `hosts.on_leader`, and a `ServerDown` stays one on all hosts."""

        def attempt() -> dict[str, Any]:
            try:
                return {"result": work()}
            except ServerDown as error:
                if error.server and error.server not in self._failed:
                    self._failed.append(error.server)
                return {"down": str(error)}

        outcome = hosts.on_leader(attempt)
        if "down" in outcome:
            raise ServerDown(outcome["down"])
        return outcome["result"]

    def on_each(self, work: Callable[[Server], Any]) -> list[Any]:
        """On all servers at once."""
        return self.on_leader(lambda: side_by_side(work, self.servers))

    def pause(self) -> None:
        self._make_room()
        self.on_each(Server.pause)

    def resume(self) -> None:
        self._make_room()
        self.on_each(Server.resume)

    def _make_room(self) -> None:
        if self._gives_back:
            cuda.give_back_free_memory()

    def revive(self, *, everyone: bool = False) -> None:
        failed = self._failed
        self._failed = []

        def revive(server: Server) -> None:
            if everyone or server in failed or not server.is_healthy():
                server.revive()

        self._make_room()
        self.on_each(revive)

    def last_words(self) -> str:
        return hosts.on_leader(lambda: "\n".join(server.last_words() for server in self._failed))

    def _arguments(self, model: str) -> list[str]:
        options = self._options
        arguments = self._requirements.arguments(model, options.tensor_parallel, self._division.vllm_share)
        if self._actor.folder.family.config_type and not self._actor.options.trust_remote_code:
            raise UserError(
                f"vLLM reads the config of {self._actor.folder.name} with code from the model's own folder. "
                "If you trust that, set actor.trust_remote_code=True."
            )
        if self._gives_back:
            arguments.append("--enable-sleep-mode")
        if not self._nccl_needs():
            arguments += ["--weight-transfer-config", NCCL_CONFIG]
        if self._actor.options.trust_remote_code:
            arguments.append("--trust-remote-code")
        return [*arguments, *options.arguments]

    def _find_python(self) -> str:
        named = os.path.expanduser(self._options.python or sys.executable)
        python = os.path.abspath(shutil.which(named) or named)
        require_vllm(python)
        return python

    def _scratch(self, parent: str | None) -> Path:
        folder = Path(tempfile.mkdtemp(prefix="jaxrlhf-", dir=parent)).absolute()
        self._stack.callback(shutil.rmtree, folder, ignore_errors=True)
        self._stack.callback(SupervisedProcess(folder).end)
        return folder

    def _make_sync_folder(self) -> str:
        given = self._options.sync_dir and os.path.expanduser(self._options.sync_dir)
        if given and not os.path.isdir(given):
            raise UserError(f"VLLM.sync_dir is {given}, which is not a folder on this machine.")
        folder = self._scratch(given or (_SHARED_MEMORY if os.path.isdir(_SHARED_MEMORY) else None))
        if given:  # The servers may run as another user. The given folder's own permissions say who may look.
            folder.chmod(0o755)
        return str(folder)

    def _write_model(self) -> Path:
        """A folder to start from. It links to the actor's own weight files, where those have the right shapes."""
        actor = self._actor
        out = self._scratch(None)
        folder = actor.folder
        write_files(epath.Path(out), description_files(folder, is_classifier=False))
        if self._reads_the_actors_files():
            for file in folder.files.weight_files:
                (out / file.name).symlink_to(file)
        else:
            base = without_adapters(actor.weights)
            tensors = HubTensors(folder, actor.network, self._requirements.dtype)
            write_weights(epath.Path(out), [*tensors.merged(base), *tensors.unchanged(actor.inventory.carried)])
        return out

    def _leave(self) -> None:
        """The adapter's files are about to go."""
        for server in self.servers:
            if server.adapter and server.is_healthy():
                with contextlib.suppress(RunError):
                    server.unload_adapter()
