"""Scores from likeness to example answers."""

from collections.abc import Collection, Sequence

import numpy as np

from jaxrlhf import config
from jaxrlhf.batching.microbatches import Microbatch
from jaxrlhf.batching.packing import pack
from jaxrlhf.batching.sequences import TokenSequence
from jaxrlhf.data.episode import Episode
from jaxrlhf.errors import UserError
from jaxrlhf.hf.folder import open_model
from jaxrlhf.hf.pretrained import Pretrained
from jaxrlhf.models.passes import ForwardPass, PerTarget
from jaxrlhf.models.transformer import Transformer
from jaxrlhf.runtime.context import Context

_SIGNS = {"good_answers": 1.0, "bad_answers": -1.0}


class SimilarityScorer:
    def __init__(
        self, name: str, options: config.SimilarityReward, context: Context, ample_tokens: int, columns: Collection[str]
    ) -> None:
        if not set(_SIGNS) & set(columns):
            raise UserError(f"The reward {name} needs a `good_answers` or `bad_answers` column in the data.")
        self._options = options
        self._context = context
        self._name = name
        model = config.Model(options.path, dtype=options.dtype, attention=options.attention, revision=options.revision)
        self._folder = open_model(model)
        if not self._folder.architecture.encoder:
            raise UserError(f"{options.path} is a decoder. SimilarityReward needs an encoder, such as BERT.")
        self.model = Pretrained(f"reward {name}", self._folder, model, context, head="none")
        self._usual_length = ample_tokens
        self._passes: dict[int, ForwardPass] = {}
        self.programs = self._pass_for(ample_tokens).programs

    def score(self, episodes: Sequence[Episode]) -> np.ndarray:
        """The similarity to the closest example, negated if that is a bad one. NaN for a row without examples."""
        examples = [_examples(episode) for episode in episodes]
        texts = [episode.completion for episode in episodes] + [text for row in examples for text, _ in row]
        tokenizer = self._folder.tokenizer
        ids = {text: tokenizer.encode_whole(text) for text in texts}
        vectors = dict(zip(ids, self.embed(list(ids.values())), strict=True))
        special = set(tokenizer.hf.all_special_ids)
        words = {text: set(found) - special for text, found in ids.items()}

        def similarity(a: str, b: str) -> float:
            cosine = vectors[a] @ vectors[b] / max(np.linalg.norm(vectors[a]) * np.linalg.norm(vectors[b]), 1e-12)
            jaccard = len(words[a] & words[b]) / max(len(words[a] | words[b]), 1)
            return self._options.cosine_weight * max(float(cosine), 0) + self._options.jaccard_weight * jaccard

        scores = []
        for episode, row in zip(episodes, examples, strict=True):
            signed = [sign * similarity(episode.completion, text) for text, sign in row]
            scores.append(max(signed, key=abs, default=np.nan))
        return np.array(scores)

    def embed(self, texts: list[list[int]]) -> np.ndarray:
        """The mean of the last hidden states of each text, given as ids."""
        limit = self._folder.architecture.max_positions
        sequences = []
        for ids in texts:
            self._folder.tokenizer.check_ids(ids, self._folder.vocab_size)
            positions = np.arange(len(ids)) * limit // max(len(ids), limit)  # Scaled down if they would not fit.
            sequences.append(TokenSequence(np.array(ids), np.zeros(1, int), np.zeros(1, int), positions))
        vectors = np.zeros((len(sequences), self._folder.architecture.hidden_size), np.float32)
        passes = [self._pass_for(len(ids)) for ids in texts]
        for encode in dict.fromkeys(passes):
            chosen = [index for index, own in enumerate(passes) if own is encode]
            packed = pack(sequences, [[index] for index in chosen], encode.shape)
            vectors[chosen] = encode(self.model.weights, packed)["mean"][chosen]
        return vectors

    def _pass_for(self, tokens: int) -> ForwardPass:
        """Example answers have no limit on their length, so there is a program for each doubling that occurs."""
        doublings = ((tokens - 1) // self._usual_length).bit_length()
        length = self._usual_length << doublings
        if length not in self._passes:
            shape = self._context.batch_shape(length)
            meter = self._context.meter
            self._passes[length] = ForwardPass(f"reward {self._name}", self.model.network, shape, _mean_states, meter)
        return self._passes[length]


def _mean_states(model: Transformer, batch: Microbatch) -> PerTarget:
    return {"mean": model.mean_states(batch)}


def _examples(episode: Episode) -> list[tuple[str, float]]:
    examples = []
    for column, sign in _SIGNS.items():
        value = episode.columns.get(column) or []
        texts = [value] if isinstance(value, str) else value
        if not isinstance(texts, list) or not all(isinstance(text, str) for text in texts):
            raise UserError(f"`{column}` must be a string or a list of strings, not {value!r}, for {episode}.")
        examples += [(text, sign) for text in texts]
    return examples
