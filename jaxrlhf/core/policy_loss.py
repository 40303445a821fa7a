"""What an actor minimises: a policy loss with the terms around it, and the checks that a user's own must pass."""

import dataclasses
import functools
from collections.abc import Callable
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np

from jaxrlhf.errors import RunError, UserError
from jaxrlhf.hf.pretrained import Pretrained
from jaxrlhf.models.passes import Outputs, PerTarget
from jaxrlhf.objectives import policy_losses
from jaxrlhf.objectives.loss_inputs import LossInputs
from jaxrlhf.user_code import exception_in_words, function_name

_PROBE_SHAPE = (2, 6)


@dataclasses.dataclass(frozen=True)
class Objective:
    """The settings of the actor's loss. The fields up to `entropy_coef` are those of `config.Online`."""

    policy_loss: str | Callable[..., Any] = dataclasses.field(default="ppo", hash=False)  # Or "cross_entropy".
    clip_low: float = 0.2
    clip_high: float = 0.2
    dual_clip: float | None = None
    sapo_tau_positive: float = 1.0
    sapo_tau_negative: float = 1.05
    ratio: str = "token"
    importance_correction: bool = False
    importance_cap: float = 2.0
    importance_floor: float = 0.5
    importance_mask: str | None = None
    entropy_coef: float = 0.0
    kl_in_loss: str | None = None  # The estimator, if KL from the reference is a term of the loss.
    kl_unbiased: bool = False  # As in `config.KL`.
    teacher: Pretrained | None = None  # Each token's KL from it is a term of the loss,
    teacher_weight: float = 1.0  # with this weight.

    @property
    def needs_every_token(self) -> bool:
        """Whether a token without an advantage may still have a gradient."""
        return bool(self.entropy_coef or self.kl_in_loss or self.teacher or callable(self.policy_loss))


class PolicyLoss:
    """The objective's policy loss, which is a built-in one or a user's function."""

    def __init__(self, objective: Objective) -> None:
        chosen = objective.policy_loss
        fn = chosen if callable(chosen) else _built_in(objective)
        # A partial can be hashed, as JAX needs, whatever object the function is.
        self._fn: Callable[[LossInputs], jax.Array] = functools.partial(fn)
        self._title: str | None = None  # How messages name a user's function.
        self.reads_reference = False
        if callable(chosen):
            self._title = f"The policy_loss {function_name(chosen)}"
            self._check()

    def __call__(self, inputs: LossInputs, has_loss: jax.Array) -> PerTarget:
        """Each token's "loss", and whether it is clipped or not finite. The loss is 0 outside the mask `has_loss`."""
        # Outside the mask the function may give NaN, which must not reach the gradient.
        guarded = jax.tree.map(lambda x: jnp.where(has_loss, x, jax.lax.stop_gradient(x)), inputs)
        loss = jnp.where(has_loss, self._fn(guarded), 0)

        # The loss's derivatives with respect to its inputs serve only the metrics and the check.
        fixed = jax.lax.stop_gradient(inputs)
        slopes = jax.grad(lambda x: self._fn(x).astype(jnp.float32).sum())(fixed)
        gives_finite = jnp.isfinite(loss + slopes.logprobs + slopes.entropy)
        got_finite = jnp.isfinite(sum(jax.tree.leaves(fixed)))
        is_sound = gives_finite | ~got_finite
        # A token counts as clipped if it has an advantage and no gradient. That works for any loss.
        clipped = (slopes.logprobs == 0) & (inputs.advantages != 0)
        return {"loss": loss, "clip_fraction": clipped, "not_finite": has_loss & ~is_sound}

    def require_finite(self, found: Outputs, advantages: np.ndarray) -> None:
        """Raises if a user's function has turned finite inputs into a loss or a gradient that is not finite."""
        if not self._title:
            return
        bad = found["not_finite"] > 0
        if bad.any():
            logprob = found["logprobs"][bad][0]
            advantage = advantages[bad][0]
            raise RunError(
                f"{self._title} gave a loss or a gradient that is not finite, at {bad.sum()} token(s). One has the "
                f"log-probability {logprob:.4g} and the advantage {advantage:.4g}. The actor was not updated with it."
            )

    def _check(self) -> None:
        """Tries a user's function on random inputs, and finds out whether it reads the reference."""
        random = np.random.default_rng(0)
        inputs = LossInputs(*(jnp.asarray(-random.uniform(0.5, 1, _PROBE_SHAPE)) for _ in LossInputs._fields))
        inputs = inputs._replace(advantages=jnp.asarray(random.normal(size=_PROBE_SHAPE)), entropy=-inputs.entropy)
        try:
            whole = jax.jit(self._fn)(inputs)
        except Exception as error:
            is_not_jax = isinstance(error, jax.errors.JAXTypeError | jax.errors.JAXIndexError)
            advice = " It is compiled: use jax.numpy, and jnp.where in place of `if`." if is_not_jax else ""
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
        """Whether each token gets the same loss when it is given alone."""
        try:
            alone = jax.jit(jax.vmap(self._fn))(jax.tree.map(lambda x: x.reshape(-1, 1, 1), inputs))
            return np.allclose(alone.reshape(_PROBE_SHAPE), whole, rtol=1e-3, atol=1e-5, equal_nan=True)
        except Exception:
            return False


def _built_in(objective: Objective) -> Callable[[LossInputs], jax.Array]:
    by_name: dict[str, Callable[[LossInputs], jax.Array]] = {
        "ppo": lambda inputs: policy_losses.ppo(inputs, objective.clip_low, objective.clip_high, objective.dual_clip),
        "cispo": lambda inputs: policy_losses.cispo(inputs, cap=1 + objective.clip_high),
        "sapo": lambda inputs: policy_losses.sapo(inputs, objective.sapo_tau_positive, objective.sapo_tau_negative),
        "cross_entropy": policy_losses.cross_entropy,
    }
    return by_name[str(objective.policy_loss)]
