"""The policy loss that a config names, and the checks that a user's own must pass."""

import functools
from collections.abc import Callable
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np

from jaxrlhf import config
from jaxrlhf.errors import RunError, UserError
from jaxrlhf.models.passes import Grids, PerTarget
from jaxrlhf.objectives import policy_losses
from jaxrlhf.objectives.loss_inputs import LossInputs
from jaxrlhf.user_code import exception_in_words, function_name

_PROBE_SHAPE = (2, 6)


class PolicyLoss:
    def __init__(self, settings: config.Online) -> None:
        chosen, self.reads_reference = settings.policy_loss, False
        # A partial can be hashed, as JAX needs, whatever object the function is.
        self._fn: Callable[[LossInputs], jax.Array] = functools.partial(
            chosen if callable(chosen) else _built_in(settings)
        )
        self._title = f"The policy_loss {function_name(chosen)}" if callable(chosen) else None
        if self._title:
            self._check()

    def __call__(self, inputs: LossInputs, counts: jax.Array) -> PerTarget:
        """Each token's "loss" where it `counts`, and what its gradient shows. Elsewhere it may be anything."""
        guarded = jax.tree.map(lambda x: jnp.where(counts, x, jax.lax.stop_gradient(x)), inputs)
        loss = jnp.where(counts, self._fn(guarded), 0)
        slopes = jax.grad(lambda x: self._fn(x).astype(jnp.float32).sum())(fixed := jax.lax.stop_gradient(inputs))
        is_sound = jnp.isfinite(loss + slopes.logprobs + slopes.entropy) | ~jnp.isfinite(sum(jax.tree.leaves(fixed)))
        clipped = (slopes.logprobs == 0) & (inputs.advantages != 0)
        return {"loss": loss, "clip_fraction": clipped, "not_finite": counts & ~is_sound}

    def require_finite(self, found: Grids, advantages: np.ndarray) -> None:
        """Blames the function only where all that it was given was finite."""
        if self._title and (bad := found["not_finite"] > 0).any():
            logprob, advantage = found["logprobs"][bad][0], advantages[bad][0]
            raise RunError(
                f"{self._title} gave a loss or a gradient that is not finite, at {bad.sum()} token(s). One has the "
                f"log-probability {logprob:.4g} and the advantage {advantage:.4g}. The actor was not updated with it."
            )

    def _check(self) -> None:
        random = np.random.default_rng(0)
        inputs = LossInputs(*(jnp.asarray(-random.uniform(0.5, 1, _PROBE_SHAPE)) for _ in LossInputs._fields))
        inputs = inputs._replace(advantages=jnp.asarray(random.normal(size=_PROBE_SHAPE)), entropy=-inputs.entropy)
        try:
            whole = jax.jit(self._fn)(inputs)
        except Exception as error:
            is_not_jax = isinstance(error, jax.errors.JAXTypeError | jax.errors.JAXIndexError)
            advice = " It is compiled: use jax.numpy, and jnp.where in place of `if`." * is_not_jax
            raise UserError(f"{self._title} raised {exception_in_words(error)}.{advice}") from error
        if getattr(whole, "shape", None) != _PROBE_SHAPE:
            found = f"the shape {whole.shape}" if hasattr(whole, "shape") else f"a {type(whole).__name__}"
            raise UserError(
                f"{self._title} must give each token's loss, in the shape of its inputs, but gave {found} for "
                f"{_PROBE_SHAPE}. Leave masks and averaging to `loss_average`."
            )
        if not self._is_per_token(inputs, whole):
            raise UserError(
                f"{self._title} makes a token's loss depend on other tokens, as a mean or a sum does. It sees packed "
                "microbatches, so that would change with microbatch_tokens. Use `advantage` or ratio='sequence'."
            )
        self.reads_reference = self._computes_otherwise_without_reference(inputs)

    def _computes_otherwise_without_reference(self, inputs: LossInputs) -> bool:
        def traced(**changes: Any) -> str:
            return str(jax.make_jaxpr(lambda x: self._fn(x._replace(**changes)))(inputs))

        try:
            return traced(reference_logprobs=None) != traced()
        except Exception:
            return True

    def _is_per_token(self, inputs: LossInputs, whole: jax.Array) -> bool:
        try:
            alone = jax.jit(jax.vmap(self._fn))(jax.tree.map(lambda x: x.reshape(-1, 1, 1), inputs))
            return np.allclose(alone.reshape(_PROBE_SHAPE), whole, rtol=1e-3, atol=1e-5, equal_nan=True)
        except Exception:
            return False


def _built_in(settings: config.Online) -> Callable[[LossInputs], jax.Array]:
    if settings.policy_loss == "cispo":
        return lambda inputs: policy_losses.cispo(inputs, cap=1 + settings.clip_high)
    if settings.policy_loss == "sapo":
        return lambda inputs: policy_losses.sapo(inputs, settings.sapo_tau_positive, settings.sapo_tau_negative)
    return lambda inputs: policy_losses.ppo(inputs, settings.clip_low, settings.clip_high, settings.dual_clip)
