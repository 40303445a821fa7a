"""RoPE settings: into frequencies on import, and into the form that every reader understands on export."""

import math
from collections.abc import Mapping
from typing import Any

import numpy as np

from jaxrlhf.hf.settings import unsupported
from jaxrlhf.models.architecture import Rope

_ORIGINAL = "original_max_position_embeddings"
_SHARE = "partial_rotary_factor"
_PARAMETERS = {
    "default": (),
    "dynamic": ("factor", _ORIGINAL),  # It differs from the default only past the model's positions, which we refuse.
    "linear": ("factor",),
    "llama3": ("factor", "low_freq_factor", "high_freq_factor", _ORIGINAL),
    "yarn": ("factor", "attention_factor", "beta_fast", "beta_slow", "mscale", "mscale_all_dim", "truncate", _ORIGINAL),
    "longrope": ("factor", "attention_factor", "short_factor", "long_factor", _ORIGINAL),  # Within the original.
    "proportional": ("factor", _SHARE),
}


def read_rope(parameters: dict[str, Any], head_dim: int, *, partial: bool = False, positions: int = 0) -> Rope:
    """`partial` is for families that may turn only a part of each head."""
    kind = parameters["rope_type"]
    if kind not in _PARAMETERS:
        raise unsupported("rope_type", kind)
    for name, value in parameters.items():
        is_neutral = value is None or (name == _SHARE and (partial or value == 1))
        if name not in ("rope_type", "type", "rope_theta", *_PARAMETERS[kind]) and not is_neutral:
            raise unsupported(f"rope_parameters.{name}", value)
    share = parameters.get(_SHARE) or 1
    if kind != "proportional":
        head_dim = int(head_dim * share)
    theta = parameters["rope_theta"]
    pairs = np.arange(head_dim // 2)
    frequencies = theta ** (-2.0 * pairs / head_dim)
    factor = parameters.get("factor") or 1.0
    gain = 1.0
    # How far each frequency moves towards 1 / factor of itself.
    slowed: Any = 1.0 if kind in ("linear", "proportional") else 0.0
    if kind == "proportional":
        frequencies = frequencies * (pairs < share * head_dim // 2)
    elif kind == "longrope":  # Ding et al., 2024.
        frequencies /= parameters["short_factor"]
        extension = max(parameters.get("factor") or positions / parameters[_ORIGINAL], 1)
        gain = parameters.get("attention_factor") or math.sqrt(1 + math.log(extension, parameters[_ORIGINAL]))
    elif kind == "llama3":
        turns = parameters[_ORIGINAL] * frequencies / (2 * math.pi)
        slowed = np.interp(turns, [parameters["low_freq_factor"], parameters["high_freq_factor"]], [1, 0])
    elif kind == "yarn":  # Peng et al., 2023.
        slowed = np.interp(pairs, _yarn_ramp(parameters, head_dim), [0, 1])
        gain = parameters.get("attention_factor") or _yarn_gain(parameters, factor)
    return Rope(tuple((frequencies * (1 - slowed + slowed / factor)).tolist()), gain)


def _yarn_ramp(parameters: dict[str, Any], head_dim: int) -> list[float]:
    """The pair of features at which YaRN begins to slow the frequencies, and the one from which it slows them fully."""

    def pair_with(turns: float) -> float:
        """The pair that makes this many turns over the original positions."""
        return head_dim / 2 * math.log(parameters[_ORIGINAL] / (2 * math.pi * turns), parameters["rope_theta"])

    fast = pair_with(parameters.get("beta_fast") or 32)
    slow = pair_with(parameters.get("beta_slow") or 1)
    if parameters.get("truncate", True):
        fast = math.floor(fast)
        slow = math.ceil(slow)
    return [max(fast, 0), min(slow, head_dim - 1) + 1e-9]


def _yarn_gain(parameters: dict[str, Any], factor: float) -> float:
    def gain(scale: float) -> float:
        return 1 + 0.1 * scale * math.log(max(factor, 1))

    if parameters.get("mscale") and parameters.get("mscale_all_dim"):
        return gain(parameters["mscale"]) / gain(parameters["mscale_all_dim"])
    return gain(1)


def portable_rope(settings: dict[str, Any], older_names: Mapping[str, str] | None) -> dict[str, Any]:
    """The config with `rope_theta` and `rope_scaling` in place of `rope_parameters`. See `Family.older_rope`.

    Transformers 4 ignores `rope_parameters` without a word, while Transformers 5 and vLLM read both forms.
    """
    parameters = settings.get("rope_parameters")
    if older_names is None or not parameters:
        return settings
    older = {name: value for name, value in settings.items() if name != "rope_parameters"}
    sliding = parameters.get("sliding_attention")
    if sliding:
        if sliding.get("rope_type", "default") != "default":
            return settings  # The older form cannot say this.
        name = older_names.get("sliding_theta")
        if name:
            older[name] = sliding["rope_theta"]
        else:
            older["rope_parameters"] = parameters
        parameters = parameters["full_attention"]
    apart = {name: parameters[name] for name in ("rope_theta", _SHARE) if name in parameters}
    scaling = settings.get("rope_scaling") or {name: value for name, value in parameters.items() if name not in apart}
    is_scaled = scaling.get("rope_type", scaling.get("type", "default")) != "default"
    older |= {older_names.get(name, name): value for name, value in apart.items()}
    return older | {"rope_scaling": scaling if is_scaled else None}
