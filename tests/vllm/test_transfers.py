"""The ways by which weights travel, and their failures. Without GPUs, only NCCL's library is a stand-in."""

import ctypes
import json
import os
import socket
import tempfile
import threading
import weakref

import pytest

import jaxrlhf
from jaxrlhf import config
from jaxrlhf.engines.vllm import cuda, links
from jaxrlhf.engines.vllm.fleet import Fleet
from jaxrlhf.engines.vllm.server import Server
from jaxrlhf.engines.vllm.transfer import Transfer
from tests.marks import exhaustive
from tests.vllm.helpers import (
    AT_THE_START,
    LATER,
    assert_private,
    attached,
    leave_out,
    running,
    send_to_server,
    train_soundly,
    vllm_config,
    without_repeats,
)

pytestmark = [pytest.mark.vllm, pytest.mark.usefixtures("few_devices")]


class Libraries:
    """NCCL and the driver, as C sees them: it reads each buffer through its pointer."""

    def __init__(self, folder):
        self.folder, self.peers, self.ranks = folder, [], []

    def __getattr__(self, name):
        assert name.startswith("cu")
        return lambda *arguments: 0

    def ncclGetUniqueId(self, pointer):
        path = f"{self.folder}/{len(os.listdir(self.folder))}"
        self.listener = socket.create_server(path, family=socket.AF_UNIX)
        ctypes.memmove(pointer, path.encode(), len(path))

    def ncclCommInitRank(self, pointer, ranks, unique_id, rank):
        with self.listener:
            self.peers = [self.listener.accept()[0] for _ in range(ranks - 1)]
        self.ranks = sorted([[rank, ranks], *(json.loads(peer.recv(100)) for peer in self.peers)])
        pointer.contents.value = 1

    def ncclAllReduce(self, *arguments):
        self.write("all_reduce", *arguments)

    def ncclBroadcast(self, *arguments):
        self.write("broadcast", *arguments)

    def write(self, call, source, target, count, kind, last, communicator, stream):
        message = json.dumps([call, count.value, kind, last]).encode() + b"\n"
        for peer in self.peers:
            peer.sendall(message + ctypes.string_at(source, count.value * 4))

    def ncclCommAbort(self, communicator):
        for peer in self.peers:
            peer.close()


@pytest.fixture
def nccl(monkeypatch):
    lacks = Fleet.lacks.fget
    monkeypatch.setattr(Fleet, "lacks", property(lambda fleet: {k: v for k, v in lacks(fleet).items() if k != "nccl"}))
    with tempfile.TemporaryDirectory() as folder:
        libraries = Libraries(folder)
        monkeypatch.setattr(cuda, "_load", lambda name: libraries)
        yield libraries


def on_pair(zoo, tmp_path, tied_pair, **options):
    return running(vllm_config(config.GRPO, zoo, tmp_path, attached(*tied_pair, **options), tied=True))


@pytest.mark.parametrize("name", ["nccl", "socket", "files"])
def test_each_transfer_holds_two_pieces_and_is_checked(zoo, tmp_path, tied_pair, monkeypatch, nccl, routes, name):
    monkeypatch.setattr(links.FileLink, "piece_bytes", 1)
    send, gather = links.LINKS[name].send, Transfer._gathered
    pieces, held, files, gathered = [], [], [], threading.Condition()

    def gathering(sender, piece):
        arrays = gather(sender, piece)
        with gathered:
            pieces.append(weakref.ref(next(iter(arrays.values()))))
            held.append(sum(piece() is not None for piece in pieces))
            gathered.notify_all()
        return arrays

    def sending(link, arrays):
        if "lm_head.weight" in arrays:  # The first piece does not leave until the second is gathered.
            with gathered:
                assert gathered.wait_for(lambda: len(pieces) % 3 == 2, 60)
        send(link, arrays)

    def noting_files(folder):
        files.append(len(list(folder.parent.rglob("*.*"))))

    monkeypatch.setattr(Transfer, "_gathered", gathering)
    monkeypatch.setattr(links.LINKS[name], "send", sending)
    monkeypatch.setattr(links, "make_readable", noting_files)
    with on_pair(zoo, tmp_path, tied_pair, transfer=name) as stage:
        engine = stage.collector.engine
        train_soundly(stage, 1)
        routes.clear()
        train_soundly(stage, 2)
        weights = ["/start_weight_update", "/update_weights", "/finish_weight_update"]
        weights = weights if name == "nccl" else ["/collective_rpc"]
        label = "/update_weight_version"
        assert without_repeats(routes) == [label, "/pause?mode=wait", *weights, "/resume", label, "/v1/completions"]
        assert max(held) == 2 and set(files) == ({1} if name == "files" else set())
        assert nccl.ranks == ([[0, 3], [1, 3], [2, 3]] if name == "nccl" else [])

        monkeypatch.setattr(links.LINKS[name], "send", send)
        with monkeypatch.context() as patch:
            leave_out(patch, "1.mlp.down")
            with pytest.raises(jaxrlhf.RunError, match=LATER):
                stage.step(3)
        engine._sync()  # The servers hold the actor's weights, so probes alone would pass whatever a sync does.
        engine._served, engine._proven = None, False
        monkeypatch.setattr(links.LINKS[name], "send", lambda link, arrays: None if arrays else send(link, arrays))
        with pytest.raises(jaxrlhf.RunError, match=AT_THE_START):
            engine._sync()
    assert not engine.transfer.folder.exists()


def test_auto_takes_the_first_transfer_that_passes_its_test(zoo, tmp_path, tied_pair, monkeypatch, nccl, log_lines):
    nccl.ncclGetUniqueId = lambda pointer: 2
    with on_pair(zoo, tmp_path, tied_pair) as stage:
        train_soundly(stage, 1)
        assert any('"nccl" failed its test' in line and "ncclGetUniqueId" in line for line in log_lines)
        assert any('by transfer="socket"' in line for line in log_lines)
        assert not any("did not reload" in line for line in log_lines)
        with monkeypatch.context() as patch, pytest.raises(jaxrlhf.RunError, match=LATER):
            leave_out(patch, "1.mlp.down")
            stage.step(2)
        assert any("did not reload the weights of its RowParallelLinear" in line for line in log_lines)

        stage.collector.engine._proven = False
        call = Server.call  # As if the workers could not connect back.

        def with_a_wrong_address(server, method, route, body=None, **options):
            if "receive_from" in str(body):
                wrong = {"family": socket.AF_UNIX, "address": str(tmp_path / "none")}
                body = body | {"args": [json.dumps(json.loads(body["args"][0]) | wrong)]}
            return call(server, method, route, body, **options)

        monkeypatch.setattr(Server, "call", with_a_wrong_address)
        train_soundly(stage, 2)
    assert any('"socket" failed its test' in line and "did not get the weights" in line for line in log_lines)
    assert any('by transfer="files"' in line for line in log_lines)


@pytest.mark.parametrize("workers", ["of two servers", *exhaustive("of one server")])
def test_a_stream_that_breaks_within_a_tensor_is_followed_by_a_whole_sync(
    zoo, tmp_path, vllm_python, request, monkeypatch, workers
):
    write, cuts = links.SocketLink._write, []

    def breaking(link, parts, worker):
        if b"layers.1." in parts[1] and not cuts and worker is link._workers[0]:
            cuts.append(worker)
            write(link, [*parts[:-1], parts[-1][:5]], worker)
            worker.connection.shutdown(socket.SHUT_RDWR)
        write(link, parts, worker)

    is_split = workers == "of one server"
    engine = (
        config.VLLM(vllm_python, tensor_parallel=2) if is_split else attached(*request.getfixturevalue("tied_pair"))
    )
    with running(vllm_config(config.GRPO, zoo, tmp_path, engine, tied=True)) as stage:
        train_soundly(stage, 1)
        if is_split:
            assert_private(stage.collector.engine.fleet.servers[0])
        monkeypatch.setattr(links.SocketLink, "_write", breaking)
        outcome = stage.step(2)
    assert outcome.metrics["sampler/retries"] == 1 and outcome.metrics["sampler/logprob_gap_max"] < 1e-3
    assert {line["weights_version"] for line in outcome.samples} == {1}


@pytest.mark.exhaustive
@pytest.mark.parametrize("name", ["socket", "files"])
def test_a_server_that_dies_in_a_sync_is_restarted_and_synced_whole(zoo, tmp_path, vllm_python, monkeypatch, name):
    monkeypatch.setattr(links.FileLink, "piece_bytes", 1)
    send = links.LINKS[name].send

    def killing(link, arrays):
        if "model.layers.1.mlp.down_proj.weight" in arrays and server.supervised is first:
            send_to_server(server)
        send(link, arrays)

    with running(vllm_config(config.GRPO, zoo, tmp_path, config.VLLM(vllm_python, transfer=name))) as stage:
        train_soundly(stage, 1)
        [server] = stage.collector.engine.fleet.servers
        first = server.supervised
        monkeypatch.setattr(links.LINKS[name], "send", killing)
        outcome = stage.step(2)
        assert server.supervised is not first
    assert outcome.metrics["sampler/retries"] == 1 and outcome.metrics["sampler/logprob_gap_max"] < 1e-3
    assert {line["weights_version"] for line in outcome.samples} == {1}
