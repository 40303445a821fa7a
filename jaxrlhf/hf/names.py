"""Which Hugging Face tensors stand for each of our weights. Import and export both go by this."""

import math
import re
from collections.abc import Container
from dataclasses import dataclass

import jax
import jax.numpy as jnp
import numpy as np

from jaxrlhf.errors import UserError
from jaxrlhf.hf.families.experts import adapter_forms
from jaxrlhf.hf.families.family import Family, Tensors
from jaxrlhf.models.network import Weight
from jaxrlhf.runtime.mesh import Axes

_PEFT_PREFIX = "base_model.model."
_LEAVES = {"lora_a": "lora_A.weight", "lora_b": "lora_B.weight", "codes": "weight", "scales": "weight"}
_BUFFERS = (".inv_freq", ".attn.causal_mask", "embeddings.position_ids", "_embeddings._weight")
_MASKS = (".attn.bias", ".attn.masked_bias", ".attention.bias", ".attention.masked_bias")


@dataclass(frozen=True)
class Stored:
    """One of our weights as files hold it."""

    weight: Weight
    form: Tensors
    base: str

    @classmethod
    def of(cls, family: Family, weight: Weight, present: Container[str] = ()) -> "Stored":
        """The weight in the form whose tensors are present, or else in the form that exports have."""
        leaf = _LEAVES.get(weight.leaf, weight.leaf)
        key = f"{weight.module}.{leaf}"
        forms = family.tensors.get(key) or adapter_forms(family.experts_module).get(key)
        if not forms:
            if not {key, weight.module} & family.modules.keys():
                raise UserError(f"The table of the family {family.class_prefix} has no name for {weight.module!r}.")
            name = family.modules.get(key) or f"{family.modules[weight.module]}.{leaf}"
            is_transposed = family.transposed and weight.layers and leaf == "weight" and len(weight.shape) == 2
            forms = (Tensors((name,), (1, 0) if is_transposed else None),)
        for form in forms[1:]:
            stored = cls(weight, form, family.base)
            if stored.names(weight.layers[0])[0] in present:
                return stored
        return cls(weight, forms[0], family.base)

    def names(self, layer: int | None) -> list[str]:
        """The names of one layer's tensors. `layer` is None for a weight outside the layers."""
        experts = self.weight.shape[0] if "{expert}" in self.form.names[0] else 1
        return [name.format(base=self.base, layer=layer, expert=n) for n in range(experts) for name in self.form.names]

    @property
    def all_names(self) -> list[str]:
        return [name for layer in self.weight.layers or [None] for name in self.names(layer)]

    @property
    def shape(self) -> tuple[int, ...]:
        """The shape of each stored tensor."""
        return self.form.each(self.weight.shape)

    @property
    def axes(self) -> Axes:
        return self.form.each(self.weight.axes, lambda pair: pair[0] or pair[1])


def to_ours(form: Tensors, shape: tuple[int, ...], tensors: list[jax.Array]) -> jax.Array:
    """One layer's weight. `shape` is ours, which matters only where the form splits or joins axes."""
    whole = jnp.stack(tensors) if form.counts(shape) else tensors[0]
    if form.counts(shape) or form.joined != ():
        whole = whole.reshape(form.reordered(shape))
    return whole if form.order is None else whole.transpose(np.argsort(form.order).tolist())


def to_theirs(form: Tensors, weight: jax.Array) -> jax.Array:
    """One layer's tensors, along a first axis."""
    reordered = weight if form.order is None else weight.transpose(form.order)
    return reordered.reshape(math.prod(form.counts(weight.shape)), *form.each(weight.shape))


def peft_name(tensor: str) -> str:
    return _PEFT_PREFIX + tensor


def standard_name(family: Family, stored: str) -> str:
    """A stored tensor's name as the family's table has it, which is that of a model with a head."""
    name = stored.removeprefix(_PEFT_PREFIX).removeprefix("pretrained_model.")
    name = re.sub(r"^(v_head|value_head)(\.summary)?\.", "score.", name)
    name = name.replace("LayerNorm.gamma", "LayerNorm.weight").replace("LayerNorm.beta", "LayerNorm.bias")
    for pattern, replacement in family.renames:
        name = re.sub(pattern, replacement.format(base=family.base), name)
    paths = [path.split(".") for path in family.modules.values()]
    in_base = {path[1] for path in paths if path[0] == "{base}"}
    if not any(path[0] == "pooler" for path in paths):
        in_base.add("pooler")
    return f"{family.base}.{name}" if name.split(".")[0] in in_base else name


def is_buffer(name: str) -> bool:
    """Older versions of Transformers stored these constants beside the weights."""
    return name.endswith(_BUFFERS + _MASKS)
