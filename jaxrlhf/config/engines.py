"""What generates the completions of an online stage."""

import re
from collections.abc import Sequence
from dataclasses import KW_ONLY, dataclass
from typing import Literal
from urllib.parse import urlsplit

from jaxrlhf.config.checks import Checked, Count, Natural, Positive, PositiveShare
from jaxrlhf.errors import UserError


@dataclass(frozen=True)
class JaxSampler(Checked):
    """Generate on the training devices."""

    tensor: Count | None = None
    """Devices that share one copy of the weights. None: as few as memory allows, or up to 8 for large layers."""
    _: KW_ONLY
    slots: Count | None = None
    """Completions decoded at once. None: one for each sample, up to 256 a shard (64 on CPU), if memory allows."""
    cache_tokens: Count | None = None
    """The KV cache's size over all shards, each of which gets at least one whole sequence. None: from free memory."""
    attention: Literal["auto", "plain", "hopper", "tpu"] = "auto"
    """The kernel that reads the cache. "auto" takes the device's own where it applies and works, and else plain."""
    cuda_graph: bool = True
    """On a GPU, run many decoding steps as one CUDA graph, if a trial at the start shows that this works."""


@dataclass(frozen=True)
class VLLM(Checked):
    """Generate on vLLM: on servers that the run starts and stops itself, or on running ones at `urls`."""

    python: str | None = None
    """The interpreter of the environment that has vLLM. None: this one."""
    _: KW_ONLY
    urls: Sequence[str] = ()
    """Running servers to use, such as "http://127.0.0.1:8000". The run replaces their weights."""
    gpus: Sequence[Natural] | None = None
    """GPUs for vLLM alone. If it lists every GPU, JAX shares them. None: vLLM shares the first GPUs with JAX."""
    tensor_parallel: Count = 1
    """GPUs in each server."""
    data_parallel: Count = 1
    """The number of servers."""
    memory_share: PositiveShare | None = None
    """vLLM's share of each of its GPUs. None: 0.9 of its own, 0.3 of one that JAX uses too, and 0.6 with `sleep`."""
    sleep: bool = False
    """On GPUs that JAX uses too, the two take turns: the servers free their memory while a step trains."""
    arguments: Sequence[str] = ()
    """More command-line arguments for the servers."""
    max_staleness: Natural = 0
    """Generate up to this many steps ahead while a step trains. Samples may then be this many steps old."""
    transfer: Literal["auto", "nccl", "socket", "files"] = "auto"
    """How weights reach the servers. "auto" takes the first of the other three that passes a test at the start."""
    sync_dir: str | None = None
    """A folder for adapters and "files", which the servers see under the same path. None: shared memory."""
    max_probe_gap: Positive | None = None
    """Stop if log-probabilities differ from the trainer's by this on average. None: 0.002 in float32, else 0.15."""
    timeout: Positive = 900.0
    """Seconds that a server may take to start, or to answer one request."""
    retries: Natural = 2
    """How often in a row a failed server is tried again."""

    def _check(self) -> None:
        for url in self.urls:
            if not re.fullmatch(r"https?://[^\s/@?#]+(/[^\s?#]*)?", url):
                raise UserError("VLLM.urls must look like http://HOST:PORT. A key goes in the variable VLLM_API_KEY.")
        if any(re.match(r"--(api.key|hf.token)", argument) for argument in self.arguments):
            raise UserError("VLLM.arguments is stored with the run. Put secrets in VLLM_API_KEY or HF_TOKEN instead.")
        if len(set(self.urls)) < len(self.urls):
            raise UserError("VLLM.urls names a server twice.")
        for name in ("python", "gpus", "tensor_parallel", "data_parallel", "memory_share", "sleep", "arguments"):
            if self.urls and getattr(self, name) != getattr(VLLM, name):
                raise UserError(f"VLLM.{name} is for servers that the run starts itself, so it cannot go with `urls`.")
        if self.sleep and self.max_staleness:
            raise UserError("With VLLM.sleep the servers cannot generate while a step trains. Leave out max_staleness.")
        needed = self.tensor_parallel * self.data_parallel
        if self.gpus is not None and not len(set(self.gpus)) == len(self.gpus) == needed:
            raise UserError(f"VLLM.gpus must name tensor_parallel x data_parallel = {needed} different GPU(s).")

    def serves(self, url: str) -> bool:
        """Whether it is the address of one of `urls`, or of its API."""
        return _place(url) in map(_place, self.urls)

    @property
    def remote_urls(self) -> list[str]:
        return [url for url in self.urls if not _is_loopback(url)]


def _is_loopback(url: str) -> bool:
    host = urlsplit(url).hostname or ""
    return host in ("localhost", "::1") or host.startswith("127.")


def _place(url: str) -> tuple[str | None, int, str]:
    parts = urlsplit(url)
    host = "localhost" if _is_loopback(url) else parts.hostname
    try:
        port = parts.port or (443 if parts.scheme == "https" else 80)
    except ValueError as error:
        raise UserError(f"The port in a URL of {host} must be a number from 0 to 65535.") from error
    return host, port, parts.path.partition("/v1")[0].rstrip("/")
