"""All that differs between a CPU, a GPU and a TPU, in one profile each. A test can force any of them on a CPU."""

import dataclasses
from typing import Any, Literal


@dataclasses.dataclass(frozen=True, kw_only=True)
class Platform:
    """The defaults are an accelerator's."""

    name: Literal["cpu", "gpu", "tpu"]
    dtype: str = "bfloat16"  # Of compute, where the config leaves it open.
    microbatch_tokens: int = 4096  # Likewise.
    token_multiple: int = 128  # Microbatches are padded to it.
    shorter_sizes: tuple[float, ...] = (0.7, 0.45, 0.2)  # Of the usual microbatch. Each is another compilation.
    attention_block: int = 256  # Of the plain kernel.
    logit_chunk: int = 1024  # Tokens whose logits exist at once.
    slots_per_shard: int = 256  # Past this, more decoding slots add no speed.
    page_tokens: tuple[int, int] = (32, 256)  # The least and the most in a page of the KV cache.
    least_chunk_pages: int = 4  # That decoding reads at a time.
    most_chunk_pages: int = 1024
    extension_tokens: int = 512  # That one call appends to a shard's episodes between their turns.
    expert_rows: tuple[int, int] = (16, 1024)  # The least and the most tokens that an expert takes at a time.
    light_expert_load: int = 64  # Up to so many tokens for each, all experts go at once.

    fused_attention: Literal["splash", "cudnn"] | None = None
    largest_cudnn_head: int = 0
    interprets_pallas: bool = False  # Lets splash attention run off a TPU, which serves only to test it.

    # A CPU's product kernel repacks its right operand. So products are arranged by hand, and barriers keep them so.
    arranges_products: bool = False
    disabled_passes: tuple[str, ...] = ()

    @property
    def compiler_options(self) -> dict[str, Any]:
        return {"xla_disable_hlo_passes": ",".join(self.disabled_passes)} if self.disabled_passes else {}


CPU = Platform(
    name="cpu",
    dtype="float32",
    microbatch_tokens=1024,
    token_multiple=8,
    shorter_sizes=(0.6, 0.25),
    attention_block=64,
    logit_chunk=256,
    slots_per_shard=64,
    page_tokens=(32, 32),
    least_chunk_pages=24,
    most_chunk_pages=32,
    extension_tokens=128,
    expert_rows=(16, 128),
    light_expert_load=0,
    interprets_pallas=True,
    arranges_products=True,
    disabled_passes=("cse_barrier_expander",),  # It would drop the barriers before they had any effect.
)
TPU = Platform(name="tpu", fused_attention="splash")
# That pass would join the weights of products with one input, at every decoding step anew.
PLAIN_GPU = Platform(name="gpu", disabled_passes=("dot-merger",))
GPU = dataclasses.replace(PLAIN_GPU, fused_attention="cudnn", largest_cudnn_head=128)
HOPPER = dataclasses.replace(GPU, largest_cudnn_head=256)


def platform_of(device: Any) -> Platform:
    if device.platform != "gpu":
        return TPU if device.platform == "tpu" else CPU
    # Some NVIDIA cards' names lack the maker. AMD's have a capability too, spelt "gfx942".
    major = str(getattr(device, "compute_capability", "")).partition(".")[0]
    if not major.isdecimal() or int(major) < 8:
        return PLAIN_GPU
    return HOPPER if int(major) == 9 else GPU
