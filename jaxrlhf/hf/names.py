"""Which Hugging Face tensors stand for each of our weights. Import and export both go by this."""

import re

from jaxrlhf.hf.families import Family
from jaxrlhf.models.network import Network, is_stacked

_PEFT_PREFIX = "base_model.model."
_LEAVES = {"lora_a": "lora_A.weight", "lora_b": "lora_B.weight", "codes": "weight", "scales": "weight"}


def tensor_names(family: Family, network: Network, name: str) -> list[str]:
    """One name for each layer of a stacked weight, or else just one."""
    module, _, leaf = name.rpartition(".")
    pattern = f"{family.modules[module]}.{_LEAVES.get(leaf, leaf)}"
    layers = range(network.architecture.num_layers if is_stacked(name) else 1)
    return [pattern.format(base=family.base, layer=layer) for layer in layers]


def tensor_shapes(family: Family, network: Network, name: str) -> dict[str, tuple[int, ...]]:
    shape = network.shapes[name].shape[is_stacked(name) :]
    return dict.fromkeys(tensor_names(family, network, name), shape[::-1] if is_transposed(family, name) else shape)


def peft_name(tensor: str) -> str:
    return _PEFT_PREFIX + tensor


def is_transposed(family: Family, name: str) -> bool:
    return family.transposed and is_stacked(name) and name.endswith((".weight", ".codes", ".scales"))


def standard_name(family: Family, stored: str) -> str:
    """A stored tensor's name as today's Transformers gives it to a model with a head."""
    name = stored.removeprefix(_PEFT_PREFIX).removeprefix("pretrained_model.")
    name = re.sub(r"^(v_head|value_head)(\.summary)?\.", "score.", name)
    name = name.replace("LayerNorm.gamma", "LayerNorm.weight").replace("LayerNorm.beta", "LayerNorm.bias")
    in_base = {path.split(".")[1] for path in family.modules.values() if path.startswith("{base}.")} | {"pooler"}
    return f"{family.base}.{name}" if name.split(".")[0] in in_base else name


def is_buffer(name: str) -> bool:
    """Older versions of Transformers stored these constants beside the weights."""
    return name.endswith(("rotary_emb.inv_freq", ".attn.bias", ".attn.masked_bias", "embeddings.position_ids"))
