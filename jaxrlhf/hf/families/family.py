"""What a model family is made of."""

import dataclasses
import math
from collections.abc import Callable, Mapping
from typing import Any

from jaxrlhf.hf.settings import Settings
from jaxrlhf.models.architecture import Architecture


@dataclasses.dataclass(frozen=True)
class Tensors:
    """How files hold a layer's weight: its axes are reordered, pairs may be joined, and the first may be split off."""

    names: tuple[str, ...]  # "{expert}" splits the first axis. Several names split the next.
    order: tuple[int, ...] | None = None
    joined: int | tuple[int, ...] = ()  # Each of these axes and the next, after the reordering.

    def counts(self, shape: tuple[int, ...]) -> tuple[int, ...]:
        """The sizes of the axes that are split off."""
        split_axes = 1 if "{expert}" in self.names[0] else 0
        if len(self.names) > 1:
            split_axes += 1
        return shape[:split_axes]

    def unnamed(self) -> "Tensors":
        """This form without its tensors' names, so that weights of one shape share a compiled program."""
        return dataclasses.replace(self, names=tuple("{expert}" if "{expert}" in name else "" for name in self.names))

    def reordered(self, per_axis: tuple[Any, ...]) -> tuple[Any, ...]:
        return per_axis if self.order is None else tuple(per_axis[axis] for axis in self.order)

    def each(self, per_axis: tuple[Any, ...], join: Callable[[Any], Any] = math.prod) -> tuple[Any, ...]:
        """Turns our weight's shape into each stored tensor's. With another `join`, it does so for logical axes."""
        own = self.reordered(per_axis)
        joined = (self.joined,) if isinstance(self.joined, int) else self.joined
        for at in reversed(joined):
            own = (*own[:at], join(own[at : at + 2]), *own[at + 2 :])
        return own[len(self.counts(per_axis)) :]


@dataclasses.dataclass(frozen=True)
class Family:
    class_prefix: str  # As in "Llama" + "ForSequenceClassification".
    read: Callable[[Settings], Architecture]
    # Our modules, or bare weights, to theirs. "{base}" is the base model's name and "{layer}" a number.
    modules: Mapping[str, str]
    _: dataclasses.KW_ONLY
    # Weights that files hold in another shape, or in one of several. Exports take the first.
    tensors: Mapping[str, tuple[Tensors, ...]] = dataclasses.field(default_factory=dict)
    renames: tuple[tuple[str, str], ...] = ()  # Patterns in other spellings of the tensors' names, and the table's.
    carries: Callable[[str, Architecture], bool] | None = None  # Tensors that we do not use, and exports keep.
    base: str = "model"
    transposed: bool = False  # The layers' weights are stored as [inputs, outputs].
    layers_setting: str = "num_hidden_layers"
    vocab_setting: str = "vocab_size"
    language_class: str | None = None  # Where it is not the prefix + "ForCausalLM".
    # Where Transformers lacks the family: the one whose config has the same form, or else its settings' defaults.
    config_type: str | Mapping[str, Any] | None = None
    declares: tuple[str, ...] = ()  # Settings that it reads, and that would be refused for any other family.
    # What Transformers 4 calls RoPE's settings, where that differs. None: it has no other form.
    older_rope: Mapping[str, str] | None = dataclasses.field(default_factory=dict)
    experts_module: str = "mlp.experts"  # Where a layer of Transformers 5 has the routed experts. PEFT goes by that.
    vllm_lora: bool = True  # Whether vLLM takes its adapters. If not, they are merged for it.
    ends_without_window: bool = False  # Transformers takes the window from its last layer.
    is_wrapped: bool = False  # It is the `text_config` of a multimodal model.

    def class_name(self, is_classifier: bool) -> str:
        if is_classifier:
            return f"{self.class_prefix}ForSequenceClassification"
        return self.language_class or f"{self.class_prefix}ForCausalLM"


def in_layers(path: str, modules: Mapping[str, str]) -> dict[str, str]:
    """Entries of a table of modules, for layers that they call `path`.0, `path`.1 and so on."""
    return {f"layers.{ours}": f"{{base}}.{path}.{{layer}}.{theirs}" for ours, theirs in modules.items()}
