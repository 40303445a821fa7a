"""What the stages share that learn from a chosen and a rejected completion."""

from collections.abc import Sequence

import jax
import jax.numpy as jnp
import numpy as np

from jaxrlhf.algorithms.offline import OfflineTrainer, Prepared
from jaxrlhf.batching.batch import Batch
from jaxrlhf.batching.microbatches import Microbatch
from jaxrlhf.batching.sequences import TokenSequence
from jaxrlhf.data.examples import Pair
from jaxrlhf.models.passes import Outputs
from jaxrlhf.objectives.losses import sum_by_sequence


class PairTrainer(OfflineTrainer):
    """A pair stays in one shard and shares its prompt. Its loss stands at the chosen completion's first target."""

    def _paired(self, sequences: list[TokenSequence]) -> Prepared:
        batch = Batch(sequences, 2, self._shape, together=True)
        return Prepared(batch, {"weight": batch.at(batch.starts[::2], 1.0)}, np.ones(len(sequences) // 2, int))

    @staticmethod
    def _sides(values: jax.Array, batch: Microbatch) -> tuple[jax.Array, jax.Array]:
        """At each target, the sums of `values` over its pair's chosen completion and over its rejected one."""
        sums = sum_by_sequence(values, batch.target_sequences, batch.target_mask)
        chosen = batch.target_sequences // 2 * 2
        return jnp.take_along_axis(sums, chosen, axis=1), jnp.take_along_axis(sums, chosen + 1, axis=1)

    def _per_example(self, found: Outputs, batch: Batch, examples: Sequence[Pair]) -> dict[str, np.ndarray]:
        chosen = found["chosen"][batch.starts[::2]].astype(float)
        rejected = found["rejected"][batch.starts[::2]].astype(float)
        accuracy = (np.sign(chosen - rejected) + 1) / 2  # A tie counts as half right.
        return {"accuracy": accuracy, "chosen_reward": chosen, "rejected_reward": rejected}
