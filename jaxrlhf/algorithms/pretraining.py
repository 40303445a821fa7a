"""A language-model loss beside the actor's."""

import dataclasses
from typing import Any

from jaxrlhf import config
from jaxrlhf.batching.batch import Batch
from jaxrlhf.batching.lengths import Lengths
from jaxrlhf.batching.sequences import TokenSequence
from jaxrlhf.core.language import language_loss
from jaxrlhf.core.trained import Trained
from jaxrlhf.data.dataset import Dataset
from jaxrlhf.data.order import Stream
from jaxrlhf.models.passes import GradientPass
from jaxrlhf.runtime import hosts


class Pretraining:
    """The language-model loss on rows of its own (PPO-ptx, Ouyang et al., 2022)."""

    def __init__(self, settings: config.Online, actor: Trained, texts: list[Dataset]) -> None:
        assert settings.pretrain
        self.options = settings.pretrain
        self._actor = actor
        self._stream = Stream(self.options.data, texts, seed=settings.seed, mixing=settings.mixing)
        model = actor.model
        lengths = Lengths.of(texts)
        model.folder.require_positions(lengths.longest, "The longest pretraining row (pretrain.max_tokens)")
        shape = model.context.batch_shape(lengths.longest, lengths, self.options.batch_size)
        meter = model.context.meter
        self.train = GradientPass("pretraining gradient", model.network, shape, language_loss, meter, ("weight",))

    def add_gradient(self, step: int, counters: dict[str, Any]) -> float:
        """Adds the gradient of the next rows, and advances their position in `counters`.

        Returns the loss per token, without the pretraining weight.
        """
        stream = self._stream
        size = self.options.batch_size
        shares = hosts.on_leader(lambda: stream.shares(step))
        position = stream.restored(counters.get("pretrain_stream"))
        if position is None:
            position = stream.position_after(counters["pretrain_rows"], size, shares)
        examples = [stream[row] for row in stream.draw(position, size, shares)]
        counters["pretrain_stream"] = dataclasses.asdict(position)
        counters["pretrain_rows"] += size
        batch = Batch(list(map(TokenSequence.predicting, examples)), 1, self.train.shape)
        found = self._actor.add_gradient(self.train, batch.packed(), weight=self.options.weight / batch.size)
        return float(found["loss"].sum()) / self.options.weight
