"""A Hugging Face Llama in Tunix, and the critic that Tunix's PPO leaves to its user."""

import functools
from typing import Any

import jax
import jax.numpy as jnp
import transformers
from flax import nnx
from tunix.models.llama3 import model as llama
from tunix.models.llama3 import params


def load_llama(path: str, mesh: jax.sharding.Mesh) -> llama.Llama3:
    stored = transformers.AutoConfig.from_pretrained(path)
    theta = stored.rope_parameters["rope_theta"]
    llama.apply_rope = functools.partial(llama.apply_rope, rope_theta=theta)  # Its attention ignores the config's.
    sizes = llama.ModelConfig(
        num_layers=stored.num_hidden_layers,
        vocab_size=stored.vocab_size,
        embed_dim=stored.hidden_size,
        hidden_dim=stored.intermediate_size,
        num_heads=stored.num_attention_heads,
        head_dim=stored.head_dim,
        num_kv_heads=stored.num_key_value_heads,
        rope_theta=theta,
        norm_eps=stored.rms_norm_eps,
        weight_tying=stored.tie_word_embeddings,
    )
    return params.create_model_from_safe_tensors(path, sizes, mesh, jnp.float32)


class Critic(nnx.Module):
    def __init__(self, body: llama.Llama3, mesh: jax.sharding.Mesh) -> None:
        everywhere = jax.NamedSharding(mesh, jax.P())
        self.body, self.head = body, nnx.Param(jnp.zeros((body.config.embed_dim, 1), device=everywhere))

    def __call__(self, tokens: jax.Array, positions: jax.Array, cache: Any, attention_mask: jax.Array) -> jax.Array:
        hidden, _ = self.body(tokens, positions, cache, attention_mask, skip_lm_head=True)
        return hidden @ self.head[...]
