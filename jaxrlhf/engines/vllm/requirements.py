"""What a run needs of a vLLM server: as arguments for one that it starts, and as checks of one that is running."""

import json
from dataclasses import dataclass
from typing import NamedTuple

from packaging.version import InvalidVersion, Version

from jaxrlhf.engines.vllm.server import Refused, Server, ServerDown
from jaxrlhf.errors import RunError, UserError
from jaxrlhf.hf.files import ModelFiles
from jaxrlhf.hf.folder import ModelFolder, read_architecture
from jaxrlhf.log import logger

LORA_RANKS = (8, 16, 32, 64, 128, 256, 320, 512)  # The values of --max-lora-rank.
REQUESTS_AT_ONCE = 256  # For each server.
PLUGIN = "jaxrlhf_plugin.WeightReceiver"
NCCL_CONFIG = json.dumps({"backend": "nccl"})
_RELOADS_SINKS = Version("0.36")
_CPU_CACHE_BYTES = 1 << 30
# Or vLLM rounds its logits to bfloat16, and the trainer does not.
_FLOAT32_HEAD = json.dumps({"head_dtype": "float32"})
OLDEST_VERSION = Version("0.32")
FIRST_UNCHECKED_VERSION = Version("0.37")


def check_version(version: str, owner: object) -> Version | None:
    """Weights go through routes and flags that vLLM does not keep stable."""
    try:
        release = Version(Version(version).base_version)
    except InvalidVersion:
        release = None
    if release and Version("0.2") <= release < OLDEST_VERSION:  # A build without git tags calls itself 0.1.
        raise UserError(f"{owner} has vLLM {version}, and {OLDEST_VERSION} or later is needed.")
    if not (release and OLDEST_VERSION <= release < FIRST_UNCHECKED_VERSION):
        logger.warning(
            f"{owner} has vLLM {version}. Only versions from {OLDEST_VERSION} to below {FIRST_UNCHECKED_VERSION} have "
            "been checked, so use one of those if it fails."
        )
    return release


class Abilities(NamedTuple):
    dtype: str
    lacks: dict[str, str]  # For each transfer that the server cannot take, what that needs.


@dataclass(frozen=True)
class Requirements:
    folder: ModelFolder
    dtype: str
    tokens: int  # The longest prompt and completion.
    lora_rank: int | None  # Where adapters are sent.
    has_stop_strings: bool  # Without a tokenizer vLLM ignores them, and generates on to the limit.

    def arguments(self, model: str, tensor_parallel: int, gpu_share: float) -> list[str]:
        heads = self.folder.architecture.num_heads
        if heads % tensor_parallel:
            raise UserError(f"VLLM.tensor_parallel must divide the model's {heads} attention heads.")
        arguments = ["--model", model, "--dtype", self.dtype, "--max-model-len", str(self.tokens)]
        arguments += ["--logprobs-mode", "processed_logprobs", "--generation-config", "vllm"]
        arguments += ["--tensor-parallel-size", str(tensor_parallel), "--disable-uvicorn-access-log"]
        # vLLM's own limit may be above the number of states that a hybrid's cache holds, and then it does not start.
        arguments += ["--max-num-seqs", str(REQUESTS_AT_ONCE)]
        arguments += ["--config-format", "hf", "--load-format", "hf", "--worker-extension-cls", PLUGIN]
        if not self.has_stop_strings:
            arguments.append("--skip-tokenizer-init")
        if self.folder.family.is_wrapped:
            arguments.append("--language-model-only")
        if self.dtype != "float32":
            arguments += ["--hf-overrides", _FLOAT32_HEAD]
        if gpu_share:
            arguments += ["--gpu-memory-utilization", str(gpu_share)]
        else:
            arguments += ["--enforce-eager", "--kv-cache-memory-bytes", str(_CPU_CACHE_BYTES)]
        if self.lora_rank:
            arguments += ["--enable-lora", "--max-lora-rank", str(self._max_rank)]
        return arguments

    @property
    def _max_rank(self) -> int:
        return next(rank for rank in LORA_RANKS if rank >= (self.lora_rank or 0))

    def check(self, server: Server) -> Abilities:
        """Raises unless the server will do."""
        try:
            server.call("GET", "/v1/models")
            release = check_version(server.call("GET", "/version")["version"], server)
            controllable = all(self._answers(server, route) for route in ("/weight_info", "/is_paused"))
        except ServerDown as error:
            raise UserError(f"{error} Start it first, or leave out VLLM.urls to have the run start one.") from error
        except Refused as error:
            advice = "Set VLLM_API_KEY to its key." if error.status == 401 else "Is that vLLM's address?"
            raise UserError(f"{error} {advice}") from error
        if not controllable:
            raise UserError(f"{server} has no routes to change its weights. Start it with VLLM_SERVER_DEV_MODE=1.")
        info = server.call("GET", "/server_info?config_format=json")
        wanted = self.missing(info)
        if wanted:
            raise UserError(f"{server} must be started with {' and '.join(wanted)}.")
        model = info["vllm_config"]["model_config"]
        dtype = model["dtype"].removeprefix("torch.")
        if dtype != "float32" and model["hf_overrides"].get("head_dtype") != "float32":
            logger.warning(f"{server} rounds its logits to {dtype}. Start it with --hf-overrides '{_FLOAT32_HEAD}'.")
        if self.has_stop_strings and model["skip_tokenizer_init"]:
            logger.warning(f"{server} generates on past Rollout.stop, in vain. Start it without --skip-tokenizer-init.")
        return Abilities(dtype, self._lacks(info["vllm_config"], release))

    def _lacks(self, settings: dict, release: Version | None) -> dict[str, str]:
        lacks = {}
        if (settings["weight_transfer_config"] or {}).get("backend") != "nccl":
            lacks["nccl"] = f"servers started with --weight-transfer-config '{NCCL_CONFIG}'"
        if not settings["parallel_config"]["worker_extension_cls"].endswith(".WeightReceiver"):
            lacks["socket"] = f"servers started with --worker-extension-cls {PLUGIN}"
        if self.folder.settings["model_type"] == "gpt_oss" and not (release and release >= _RELOADS_SINKS):
            lacks |= dict.fromkeys(("nccl", "files"), f"vLLM {_RELOADS_SINKS}, to reload gpt-oss's attention sinks")
        return lacks

    def missing(self, info: dict) -> list[str]:
        """The flags that a server with this `/server_info` lacks."""
        model = info["vllm_config"]["model_config"]
        lora = info["vllm_config"]["lora_config"]
        mode = info["vllm_env"].get("VLLM_RELOAD_MODE", "layerwise")
        takes_pieces = mode == "layerwise" or (mode == "auto" and not info["vllm_config"]["weight_transfer_config"])
        has = {
            "VLLM_RELOAD_MODE=layerwise": takes_pieces,
            f"--model {self.folder.files.address} (it runs {model['model']})": self._is_ours(model),
            f"--max-model-len {self.tokens} or more": model["max_model_len"] >= self.tokens,
            "--logprobs-mode processed_logprobs": model["logprobs_mode"] == "processed_logprobs",
            "unquantised weights, such as an export's": not model.get("quantization"),
            "a --load-format other than dummy": info["vllm_config"]["load_config"]["load_format"] != "dummy",
        }
        if self.folder.settings["model_type"] == "mistral3" and self.folder.files.read_json("params.json"):
            # Or vLLM prefers Mistral's own files, and builds a model that has other names for its tensors.
            formats = model["config_format"], info["vllm_config"]["load_config"]["load_format"]
            has["--config-format hf --load-format hf"] = formats == ("hf", "hf")
        if self.lora_rank:
            fits = bool(lora) and lora["max_lora_rank"] >= self.lora_rank
            has[f"--enable-lora --max-lora-rank {self._max_rank}"] = fits
            has["VLLM_ALLOW_RUNTIME_LORA_UPDATING=1"] = info["vllm_env"]["VLLM_ALLOW_RUNTIME_LORA_UPDATING"]
        return [flag for flag, holds in has.items() if not holds]

    def _is_ours(self, model: dict) -> bool:
        """Any model of the actor's architecture will do, as all its weights are replaced."""
        folder = self.folder
        named = {model["model"], model["served_model_name"]} & {folder.name, folder.files.name, folder.files.address}
        if named and folder.architecture == folder.stored:
            return True
        try:
            settings = ModelFiles(model["model"]).read_json("config.json") or {}
            return read_architecture(settings, model["model"]) == (folder.family, folder.architecture)
        except (UserError, RunError):
            return False

    @staticmethod
    def _answers(server: Server, route: str) -> bool:
        try:
            server.call("GET", route)
        except Refused as error:
            if error.status != 404:
                raise
            return False
        return True
