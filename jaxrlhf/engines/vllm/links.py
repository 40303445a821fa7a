"""The ways by which weights reach the servers. Only the leader uses a link."""

import base64
import concurrent.futures
import contextlib
import functools
import json
import secrets
import shutil
import socket
import uuid
from collections.abc import Callable, Iterator
from pathlib import Path
from typing import Any, NamedTuple
from urllib.parse import urlsplit

import jax
import numpy as np
import safetensors.numpy

from jaxrlhf.engines.vllm import cuda
from jaxrlhf.engines.vllm.server import Server, ServerDown
from jaxrlhf.errors import RunError
from jaxrlhf.log import logger
from jaxrlhf.threads import in_background, side_by_side

_SECONDS_BETWEEN_LOOKS = 0.02
_SECONDS_TO_GREET = 5
_SECONDS_TO_JOIN = 60

Arrays = dict[str, Any]  # By vLLM's names. A tied embedding is one array under two.


class Link:
    """A sync is `begin`, `send` for each piece, and `end`. After a failure, `close` makes it ready for another."""

    name: str
    piece_bytes = 0  # A piece has one layer, or as many as fit.
    on_device = False  # Whether it sends JAX's arrays, or NumPy's.

    def __init__(self, servers: list[Server], folder: Path) -> None:
        self._servers = servers
        self._folder = folder

    def begin(self) -> None:
        pass

    def send(self, arrays: Arrays) -> None:
        raise NotImplementedError

    def end(self) -> None:
        pass

    def close(self) -> None:
        pass

    def _post(self, route: str, body: Any = None) -> None:
        side_by_side(lambda server: server.call("POST", route, body), self._servers)


class FileLink(Link):
    """Each piece is a file, and a reload of its own."""

    name = "files"
    piece_bytes = 1 << 30

    def send(self, arrays: Arrays) -> None:
        folder = self._folder / f"piece-{uuid.uuid4().hex}"  # A network file system would go by an old name's content.
        folder.mkdir()
        try:
            safetensors.numpy.save_file(arrays, folder / "model.safetensors", {"format": "pt"})
            make_readable(folder)
            self._post("/collective_rpc", {"method": "reload_weights", "kwargs": {"weights_path": str(folder)}})
        finally:
            shutil.rmtree(folder)


def make_readable(folder: Path) -> None:
    """The servers may run as another user. The folder above decides who gets this far."""
    folder.chmod(0o755)
    for file in folder.iterdir():
        file.chmod(0o644)


class _Worker(NamedTuple):
    server: Server
    reload: concurrent.futures.Future  # The server's answer, which comes when it has all the weights.
    connection: socket.socket


class SocketLink(Link):
    """Streams to each worker's plug-in, whose file describes the format."""

    name = "socket"

    def __init__(self, servers: list[Server], folder: Path) -> None:
        super().__init__(servers, folder)
        self._workers: list[_Worker] = []
        self._skipped: set[str] = set()

    def begin(self) -> None:
        side_by_side(self._connect, self._servers)

    def send(self, arrays: Arrays) -> None:
        names: dict[int, list[str]] = {}
        for name, array in arrays.items():
            names.setdefault(id(array), []).append(name)
        distinct = [(same, arrays[same[0]]) for same in names.values()]
        header = json.dumps([(same, array.dtype.name, array.shape) for same, array in distinct]).encode()
        parts = [len(header).to_bytes(8, "little"), header, *(array.ravel().view(np.uint8) for _, array in distinct)]
        side_by_side(functools.partial(self._write, parts), self._workers)

    def end(self) -> None:
        self.send({})
        skipped = {kind for worker in self._workers for kind in worker.reload.result()}
        self.close()
        if skipped - self._skipped:
            logger.warning(f"vLLM says that it did not reload the weights of its {', '.join(sorted(skipped))}.")
        self._skipped |= skipped

    def close(self) -> None:
        workers = self._workers
        self._workers = []
        for worker in workers:
            _hang_up(worker.connection)

    def _connect(self, server: Server) -> None:
        """The port is open until the workers have connected, and only one that knows the token is sent anything."""
        missing = server.call("GET", "/get_world_size")["world_size"]
        token = secrets.token_hex()
        with _listening_for(server) as listener:
            request = {"family": listener.family, "address": listener.getsockname(), "timeout": server.timeout}
            body = {"method": "receive_from_jaxrlhf", "args": [json.dumps(request | {"token": token})]}
            reload = in_background(lambda: _reload(server, body))
            while missing:
                if reload.done():
                    reload.result()
                    raise ServerDown(f"{server} did not connect to receive the weights.", server)
                connection = _accept(listener, token.encode())
                if connection:
                    connection.settimeout(server.timeout)
                    self._workers.append(_Worker(server, reload, connection))
                    missing -= 1

    def _write(self, parts: list[Any], worker: _Worker) -> None:
        try:
            for part in parts:
                worker.connection.sendall(part)
        except OSError as error:
            for other in self._workers:  # A server answers only when all its workers have stopped reading.
                if other.server is worker.server:
                    _hang_up(other.connection)
            worker.reload.result()  # Its own error says more.
            raise ServerDown(f"{worker.server} stopped taking weights ({error}).", worker.server) from error


def _reload(server: Server, body: dict[str, Any]) -> list[str]:
    """Gives the kinds of module that were skipped."""
    answers = server.call("POST", "/collective_rpc", body)["results"]
    errors = [answer["error"] for answer in answers if "error" in answer]
    if errors:
        raise ServerDown(f"{server} did not get the weights ({errors[0]}).", server)
    return [kind for answer in answers for kind in answer["skipped"]]


@contextlib.contextmanager
def _listening_for(server: Server) -> Iterator[socket.socket]:
    """Beside the server's own Unix socket, or else on the address from which this machine reaches it."""
    address: Any
    if server.socket_file:
        family = socket.AF_UNIX
        file = server.socket_file.with_name("weights")
        file.unlink(missing_ok=True)
        address = str(file)
    else:
        url = urlsplit(server.url)
        try:
            port = url.port or socket.getservbyname(url.scheme)
            with socket.create_connection((url.hostname, port), _SECONDS_TO_GREET) as route:
                family = route.family
                address = (route.getsockname()[0], 0)
        except OSError as error:
            raise ServerDown(f"{server} cannot be reached ({error}).", server) from error
    with socket.create_server(address, family=family) as listener:
        listener.settimeout(_SECONDS_BETWEEN_LOOKS)
        yield listener


def _accept(listener: socket.socket, token: bytes) -> socket.socket | None:
    try:
        connection, _ = listener.accept()
    except TimeoutError:
        return None
    connection.settimeout(_SECONDS_TO_GREET)
    with contextlib.suppress(OSError):
        if secrets.compare_digest(connection.recv(len(token)), token):
            return connection
    connection.close()
    return None


def _hang_up(connection: socket.socket) -> None:
    with contextlib.suppress(OSError):
        connection.shutdown(socket.SHUT_RDWR)  # Unlike `close`, it also ends another thread's write.
    connection.close()


class NCCLLink(Link):
    """vLLM's own protocol. The trainer's first GPU is rank 0 of a group that has every server's workers."""

    name = "nccl"
    on_device = True

    def __init__(self, servers: list[Server], folder: Path) -> None:
        super().__init__(servers, folder)
        self._group: cuda.Group | None = None

    def begin(self) -> None:
        if not self._group:
            self._join()
        self._post("/start_weight_update")

    def send(self, arrays: Arrays) -> None:
        assert self._group
        update = {
            "names": list(arrays),
            "dtype_names": [array.dtype.name for array in arrays.values()],
            "shapes": [array.shape for array in arrays.values()],
        }
        bodies = {server: {"update_info": update} for server in self._servers}
        self._meet("/update_weights", bodies, functools.partial(self._group.broadcast, list(arrays.values())), None)

    def end(self) -> None:
        self._post("/finish_weight_update")

    def close(self) -> None:
        group = self._group
        self._group = None
        if group:
            in_background(group.abort)  # It may wait for the other ranks.

    def _join(self) -> None:
        side_by_side(_leave_group, self._servers)
        sizes = side_by_side(lambda server: server.call("GET", "/get_world_size")["world_size"], self._servers)
        ranks = 1 + sum(sizes)
        self._group = cuda.Group()
        shared = {"nccl_unique_id_b64": base64.b64encode(self._group.id).decode(), "world_size": ranks, "packed": False}
        bodies = {
            server: {"init_info": shared | {"rank_offset": 1 + sum(sizes[:index])}}
            for index, server in enumerate(self._servers)
        }
        join = functools.partial(self._group.join, jax.local_devices()[0], ranks)
        self._meet("/init_weight_transfer_engine", bodies, join, _SECONDS_TO_JOIN)

    def _meet(self, route: str, bodies: dict[Server, Any], own_part: Callable[[], None], timeout: float | None) -> None:
        """NCCL waits for ever for a rank that has gone, so the first failure on any side ends the wait."""
        calls = [
            in_background(functools.partial(server.call, "POST", route, body, timeout=timeout))
            for server, body in bodies.items()
        ]
        own = in_background(own_part)
        limit = 2 * (timeout or self._servers[0].timeout)
        done, waiting = concurrent.futures.wait([*calls, own], limit, concurrent.futures.FIRST_EXCEPTION)
        if own in done and isinstance(own.exception(), RunError):
            raise ServerDown(str(own.exception()))
        for call in done:
            call.result()
        if waiting:
            raise ServerDown(f"NCCL did not finish {route} within {limit:g} s.")


def _leave_group(server: Server) -> None:
    """A server of the user's may still be in an earlier group, or in the middle of an update."""
    try:
        server.call("POST", "/shutdown_weight_transfer_engine")
    except ServerDown:
        server.call("POST", "/finish_weight_update")
        server.call("POST", "/shutdown_weight_transfer_engine")


LINKS: dict[str, type[Link]] = {link.name: link for link in (NCCLLink, SocketLink, FileLink)}  # The fastest first.
