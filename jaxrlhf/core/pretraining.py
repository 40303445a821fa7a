"""A language-model loss beside the actor's."""

from typing import Any

from jaxrlhf import config
from jaxrlhf.batching.lengths import Lengths
from jaxrlhf.core.language import language_loss, pack_demonstrations
from jaxrlhf.data.dataset import Dataset
from jaxrlhf.data.order import Stream
from jaxrlhf.hf.pretrained import Pretrained
from jaxrlhf.models.network import Weights
from jaxrlhf.models.passes import GradientPass
from jaxrlhf.runtime.context import Context


class Pretraining:
    """The language-model loss on rows of its own (PPO-ptx, Ouyang et al., 2022)."""

    def __init__(self, settings: config.Online, model: Pretrained, texts: list[Dataset], context: Context) -> None:
        assert settings.pretrain
        self._options, self._model = settings.pretrain, model
        self._stream = Stream.of(self._options.data, texts, seed=settings.seed, mixing=settings.mixing)
        lengths = Lengths.of(texts)
        model.folder.require_positions(lengths.longest, "The longest pretraining row (pretrain.max_tokens)")
        shape = context.batch_shape(lengths.longest, lengths, self._options.batch_size)
        self.train = GradientPass(
            "pretraining gradient", model.network, shape, language_loss, context.meter, ("weight",)
        )

    def add_gradient(self, gradients: Weights, counters: dict[str, Any]) -> float:
        """Gives the mean loss per token, before its weight."""
        examples = self._stream.take(counters["pretrain_rows"], self._options.batch_size)
        counters["pretrain_rows"] += len(examples)
        packed = pack_demonstrations(examples, self.train.shape)
        found = self.train(self._model.weights, gradients, packed, weight=self._options.weight / packed.target_count)
        return float(found["loss"].sum()) / self._options.weight
