"""RoPE settings: into frequencies on import, and into the form that every reader understands on export."""

import math
from typing import Any

import numpy as np

from jaxrlhf.hf.settings import unsupported
from jaxrlhf.models.architecture import Rope

_ORIGINAL = "original_max_position_embeddings"
_PARAMETERS = {
    "default": (),
    "dynamic": ("factor", _ORIGINAL),  # It differs from the default only past the model's positions, which we refuse.
    "linear": ("factor",),
    "llama3": ("factor", "low_freq_factor", "high_freq_factor", _ORIGINAL),
    "yarn": ("factor", "attention_factor", "beta_fast", "beta_slow", _ORIGINAL),
}


def read_rope(parameters: dict[str, Any], head_dim: int) -> Rope:
    kind = parameters["rope_type"]
    if kind not in _PARAMETERS:
        raise unsupported("rope_type", kind)
    for name, value in parameters.items():
        is_neutral = value is None or (name, value) == ("partial_rotary_factor", 1)
        if name not in ("rope_type", "type", "rope_theta", *_PARAMETERS[kind]) and not is_neutral:
            raise unsupported(f"rope_parameters.{name}", value)
    theta, pairs = parameters["rope_theta"], np.arange(head_dim // 2)
    frequencies = theta ** (-2.0 * pairs / head_dim)
    factor, gain = parameters.get("factor") or 1.0, 1.0
    slowed: Any = float(kind == "linear")  # How far each frequency moves to 1 / factor of itself.
    if kind == "llama3":
        turns = parameters[_ORIGINAL] * frequencies / (2 * math.pi)
        slowed = np.interp(turns, [parameters["low_freq_factor"], parameters["high_freq_factor"]], [1, 0])
    elif kind == "yarn":  # Peng et al., 2023.
        fast, slow = (
            head_dim / 2 * math.log(parameters[_ORIGINAL] / (2 * math.pi * (parameters.get(name) or turns)), theta)
            for name, turns in (("beta_fast", 32), ("beta_slow", 1))
        )
        slowed = np.interp(pairs, [max(math.floor(fast), 0), min(math.ceil(slow), head_dim - 1) + 1e-9], [0, 1])
        gain = parameters.get("attention_factor") or 1 + 0.1 * math.log(max(factor, 1))
    return Rope(tuple((frequencies * (1 - slowed + slowed / factor)).tolist()), gain)


def portable_rope(settings: dict[str, Any]) -> dict[str, Any]:
    """The config with `rope_theta` and `rope_scaling` in place of `rope_parameters`.

    Transformers 4 ignores `rope_parameters` without a word, while Transformers 5 and vLLM read both forms.
    """
    settings = dict(settings)
    if not (parameters := settings.pop("rope_parameters", None)):
        return settings
    if "sliding_attention" in parameters:
        if parameters["sliding_attention"].get("rope_type", "default") != "default":
            return settings | {"rope_parameters": parameters}  # The older form cannot say this.
        settings["rope_local_base_freq"] = parameters["sliding_attention"]["rope_theta"]
        parameters = parameters["full_attention"]
    scaling = settings.get("rope_scaling") or {
        name: value for name, value in parameters.items() if name != "rope_theta"
    }
    is_scaled = scaling.get("rope_type", scaling.get("type", "default")) != "default"
    theta = {"rope_theta": parameters["rope_theta"]} if "rope_theta" in parameters else {}
    return settings | theta | {"rope_scaling": scaling if is_scaled else None}
