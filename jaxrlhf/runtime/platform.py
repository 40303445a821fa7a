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
    page_tokens: int = 64  # In a page of the KV cache.
    prefill_tokens: int = 2048  # The most that one call adds to a shard's cache.
    decoding_steps: int = 64  # In one call. Between calls the device waits for the host, as long as for several steps.
    paged_tasks: int = 256  # That the plain paged kernel takes at a time.
    expert_rows: tuple[int, int] = (16, 1024)  # The least and the most in a tile of the plain grouped kernel.

    kernels: tuple[str, ...] = ()  # Those that "auto" may choose, beside the plain ones.
    largest_cudnn_head: int = 0
    has_graphs: bool = False
    interprets_pallas: bool = False  # Lets a CPU run the kernels in Pallas, which serves only to test them.

    # A CPU's product kernel repacks its right operand. So products are arranged by hand, and barriers keep them so.
    arranges_products: bool = False
    disabled_passes: tuple[str, ...] = ()
    in_place_options: tuple[tuple[str, Any], ...] = ()  # Without them, an update would copy the optimiser's state.
    overlap_options: tuple[tuple[str, Any], ...] = ()  # For the compiler, to run collectives beside products.

    def can_run(self, kernel: str) -> bool:
        """Whether it can run this TPU kernel, natively or in the interpreter."""
        return kernel in self.kernels or self.interprets_pallas

    @property
    def compiler_options(self) -> dict[str, Any]:
        return {"xla_disable_hlo_passes": ",".join(self.disabled_passes)} if self.disabled_passes else {}

    @property
    def offload_options(self) -> dict[str, Any]:
        """To overlap copies with work, a GPU's scheduler would fetch all that has room from the host at once."""
        return {"xla_gpu_enable_latency_hiding_scheduler": False} if self.name == "gpu" else {}

    @property
    def graph_options(self) -> dict[str, Any]:
        """With these, a whole program becomes one CUDA graph, with its loops and collectives."""
        commands = "FUSION,CUBLAS,CUBLASLT,CUDNN,CUSTOM_CALL,COLLECTIVES,WHILE,CONDITIONAL"
        return {"xla_gpu_enable_command_buffer": commands} if self.has_graphs else {}


CPU = Platform(
    name="cpu",
    dtype="float32",
    microbatch_tokens=1024,
    token_multiple=8,
    shorter_sizes=(0.6, 0.25),
    attention_block=64,
    logit_chunk=256,
    slots_per_shard=64,
    page_tokens=32,
    prefill_tokens=512,
    decoding_steps=16,
    paged_tasks=4,
    expert_rows=(16, 128),
    interprets_pallas=True,
    arranges_products=True,
    disabled_passes=("cse_barrier_expander",),  # It would drop the barriers before they had any effect.
    in_place_options=(("xla_cpu_copy_insertion_use_region_analysis", True),),
)
_TPU_OVERLAP = (
    ("xla_enable_async_all_gather", "true"),
    ("xla_tpu_enable_async_collective_fusion", "true"),
    ("xla_tpu_enable_async_collective_fusion_fuse_all_gather", "true"),
    ("xla_tpu_enable_async_collective_fusion_multiple_steps", "true"),
    ("xla_tpu_overlap_compute_collective_tc", "true"),
    ("xla_tpu_enable_data_parallel_all_reduce_opt", "true"),
    ("xla_tpu_data_parallel_opt_different_sized_ops", "true"),
)
# A layer's weights are gathered as one, during the layer before it, and its gradients scattered during the next.
_GPU_OVERLAP = (
    ("xla_gpu_pipeline_all_gather", "COLLECTIVE_PIPELINING_MODE_ON"),
    ("xla_gpu_pipeline_all_reduce", "COLLECTIVE_PIPELINING_MODE_ON"),
    ("xla_gpu_all_gather_combine_threshold_bytes", 1 << 30),
    ("xla_gpu_reduce_scatter_combine_threshold_bytes", 1 << 30),
    ("xla_gpu_enable_latency_hiding_scheduler", True),
    ("xla_gpu_enable_analytical_sol_latency_estimator", False),  # With it, the scatters overlap nothing.
)
TPU = Platform(name="tpu", kernels=("splash", "tpu", "megablox"), overlap_options=_TPU_OVERLAP)
# That pass would join the weights of products with one input, at every decoding step anew.
PLAIN_GPU = Platform(name="gpu", disabled_passes=("dot-merger",), overlap_options=_GPU_OVERLAP)
GPU = dataclasses.replace(PLAIN_GPU, kernels=("cudnn",), has_graphs=True, largest_cudnn_head=128)
HOPPER = dataclasses.replace(GPU, kernels=("hopper", "cudnn"), largest_cudnn_head=256)


def platform_of(device: Any) -> Platform:
    if device.platform != "gpu":
        return TPU if device.platform == "tpu" else CPU
    # Some NVIDIA cards' names lack the maker. AMD's have a capability too, spelt "gfx942".
    major = str(getattr(device, "compute_capability", "")).partition(".")[0]
    if not major.isdecimal() or int(major) < 8:
        return PLAIN_GPU
    return HOPPER if int(major) == 9 else GPU
