"""What a policy loss is given. It imports no JAX, so that the package can offer it without starting that."""

from typing import TYPE_CHECKING, NamedTuple

if TYPE_CHECKING:
    from jax import Array


class LossInputs(NamedTuple):
    """Arrays of one shape, with a value for each sampled token. Tokens of several completions lie side by side."""

    logprobs: "Array"
    """The actor's, with their gradient."""
    old_logprobs: "Array"
    """The actor's before this step's updates. With ratio="sequence", moved so that the ratio is the completion's."""
    sampler_logprobs: "Array"
    """Those that the engine sampled with."""
    reference_logprobs: "Array"
    """The reference is loaded for a function that reads them, whatever `kl.coef` is."""
    advantages: "Array"
    entropy: "Array"
    """The actor's, with its gradient."""
