"""How files hold a mixture's experts."""

from jaxrlhf.hf.families.family import Tensors, in_layers

IN_LAYER = "{base}.layers.{layer}"
Forms = dict[str, tuple[Tensors, ...]]


def fused(up: str, down: str) -> Forms:
    """All experts in two tensors, with each one's gate before its other half."""
    return {
        "layers.experts.up.weight": (Tensors((f"{IN_LAYER}.{up}",), joined=1),),
        "layers.experts.down.weight": (Tensors((f"{IN_LAYER}.{down}",)),),
    }


def one_by_one(block: str = "mlp", parts: tuple[str, ...] = ("gate_proj", "up_proj", "down_proj")) -> Forms:
    gate, up, down = (f"{IN_LAYER}.{block}.experts.{{expert}}.{part}.weight" for part in parts)
    return {"layers.experts.up.weight": (Tensors((gate, up)),), "layers.experts.down.weight": (Tensors((down,)),)}


def adapter_forms(module: str, *, interleaved: bool = False) -> Forms:
    """PEFT wraps the experts' module once for each of its two tensors, and holds all experts' factors as one matrix.

    That is [experts x rank, inputs] for the first factor, and [outputs, rank x experts] for the second.
    """
    up = f"{IN_LAYER}.{module}.base_layer"
    down = f"{IN_LAYER}.{module}"
    up_order = (2, 1, 3, 0) if interleaved else (1, 2, 3, 0)
    return {
        "layers.experts.up.lora_A.weight": (Tensors((f"{up}.lora_A.weight",), joined=0),),
        "layers.experts.up.lora_B.weight": (Tensors((f"{up}.lora_B.weight",), up_order, joined=(0, 2)),),
        "layers.experts.down.lora_A.weight": (Tensors((f"{down}.lora_A.weight",), joined=0),),
        "layers.experts.down.lora_B.weight": (Tensors((f"{down}.lora_B.weight",), (1, 2, 0), joined=1),),
    }


def either(first: Forms, second: Forms) -> Forms:
    return {name: first[name] + second[name] for name in first}


def shared_expert(name: str) -> dict[str, str]:
    return in_layers("layers", {f"experts.shared.{part}": f"mlp.{name}.{part}_proj" for part in ("gate", "up", "down")})


FUSED = fused("mlp.experts.gate_up_proj", "mlp.experts.down_proj")
ROUTER = in_layers("layers", {"experts.router": "mlp.gate"})
