"""A vLLM server, as its HTTP routes show it."""

import os
import ssl
import threading
import time
from collections.abc import Sequence
from dataclasses import dataclass, replace
from pathlib import Path
from typing import Any

import httpx
import numpy as np

from jaxrlhf.engines.engine import Request, Result
from jaxrlhf.engines.stop_strings import StopStrings, StopWatch
from jaxrlhf.errors import RunError

_SECONDS_TO_CONNECT = 10
_SECONDS_TO_COME_BACK = 30


class ServerDown(RunError):
    """A failure that a restart or a new sync may repair."""

    def __init__(self, message: str, server: "Server | None" = None) -> None:
        super().__init__(message)
        self.server = server


class Refused(RunError):
    def __init__(self, message: str, status: int) -> None:
        super().__init__(message)
        self.status = status


@dataclass(frozen=True)
class Sampling:
    stop_ids: Sequence[int] = ()
    top_k: int | None = None
    top_p: float | None = None
    stop_strings: StopStrings | None = None


class Server:
    """A server that is already running. Threads may share it."""

    def __init__(self, url: str, timeout: float, socket_file: Path | None = None) -> None:
        self.url = url.rstrip("/").removesuffix("/v1")
        self.timeout = timeout
        self.socket_file = socket_file  # Where it listens in place of a port.
        self.is_asleep = False
        self.adapter: str | None = None  # The name of the one that completions come from.
        self.label = ""  # What the server was told to call its weights.
        self._tls = ssl.create_default_context()
        self._own = threading.local()
        self._checking = threading.Lock()
        self._checked_at = 0.0

    def call(self, method: str, route: str, body: Any = None, *, timeout: float | None = None) -> Any:
        if not hasattr(self._own, "client"):  # A shared pool slows down with hundreds of connections.
            key = os.environ.get("VLLM_API_KEY")
            headers = {"Authorization": f"Bearer {key}"} if key else {}
            unpooled = httpx.Limits(max_keepalive_connections=0)  # The server may close an idle one as we reuse it.
            file = str(self.socket_file) if self.socket_file else None
            transport = httpx.HTTPTransport(verify=self._tls, limits=unpooled, uds=file, trust_env=False)
            self._own.client = httpx.Client(transport=transport, headers=headers, trust_env=False)
        limit = httpx.Timeout(timeout or self.timeout, connect=_SECONDS_TO_CONNECT)
        request = f"{method} {route.partition('?')[0]}"
        try:
            response = self._own.client.request(method, self.url + route, json=body, timeout=limit)
        except httpx.ReadTimeout as error:
            raise ServerDown(f"{self} did not answer {request} within {limit.read:g} s.", self) from error
        except httpx.TransportError as error:
            raise ServerDown(f"{self} did not answer {request} ({error or type(error).__name__}).", self) from error
        if not response.is_success:
            message = f"{self} answered {request} with {response.status_code}: {response.text[:500]}"
            raise ServerDown(message, self) if response.is_server_error else Refused(message, response.status_code)
        return response.json() if "json" in response.headers.get("content-type", "") else None

    def complete(self, request: Request, sampling: Sampling) -> Result:
        """vLLM stops on a string within reasoning too. Such a turn goes on in another request."""
        limit = request.limit - len(request.sampled)
        watch = StopWatch(sampling.stop_strings, request.prompt, request.sampled) if sampling.stop_strings else None
        ids: list[int] = []
        logprobs: list[float] = []
        while len(ids) < limit:
            so_far = [*request.sampled, *ids]
            seed = request.seed
            if so_far:  # The same seed would repeat the random numbers of the turn's beginning.
                seed = int(np.random.SeedSequence([seed, len(so_far), 1]).generate_state(1, np.uint64)[0])
            part = replace(request, prompt=[*request.prompt, *so_far], seed=seed, limit=limit - len(ids))
            choice = self._choice(part, sampling, watch.next_strings if watch else [])
            end = watch.add(choice["token_ids"]) if watch else None
            ids += choice["token_ids"][:end]
            logprobs += choice["logprobs"]["token_logprobs"][:end]
            if end or any(id_ in sampling.stop_ids for id_ in ids[-1:]):
                return Result(ids, logprobs, "stop")
            if choice["finish_reason"] == "abort" and len(ids) < limit:
                return Result(ids, logprobs, None)
            is_paused = isinstance(choice.get("stop_reason"), str) and choice["token_ids"]
            if len(ids) < limit and not is_paused:
                needed = len(request.prompt) + request.limit
                raise RunError(
                    f"{self} cut a completion off after {len(ids)} of {limit} tokens. Start it with "
                    f"--generation-config vllm, and --max-model-len of at least {needed}."
                )
        return Result(ids, logprobs, "length")

    def _choice(self, request: Request, sampling: Sampling, strings: list[str]) -> dict[str, Any]:
        """One sample a request: in a batch, vLLM would give equal prompts equal completions."""
        body: dict[str, Any] = {
            "model": self.adapter,
            "prompt": list(request.prompt),
            "seed": request.seed >> 1,  # It takes 63 bits.
            "max_tokens": request.limit,
            "temperature": request.temperature,
            "stop_token_ids": list(sampling.stop_ids),
            "ignore_eos": True,
            # What is left out here would come from the model's generation config.
            "top_k": sampling.top_k or 0,
            "top_p": sampling.top_p or 1.0,
            "min_p": 0.0,
            "repetition_penalty": 1.0,
            "presence_penalty": 0.0,
            "frequency_penalty": 0.0,
            "logprobs": 0,
            "return_token_ids": True,
            "return_tokens_as_token_ids": True,
        }
        if strings:
            body |= {
                "stop": strings,
                "skip_special_tokens": False,
                "spaces_between_special_tokens": False,
            }
        try:
            [choice] = self.call("POST", "/v1/completions", body)["choices"]
        except Refused:
            if self.adapter:
                self.require_label()  # A server that has restarted does not know it.
            raise
        if choice["finish_reason"] not in ("stop", "length", "abort"):
            raise ServerDown(f"{self} gave up on a completion ({choice['finish_reason']}).", self)
        return choice

    def interrupt(self) -> None:
        """Each request in flight is answered with the tokens that it has."""
        self.call("POST", "/abort_requests", {}, timeout=min(self.timeout, _SECONDS_TO_COME_BACK))

    def sleep(self) -> None:
        """Its weights wait in the host's memory, and its cache is dropped."""
        self.call("POST", "/sleep?level=1")
        self.is_asleep = True

    def pause(self) -> None:
        """Readies it for new weights. Both ways empty the prefix cache, which has the old weights' keys and values."""
        self.call("POST", "/wake_up?tags=weights" if self.is_asleep else "/pause?mode=wait")

    def resume(self) -> None:
        self.call("POST", "/wake_up" if self.is_asleep else "/resume")
        self.is_asleep = False

    def unload_adapter(self) -> None:
        adapter = self.adapter
        self.adapter = None
        try:
            if adapter:
                self.call("POST", "/v1/unload_lora_adapter", {"lora_name": adapter})
        except Refused as error:
            if error.status != 404:  # A server that has restarted has lost it already.
                raise

    def set_label(self, label: str) -> None:
        self.call("POST", "/update_weight_version", {"new_version": label})
        self.label = label

    def require_label(self) -> None:
        """One check serves all threads that were waiting when it began."""
        asked_at = time.perf_counter()
        with self._checking:
            if self._checked_at > asked_at:
                return
            began_at = time.perf_counter()
            found = self.call("GET", "/weight_info")["weight_version"]
            if found != self.label:
                raise ServerDown(
                    f"{self} has the weights {found!r}, not {self.label!r}. It has restarted, or another run uses it.",
                    self,
                )
            self._checked_at = began_at

    def is_healthy(self) -> bool:
        try:
            self.call("GET", "/health", timeout=min(self.timeout, _SECONDS_TO_CONNECT))
        except ServerDown:
            return False
        return True

    def revive(self) -> None:
        """All that can be done for someone else's server is to wait for it."""
        deadline = time.monotonic() + min(self.timeout, _SECONDS_TO_COME_BACK)
        while not self.is_healthy() and time.monotonic() < deadline:
            time.sleep(1)

    def last_words(self) -> str:
        return "The run did not start this server, so look in the server's own log for the cause."

    def __str__(self) -> str:
        return f"The vLLM server at {self.socket_file or self.url}"
