"""A model in training, with the gradient that it accumulates between two updates."""

from typing import Any

from jaxrlhf.batching.microbatches import Packed
from jaxrlhf.batching.shapes import BatchShape
from jaxrlhf.core.train_state import TrainState
from jaxrlhf.hf.pretrained import Pretrained
from jaxrlhf.models.network import Weights
from jaxrlhf.models.passes import GradientPass, Outputs


class Trained:
    """Accumulates gradients and applies them. It has no weights until `train_state.load` is called.

    `total_steps` is needed only by a learning rate that decays over the whole run.
    """

    def __init__(
        self,
        model: Pretrained,
        shape: BatchShape,
        *,
        usual_rate: float,
        total_steps: int | None = None,
        reference_ema: float | None = None,
    ) -> None:
        self.model = model
        self.shape = model.network.suited(shape)
        self.train_state = TrainState(model, total_steps, usual_rate, reference_ema)
        self.programs = list(self.train_state.programs)  # Subclasses add theirs.
        self._gradients: Weights = {}

    @property
    def has_gradient(self) -> bool:
        return bool(self._gradients)

    def add_gradient(self, gradient_pass: GradientPass, packed: Packed, **inputs: Any) -> Outputs:
        """Runs a gradient pass of this model, adds its gradient to the accumulated one, and returns its outputs.

        If the pass fails, the whole gradient is cleared, because it would hold only some of the microbatches.
        """
        try:
            if not self.has_gradient:
                self._gradients = self.train_state.zero_gradients()
            return gradient_pass(self.model.weights, self._gradients, packed, **inputs)
        except BaseException:
            self.clear_gradient()
            raise

    def clear_gradient(self) -> None:
        self._gradients = {}

    def optim_step(self, step: int) -> dict[str, float]:
        """Applies and clears the gradient, at the learning rate of a step that is counted from 1."""
        assert self.has_gradient
        try:
            return self.train_state.update(self._gradients, step)
        finally:
            self.clear_gradient()
