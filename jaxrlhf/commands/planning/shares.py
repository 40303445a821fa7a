"""How a machine's chips and their memory are divided between JAX and the vLLM servers that the run starts."""

from typing import NamedTuple

from jaxrlhf import config
from jaxrlhf.commands.planning.machines import Machine
from jaxrlhf.commands.planning.memory import Memory
from jaxrlhf.engines.vllm import gpus
from jaxrlhf.models.network import Network, layer_parameters


class VLLMMemory(NamedTuple):
    """The memory on each of vLLM's cards."""

    cards: int
    limit_bytes: int
    weight_bytes: int
    cache_tokens: int  # At most, since its activations take from the same share.
    needed_tokens: int  # It does not start without room for one sequence.
    left_to_jax_bytes: int | None  # While it is awake, if it sleeps during updates.

    def leaves_room(self, memory: Memory) -> bool:
        return self.left_to_jax_bytes is None or memory.beside_vllm <= self.left_to_jax_bytes

    @property
    def fits(self) -> bool:
        return self.cache_tokens >= self.needed_tokens


def jax_part(settings: config.Stage, machine: Machine) -> tuple[Machine, int]:
    """The chips that JAX trains on, and the bytes that it may use of each."""
    if not machine.is_gpu:
        return machine, machine.chip.memory
    division = _division(settings, machine)
    size = len(division.jax_gpus) if division and division.jax_gpus else machine.size
    return machine._replace(size=size), int(gpus.jax_share(division) * machine.chip.memory)


def vllm_memory(settings: config.Stage, machine: Machine, actor: Network) -> VLLMMemory | None:
    if not isinstance(settings, config.Online):
        return None
    division = _division(settings, machine)
    if not division:
        return None
    architecture = actor.architecture
    width = actor.compute.dtype.itemsize
    split = len(division.servers[0])  # The cards of one server.
    tables = 1 if architecture.tied_embeddings else 2
    parameters = layer_parameters(architecture) + tables * architecture.vocab_size * architecture.hidden_size
    limit = int(division.vllm_share * machine.chip.memory)
    weights = int(parameters * width / split)
    per_token = width * architecture.cached_features(split)
    needed = settings.rollout.max_prompt_tokens + settings.widest_rollout.episode_tokens
    engine = gpus.managed_engine(settings)
    left = int(gpus.USABLE_SHARE * machine.chip.memory) - limit if engine and engine.sleep else None
    cache = max(limit - weights, 0) // per_token
    return VLLMMemory(split * len(division.servers), limit, weights, cache, needed, left)


def _division(settings: config.Stage, machine: Machine) -> gpus.Division | None:
    engine = gpus.managed_engine(settings)
    return gpus.divide(engine, list(map(str, range(machine.size)))) if engine and machine.is_gpu else None
