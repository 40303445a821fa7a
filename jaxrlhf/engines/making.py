"""Makes the engine that a config names."""

from collections.abc import Sequence

from jaxrlhf import config
from jaxrlhf.batching.lengths import Lengths
from jaxrlhf.engines.engine import Engine
from jaxrlhf.engines.jax.engine import JaxEngine
from jaxrlhf.engines.vllm.engine import VLLMEngine
from jaxrlhf.hf.pretrained import Pretrained
from jaxrlhf.runtime.context import Context


def make_engine(
    model: Pretrained,
    rollout: config.Rollout,
    stop_ids: Sequence[int],
    context: Context,
    *,
    samples: int,
    prompts: Lengths,
    probe_prompts: Sequence[list[int]],
) -> Engine:
    """Call it after making every model and optimiser, as the JAX sampler takes the memory that they leave."""
    if isinstance(rollout.engine, config.VLLM):
        return VLLMEngine(model, rollout, stop_ids, context, longest_prompt=prompts.longest, probes=probe_prompts)
    return JaxEngine(model, rollout, stop_ids, context, samples=samples, prompts=prompts)
