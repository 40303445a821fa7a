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
    head_dim = head_dim if kind == "proportional" else int(head_dim * share)
    theta, pairs = parameters["rope_theta"], np.arange(head_dim // 2)
    frequencies = theta ** (-2.0 * pairs / head_dim)
    factor, gain = parameters.get("factor") or 1.0, 1.0
    slowed: Any = float(kind == "linear")  # How far each frequency moves to 1 / factor of itself.
    if kind == "proportional":
        frequencies, slowed = frequencies * (pairs < share * head_dim // 2), 1.0
    elif kind == "longrope":  # Ding et al., 2024.
        frequencies /= parameters["short_factor"]
        stretch = max(parameters.get("factor") or positions / parameters[_ORIGINAL], 1)
        gain = parameters.get("attention_factor") or math.sqrt(1 + math.log(stretch, parameters[_ORIGINAL]))
    elif kind == "llama3":
        turns = parameters[_ORIGINAL] * frequencies / (2 * math.pi)
        slowed = np.interp(turns, [parameters["low_freq_factor"], parameters["high_freq_factor"]], [1, 0])
    elif kind == "yarn":  # Peng et al., 2023.
        fast, slow = (
            head_dim / 2 * math.log(parameters[_ORIGINAL] / (2 * math.pi * (parameters.get(name) or turns)), theta)
            for name, turns in (("beta_fast", 32), ("beta_slow", 1))
        )
        fast, slow = (math.floor(fast), math.ceil(slow)) if parameters.get("truncate", True) else (fast, slow)
        slowed = np.interp(pairs, [max(fast, 0), min(slow, head_dim - 1) + 1e-9], [0, 1])
        scales = [parameters.get(name) or 0 for name in ("mscale", "mscale_all_dim")]
        above, below = (1 + 0.1 * scale * math.log(max(factor, 1)) for scale in (scales if all(scales) else (1, 0)))
        gain = parameters.get("attention_factor") or above / below
    return Rope(tuple((frequencies * (1 - slowed + slowed / factor)).tolist()), gain)


def portable_rope(settings: dict[str, Any], older_names: Mapping[str, str] | None) -> dict[str, Any]:
    """The config with `rope_theta` and `rope_scaling` in place of `rope_parameters`. See `Family.older_rope`.

    Transformers 4 ignores `rope_parameters` without a word, while Transformers 5 and vLLM read both forms.
    """
    if older_names is None or not (parameters := settings.get("rope_parameters")):
        return settings
    older = {name: value for name, value in settings.items() if name != "rope_parameters"}
    if sliding := parameters.get("sliding_attention"):
        if sliding.get("rope_type", "default") != "default":
            return settings  # The older form cannot say this.
        name = older_names.get("sliding_theta")
        older |= {name: sliding["rope_theta"]} if name else {"rope_parameters": parameters}
        parameters = parameters["full_attention"]
    apart = {name: parameters[name] for name in ("rope_theta", _SHARE) if name in parameters}
    scaling = settings.get("rope_scaling") or {name: value for name, value in parameters.items() if name not in apart}
    is_scaled = scaling.get("rope_type", scaling.get("type", "default")) != "default"
    older |= {older_names.get(name, name): value for name, value in apart.items()}
    return older | {"rope_scaling": scaling if is_scaled else None}
