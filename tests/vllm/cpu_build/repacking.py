"""vLLM 0.32 packs experts for its CPU kernel when it starts, but not when it reloads them. This mends that."""

from vllm.model_executor.layers.fused_moe.unquantized_fused_moe_method import UnquantizedFusedMoEMethod

set_up = UnquantizedFusedMoEMethod._setup_kernel


def set_up_as_at_the_start(self, *arguments, **options):
    self.moe_kernel = None
    set_up(self, *arguments, **options)


UnquantizedFusedMoEMethod._setup_kernel = set_up_as_at_the_start


class Worker:
    pass
