"""Scores from a reward model."""

import dataclasses
from collections.abc import Sequence
from typing import Any, NamedTuple

import jax
import numpy as np

from jaxrlhf import config
from jaxrlhf.batching.microbatches import Microbatch
from jaxrlhf.batching.packing import consecutive, pack
from jaxrlhf.batching.prefixes import common_length
from jaxrlhf.batching.sequences import TokenSequence
from jaxrlhf.data.episode import Episode
from jaxrlhf.data.examples import Message
from jaxrlhf.data.messages import turn, with_calls_as_text
from jaxrlhf.data.scored import as_plain_turns, encode_judged, joined, readable_by
from jaxrlhf.data.skipping import BadRow
from jaxrlhf.data.template import Template
from jaxrlhf.data.tokenizer import TemplateRefusal
from jaxrlhf.errors import UserError, suggest
from jaxrlhf.hf.classifier import last_unpadded
from jaxrlhf.hf.folder import ModelFolder, open_model
from jaxrlhf.hf.pretrained import Pretrained
from jaxrlhf.log import logger
from jaxrlhf.models.passes import ForwardPass, PerTarget
from jaxrlhf.models.transformer import Transformer
from jaxrlhf.runtime.context import Context

_OPENRLHF_SETTINGS = {"value_head_prefix", "normalize_reward"}
_CROSS_ENCODER_SETTINGS = {"sbert_ce_default_activation_function", "sentence_transformers"}


class Judged(NamedTuple):
    """A text or a conversation to score."""

    content: str | list[Message]
    template_options: dict[str, Any]
    completion: str = ""
    """What a text ends in. A conversation's completion is its last turn, if that is the assistant's."""

    def without_completion(self) -> "Judged":
        if isinstance(self.content, str):
            return Judged(self.content.removesuffix(self.completion), self.template_options)
        *earlier, last = self.content
        emptied = last | {"content": ""} if last["role"] == "assistant" else last
        return Judged([*earlier, emptied], self.template_options)


def open_reward_model(options: config.RewardModel) -> tuple[ModelFolder, bool]:
    """The model's folder, and whether the model reads prompt and completion as a pair of texts."""
    folder = open_model(_as_model(options))
    if options.text_pair and not folder.architecture.encoder:
        raise UserError(f"text_pair is for encoders, and {folder.name} is a decoder, which reads a conversation.")
    text_pair = _is_cross_encoder(folder) if options.text_pair is None else options.text_pair
    return folder, text_pair


def _is_cross_encoder(folder: ModelFolder) -> bool:
    if not folder.architecture.encoder or folder.tokenizer.has_template:
        return False
    if folder.settings.keys() & _CROSS_ENCODER_SETTINGS:
        return True
    labels = [str(label).lower() for label in (folder.settings.get("id2label") or {}).values()]
    if len(labels) == 1 or "entailment" in labels:
        raise UserError(
            f"The files of {folder.name} do not say how it reads. Set text_pair=True (--text-pair) if its card gives "
            "it two texts, as in tokenizer(question, answer), and text_pair=False (--no-text-pair) if it gives it one."
        )
    return False


def encode_for(folder: ModelFolder, item: Judged, text_pair: bool) -> tuple[list[int], list[int]]:
    """The ids that this model reads, and their token types."""
    content = item.content
    tokenizer = folder.tokenizer
    end = tokenizer.hf.eos_token
    template = Template(tokenizer, item.template_options)
    if text_pair:
        if isinstance(content, str) or content[-1]["role"] != "assistant":
            raise BadRow("text_pair needs a prompt and a completion")
        return tokenizer.encode_pair(joined(as_plain_turns(content[:-1])), with_calls_as_text(content[-1]))
    if folder.settings.keys() & _OPENRLHF_SETTINGS and end:
        # OpenRLHF trains on text that ends in the end token, with no line break after it.
        if isinstance(content, str):
            text = content
        elif tokenizer.has_template:
            text = template.render(readable_by(template, content))
        else:
            text = "".join(map(with_calls_as_text, content))
        text = text.rstrip("\n")
        ids = tokenizer.encode(text if text.endswith(end) else f"{text} {end}")
    else:
        ids = encode_judged(template, content)
    return ids, [0] * len(ids)


def _as_model(options: config.RewardModel) -> config.Model:
    shared = ("dtype", "quantize", "attention", "base", "revision", "trust_remote_code")
    return config.Model(options.path, **{name: getattr(options, name) for name in shared})


class ClassifierScorer:
    """`ample_tokens` is a length that inputs should stay within. `group_size` samples share each prompt."""

    def __init__(
        self, name: str, options: config.RewardModel, context: Context, ample_tokens: int, group_size: int = 1
    ) -> None:
        folder, self._text_pair = open_reward_model(options)
        self._folder = folder
        self.model = Pretrained(f"reward {name}", folder, _as_model(options), context, head="linear")
        self._label = self._find_label(options.label)
        token = folder.settings.get("reward_token_id") if options.reward_token_id is None else options.reward_token_id
        self._suffix = [] if token is None else [token]
        if self._suffix and self._suffix[0] >= folder.vocab_size:
            raise UserError(f"reward_token_id is {token}, but {folder.name} has {folder.vocab_size} embedding rows.")
        self.max_tokens = options.max_tokens or folder.architecture.max_positions
        folder.require_positions(self.max_tokens, "RewardModel.max_tokens")
        self.truncated = 0  # In the last call.
        self._has_warned = False
        self._group_size = 1 if folder.architecture.encoder else group_size
        self._name = name
        self._options = options
        self._context = context
        self._usual_length = options.max_tokens or ample_tokens
        self._passes: dict[int, ForwardPass] = {}
        self.programs = self._pass_for(self._usual_length).programs

    def require_room(self, actor_tokens: int) -> None:
        """Refuses a run whose texts may be too long, as its policy would learn from the scores of parts of them."""
        if actor_tokens > self.max_tokens and not (self._options.max_tokens or self._options.truncate):
            raise UserError(
                f"{self._folder.name} reads at most {self.max_tokens} tokens, but a prompt and what follows it may "
                f"have {actor_tokens}. Lower the rollout's limits, such as max_new_tokens, or use a reward model with "
                'more positions. To let longer input be cut, set the RewardModel\'s truncate="longest".'
            )

    @staticmethod
    def ample_tokens(actor_tokens: int) -> int:
        """Another tokenizer and template may need more tokens for the same text than the actor's."""
        return 3 * actor_tokens // 2 + 64

    def score(self, episodes: Sequence[Episode]) -> np.ndarray:
        return self.score_items([self._as_item(episode) for episode in episodes])

    def score_items(self, items: Sequence[Judged | str | list[Message]]) -> np.ndarray:
        """NaN for a conversation that the model's template refuses in every form."""
        self.truncated = 0
        sequences: dict[int, TokenSequence] = {}
        scores = np.full(len(items), np.nan)
        for index, item in enumerate(items):
            try:
                sequences[index] = self._sequence(item if isinstance(item, Judged) else Judged(item, {}))
            except TemplateRefusal as refusal:
                if not self._has_warned:
                    logger.warning(f"{self._folder.name} gives some samples no score. {refusal}")
                self._has_warned = True
        if sequences:
            forward = self._pass_for(max(len(sequence.ids) for sequence in sequences.values()))
            packed = pack(list(sequences.values()), consecutive(len(sequences), self._group_size), forward.shape)
            scores[list(sequences)] = forward(self.model.weights, packed)["score"]
        return scores

    def _pass_for(self, tokens: int) -> ForwardPass:
        """Another tokenizer may need far more tokens than was expected, so each doubling that occurs has a program."""
        doublings = ((tokens - 1) // self._usual_length).bit_length()
        length = min(self._usual_length << doublings, self.max_tokens)
        if length not in self._passes:
            name = f"reward {self._name}"
            shape = self._context.batch_shape(length)
            self._passes[length] = ForwardPass(name, self.model.network, shape, self._read_score, self._context.meter)
        return self._passes[length]

    def _as_item(self, episode: Episode) -> Judged:
        # A policy could learn to spell the judge's special tokens.
        completion = self._folder.tokenizer.escape(episode.completion)
        return Judged(self._content(episode, completion), episode.problem.template_options, completion)

    def _content(self, episode: Episode, completion: str) -> str | list[Message]:
        prompt = episode.problem
        tokenizer = self._folder.tokenizer
        turns = prompt.reward_turns
        if self._text_pair and turns is None:
            turns = [turn("user", str(prompt.content))]
        if turns is None:
            return f"{prompt.content}{completion}"
        if turns[-1]["role"] == "assistant":
            return [*turns[:-1], turns[-1] | {"content": turns[-1]["content"] + completion}]
        turns = turns + [each | {"content": tokenizer.escape(each["content"])} for each in episode.earlier_turns]
        if isinstance(prompt.content, str) and len(turns) == 1 and not (tokenizer.has_template or self._text_pair):
            # The completion may go on in mid-word, as a base model's does, or be a turn of its own.
            space = "" if episode.continues_prompt else " "
            return f"{tokenizer.escape(prompt.content)}{space}{completion}"
        return [*turns, turn("assistant", completion.lstrip(" "))]  # A template sets its own space before a turn.

    def _sequence(self, item: Judged) -> TokenSequence:
        folder = self._folder
        ids, types = self._encode(item)
        folder.tokenizer.check_ids(ids, folder.vocab_size)
        if len(ids) > self.max_tokens:
            self.truncated += 1
            if self._options.truncate == "start":
                kept = _without_start(len(ids), len(folder.tokenizer.start_ids), self.max_tokens)
            else:
                frame, _ = self._encode(item.without_completion())
                kept = _without_longest(ids, frame, self.max_tokens)
            ids = [ids[place] for place in kept]
            types = [types[place] for place in kept]
        if folder.architecture.encoder:
            return dataclasses.replace(TokenSequence.reading(ids, 0), token_types=np.array(types))
        return TokenSequence.reading(ids, last_unpadded(ids, self._skipped_id()))

    def _encode(self, item: Judged) -> tuple[list[int], list[int]]:
        ids, types = encode_for(self._folder, item, self._text_pair)
        if self._suffix and ids[-1:] != self._suffix:  # The model's own template may end in it.
            return ids + self._suffix, [*types, 0]
        if not ids:  # The model needs a token at which to read the score.
            return self._folder.stop_ids()[:1], [0]
        return ids, types

    def _skipped_id(self) -> int | None:
        """The pad id that is skipped at an input's end, as in Transformers. Other tools read the very last token."""
        folder = self._folder
        if self._suffix or self.model.inventory.tensors["score.weight"].is_value_head:
            return None
        if folder.adapter_files:  # The base's config knows nothing of the pad id that the adapter was trained with.
            return folder.tokenizer.hf.pad_token_id
        is_classifier = "SequenceClassification" in str(folder.settings.get("architectures"))
        is_from_openrlhf = folder.settings.keys() & _OPENRLHF_SETTINGS
        return folder.setting("pad_token_id") if is_classifier and not is_from_openrlhf else None

    def _read_score(self, model: Transformer, batch: Microbatch) -> PerTarget:
        logits = model.scores(batch)
        if self._label is None:
            return {"score": logits[..., 0]}
        independent = logits.shape[-1] == 1 or self._folder.settings.get("problem_type") == "multi_label_classification"
        probabilities = jax.nn.sigmoid(logits) if independent else jax.nn.softmax(logits)
        return {"score": probabilities[..., self._label]}

    def _find_label(self, label: str | int | None) -> int | None:
        count = self.model.network.head.outputs
        named = self._folder.settings.get("id2label") or {}
        labels = [named.get(str(index), f"LABEL_{index}") for index in range(count)]
        if label is None and count > 1:
            raise UserError(f"{self._folder.name} has {count} classes. Set `label` to one of: {', '.join(labels)}.")
        if label in labels:
            return labels.index(str(label))
        if isinstance(label, str) and label.isdecimal():
            label = int(label)
        if isinstance(label, str) or (label or 0) >= count:
            raise UserError(f"{self._folder.name} has no label {label!r}. {suggest(str(label), labels)}")
        return label


def _without_start(length: int, opening: int, limit: int) -> list[int]:
    """The places of the tokens that stay of a long input: the `opening` tokens, such as BOS or CLS, and the end."""
    opening = min(opening, limit - 1)
    return [*range(opening), *range(length - limit + opening, length)]


def _without_longest(ids: list[int], frame: list[int], limit: int) -> list[int]:
    """The places of the tokens that stay of a long input.

    `frame` is the same input with an empty completion. The tokens that close it stay, as the score is read there.
    The longer part is cut first. A completion loses its end. A prompt loses its middle, since its instructions and
    its question stand at its two ends.
    """
    whole = np.array(ids)
    empty = np.array(frame)
    prompt = common_length(whole, empty)
    closing = min(common_length(whole[prompt:][::-1], empty[prompt:][::-1]), limit)
    completion = len(ids) - prompt - closing
    room = limit - closing
    of_completion = min(completion, max(room - prompt, room // 2))
    of_prompt = min(prompt, room - of_completion)
    tail = of_prompt // 2
    return [
        *range(of_prompt - tail),
        *range(prompt - tail, prompt + of_completion),
        *range(len(ids) - closing, len(ids)),
    ]
