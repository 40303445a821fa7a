"""For a server on a CPU: vLLM's own NCCL engine, with a Unix socket in place of the communicator.

The unique id holds the socket's path. `tests/vllm/test_transfers.py` has the trainer's end.
"""

import json
import socket

import torch
from jaxrlhf_plugin import WeightReceiver  # noqa: F401
from vllm.distributed.device_communicators.pynccl import PyNcclCommunicator
from vllm.distributed.device_communicators.pynccl_wrapper import ncclDataTypeEnum


class Communicator:
    def __init__(self, unique_id, rank, world_size, device):
        self.connection = socket.socket(socket.AF_UNIX)
        self.connection.connect(unique_id.rstrip(b"\0").decode())
        self.file = self.connection.makefile("rb")
        self.connection.sendall(json.dumps([rank, world_size]).encode() + b"\n")
        self.expect("all_reduce", torch.zeros(1), 0)  # As in PyNcclCommunicator._init_comm.

    def broadcast(self, tensor, src, stream):
        self.expect("broadcast", tensor, src)

    def expect(self, call, tensor, last):
        assert json.loads(self.file.readline()) == [
            call,
            tensor.numel(),
            ncclDataTypeEnum.from_torch(tensor.dtype),
            last,
        ]
        assert self.file.readinto(tensor.view(-1).view(torch.uint8).numpy()) == tensor.nbytes

    def destroy(self):
        self.file.close()
        self.connection.close()


PyNcclCommunicator.from_unique_id_bytes = Communicator
torch.accelerator.current_device_index = lambda: 0
