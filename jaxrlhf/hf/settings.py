"""Reads a model's `config.json`, and refuses what would change the model in a way that we do not follow."""

import fnmatch
import json
import re
from collections.abc import Collection, Mapping
from typing import Any

from jaxrlhf.errors import UserError

# Settings that do not change what a model computes for us. Dropout is always off.
_WITHOUT_EFFECT = ("dropout", "pdrop", "token_id", "initializer_range", "use_cache", "pretraining_tp")
_BALANCE_LOSS = ("output_router_logits", "router_aux_loss_coef")  # Ours is set by `balance_coef`.
# Read by way of `layer_types` and `rope_parameters`, which Transformers derives from them.
_DERIVED = ("sliding_window", "sliding_window_pattern", "max_window_layers")
# Transformers' config classes do not declare these, but other code acts on them.
_MUST_BE = {
    "position_embedding_type": "absolute",
    "rope_interleaved": False,
    "partial_rotary_factor": 1.0,
}
# Notes on a model's origin and use, older spellings that Transformers converts, and training switches.
_BOOKKEEPING = re.compile(
    r"^_|label|dtype|_task|^task_|architectures|auto_map|problem_type|^output_|^rope_|^is_llama|n_ctx|^tie_weights"
    r"|transformers|checkpointing|implementation|token_id|sliding_window|dropout|^hidden_act|^use_mrope|^unsloth|^value_head_prefix|^normalize_reward"
)


class Settings:
    """A config with Transformers' defaults filled in. It notes which settings a family reads."""

    def __init__(
        self, raw: dict[str, Any], config_type: str | Mapping[str, Any], declared: Collection[str] = ()
    ) -> None:
        from transformers import AutoConfig

        given = {name: value for name, value in _decoded(raw).items() if name != "model_type"}
        for name, wanted in _MUST_BE.items():
            if given.get(name) not in (None, wanted) and name not in declared:
                raise unsupported(name, given[name])
        _require_expandable(given.pop("quantization_config", None))
        self._given = given
        self._declared = declared
        self._read = {"transformers_version", "model_type"}
        if not isinstance(config_type, str):
            self._values = {**config_type, **given}
            self._defaults = config_type
            self._aliases: dict[str, str] = {}
            return
        try:
            complete = AutoConfig.for_model(config_type, **_decoded(given))  # It writes into what it is given.
        except Exception as error:
            raise UserError(f"Transformers cannot read its config.json: {error}") from error
        self._values = complete.to_dict()
        self._aliases = complete.attribute_map
        self._defaults = AutoConfig.for_model(config_type).to_diff_dict()

    def __getitem__(self, name: str) -> Any:
        """None for a setting that it lacks."""
        stored = self._aliases.get(name, name)
        self._read |= {name, stored}
        return self._values.get(stored)

    def declares(self, name: str) -> bool:
        return name in self._declared

    def ignore(self, *names: str) -> None:
        """Marks settings as read. A name may contain * as a wildcard."""
        for name in names:
            self._read.update(fnmatch.filter([name, *self._values, *self._given], name))

    def refuse_unread(self) -> None:
        """A setting that the family did not read must have its default, which is what the family implements."""
        for name, default in self._defaults.items():
            value = self._values.get(name)
            known = (
                name in self._read
                or name.endswith(_WITHOUT_EFFECT + _DERIVED + _BALANCE_LOSS)
                or name.startswith("summary_")
            )
            if not known and value != default and (value or default):
                raise unsupported(name, value)

    def undeclared(self) -> list[str]:
        """Settings that mean nothing to Transformers either. Published models have some, so they cannot be refused."""
        known = {*self._read, *self._defaults, *_MUST_BE}
        set_here = (name for name, value in self._given.items() if value and name not in known)
        return [
            name for name in set_here if not (name.endswith(_WITHOUT_EFFECT + _DERIVED) or _BOOKKEEPING.search(name))
        ]


def _require_expandable(quantization: dict[str, Any] | None) -> None:
    """FP8 and MXFP4 weights are expanded as they are read."""
    if not quantization:
        return
    method = quantization.get("quant_method")
    form = quantization.get("format")
    if method not in ("fp8", "mxfp4") and (method, form) != ("compressed-tensors", "float-quantized"):
        raise UserError(
            f"its quantization_config ({method}) is not supported: only FP8 and MXFP4 files can be read. "
            "Start from the unquantised model, and set `quantize` to save memory."
        )


def _decoded(raw: dict[str, Any]) -> dict[str, Any]:
    """A copy. Transformers writes an infinity as {"__float__": "Infinity"}."""
    return json.loads(json.dumps(raw), object_hook=lambda x: float(x["__float__"]) if "__float__" in x else x)


def unsupported(name: str, value: Any) -> UserError:
    return UserError(f"the setting {name}={value!r} in its config.json is not supported.")
