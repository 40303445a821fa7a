"""A Transformers tokenizer, with one rule for special tokens that every stage shares."""

import datetime
import functools
import hashlib
import itertools
import json
import os
import re
from collections.abc import Iterable, Iterator, Sequence
from typing import Any, Self

import jinja2
import numpy as np
import tokenizers

from jaxrlhf.data.examples import Message
from jaxrlhf.data.makers_tokenizers import respell_template
from jaxrlhf.data.tokenizer_files import declared_end_ids, is_own_export, read_template, read_tokenizer
from jaxrlhf.data.tool_fields import with_tool_fields
from jaxrlhf.errors import UserError

Span = tuple[int, int]  # From the first character to just past the last.

# For templates that print the date, or ids would change overnight. Llama 3.1 has this one built in.
_TODAY = datetime.datetime(2024, 7, 26)

# Stands for a turn's content, to find where a template puts it. Private-use characters pass through text filters.
PLACEHOLDER = "\U000f0a11"
MOST_CHARACTERS_PER_TOKEN = 256  # Far above any real text's mean, so a longer text need not be tokenised.
# Breaks up a special token that is meant as text. It is taken out only after the tokenizer has looked for those.
ESCAPE = "\U000f0a12"

_REASONING_TAG = re.compile(r"[<[]/?think[]>]", re.IGNORECASE)
_TURN_END = re.compile(
    r"<\|(im_end|eot_id|eot|end|end_of_turn|END_OF_TURN_TOKEN|return|user)\|>|<end_of_turn>|<turn\|>"
)
_CHAT_NAME = re.compile(r"(?i)[-_](instruct|chat|it)([-_.]|$)|^chatglm")
_BASE_NAME = re.compile(r"(?i)[-_](base|pt)([-_.]|$)")
_SAMPLE = "the cat sat on the mat"
_WINDOW = 100_000  # Characters to tokenise at once.
_OVERLAP = 64  # Tokens that the next window repeats.

# The space belongs to the response, as most tokenizers join it to the word that follows.
_PLAIN_TEMPLATE = """\
{{- START -}}
{%- for message in messages -%}
    {{- '' if loop.first else '\\n\\n' -}}
    {{- message['role'] | capitalize ~ ': ' ~ message['content'] -}}
    {{- END if message['role'] == 'assistant' else '' -}}
{%- endfor -%}
{{- '\\n\\nAssistant:' if add_generation_prompt else '' -}}"""


class TemplateRefusal(UserError):
    """The chat template cannot render a conversation, as when its roles do not alternate."""


class Tokenizer:
    """Wraps a loaded Transformers tokenizer, which stays at hand as `hf`."""

    def __init__(self, hf_tokenizer: Any, name: str = "the model") -> None:
        self.hf = hf_tokenizer
        self.name = name
        self.has_legacy_rules = False  # For a run that 0.2.0 began, whose rows and turns must stay as they were.
        self._declared_ends: list[int] = []
        self._is_own_export = False
        self._turn_ends: dict[tuple[str, bool], int | None] = {}

    @classmethod
    def load(
        cls,
        path: str | os.PathLike[str],
        *,
        trust_remote_code: bool = False,
        chat_template: str | None = None,
        name: str | None = None,
    ) -> Self:
        """The tokenizer in a folder. `chat_template` is Jinja text, a file of it, or "plain"."""
        try:
            hf = read_tokenizer(path, bool(trust_remote_code))  # Left at None, it would ask on the terminal.
        except Exception as error:
            raise UserError(f"Cannot load a tokenizer from {path}: {error}") from error
        # Given a folder with only a model's config, Transformers makes a tokenizer that knows no words.
        if len(hf) <= len(set(hf.all_special_ids)):
            raise UserError(f"{path} has no tokenizer files. Set `tokenizer=` to a folder or Hub model that has them.")
        tokenizer = cls(hf, name or os.fspath(path))
        tokenizer._require_round_trip()
        tokenizer._declared_ends = declared_end_ids(path)
        tokenizer._is_own_export = is_own_export(path)
        if chat_template == "plain":
            hf.chat_template = None
            tokenizer.use_plain_template()
        elif chat_template is not None:
            hf.chat_template = read_template(chat_template)
            tokenizer.render([{"role": "user", "content": "Hello"}], for_reply=True)  # Finds syntax errors now.
        respell_template(hf)
        return tokenizer

    def _require_round_trip(self) -> None:
        """A tokenizer's own code, or its conversion, can give wrong ids without any error."""
        can_spell_it = set(_SAMPLE.replace(" ", "")) <= self.hf.get_vocab().keys()
        if not can_spell_it:
            return
        found = self.decode(self.encode(_SAMPLE))
        if found.casefold().split() != _SAMPLE.split():
            raise UserError(
                f"The tokenizer of {self.name} turns {_SAMPLE!r} into ids that read {found!r}, so it cannot be "
                "trusted. Name one with a working tokenizer.json with `tokenizer=`."
            )

    @property
    def has_template(self) -> bool:
        return bool(self.hf.chat_template)

    def require_base_model(self) -> None:
        """Refuses a chat model that has no template, as no other format should replace the one that it has learnt."""
        if self.has_legacy_rules or self._is_own_export:  # It was trained without one, whatever it stops on.
            return
        ends = self.hf.convert_ids_to_tokens([id_ for id_ in self._declared_ends if 0 <= id_ < len(self.hf)])
        turn_ends = [token for token in (self.hf.eos_token, *ends) if _TURN_END.fullmatch(token or "")]
        if self.hf.eos_token == "<|end|>":  # Phi ends turns with it, but a base model may call its EOS so.
            turn_ends = [token for token in turn_ends if token != self.hf.eos_token]
        name = os.path.basename(self.name.rstrip("/"))
        if _BASE_NAME.search(name) or not (turn_ends or _CHAT_NAME.search(name)):
            return
        sign = f"it stops on {turn_ends[0]}" if turn_ends else "its name says so"
        raise UserError(
            f"{self.name} has no chat template, but seems to be a chat model, as {sign}. Set the model's "
            '`chat_template` to the one that it was trained with, or to "plain" for `User:` and `Assistant:`. '
            "A source with chat=False gives it strings as they are."
        )

    def use_plain_template(self) -> None:
        """Installs a `User:` / `Assistant:` template unless there is one. It needs no new tokens and is exported."""
        if self.has_template:
            return
        if self.hf.eos_token is None and self.hf.sep_token is None:
            raise UserError("The tokenizer has no chat template and no end token to build one with. Set chat_template.")
        start = "".join(self.hf.convert_ids_to_tokens(self.start_ids))
        end = "sep_token" if self.hf.eos_token is None else "eos_token"
        self.hf.chat_template = _PLAIN_TEMPLATE.replace("END", end).replace("START", repr(start))

    def render(self, turns: Sequence[Message], *, for_reply: bool = False, **options: Any) -> str:
        """A conversation as the chat template writes it. `for_reply` adds the opening of an assistant turn."""
        try:
            template = _with_fixed_date(self.hf.get_chat_template(tools=options.get("tools")))
            options |= {"chat_template": template, "tokenize": False, "add_generation_prompt": for_reply}
            if not self.has_legacy_rules:
                turns = with_tool_fields(template, turns, options.get("tools"))
            text = self.hf.apply_chat_template(list(turns), **options)
            text.encode()  # JSON can spell half of a surrogate pair, which no tokenizer takes.
            return text
        except jinja2.TemplateSyntaxError as error:
            raise UserError(f"The chat template is not valid Jinja, at line {error.lineno}: {error}") from error
        except (jinja2.TemplateError, TypeError, ValueError, LookupError, AttributeError) as error:
            raise TemplateRefusal(f"The chat template refuses the conversation: {error}") from error

    def turn_end_ids(self) -> list[int]:
        """The special token that the template ends an assistant turn with, if there is one."""
        token_id = self.turn_end_id(is_last=True) if self.has_template else None
        return [] if token_id is None else [token_id]

    def turn_end_id(self, *, is_last: bool) -> int | None:
        """The first special token after a response. Some templates end a conversation's last response with another."""
        key = (str(self.hf.chat_template), is_last)
        if key not in self._turn_ends:
            turns = [{"role": "user", "content": "Hello"}, {"role": "assistant", "content": PLACEHOLDER}]
            if not is_last:
                turns.append({"role": "user", "content": PLACEHOLDER})
            try:
                after_reply = self.render(turns).partition(PLACEHOLDER)[2].partition(PLACEHOLDER)[0]
            except TemplateRefusal:
                after_reply = ""
            self._turn_ends[key] = self.first_special(after_reply)
        return self._turn_ends[key]

    def first_special(self, text: str) -> int | None:
        return next((id_ for id_ in self.encode(text) if id_ in self._special_ids), None)

    @functools.cached_property
    def _special_ids(self) -> set[int]:
        return (self._special.keys() - {self.hf.unk_token_id}) | {self.hf.eos_token_id}

    @functools.cached_property
    def _special(self) -> dict[int, str]:
        added = {id_: token.content for id_, token in self.hf.added_tokens_decoder.items() if token.special}
        return added | {id_: self.hf.convert_ids_to_tokens(id_) for id_ in self.hf.all_special_ids}

    def up_to_end(self, text: str) -> str:
        """The text without the line break that a template puts after a response's end token."""
        ends = tuple(filter(None, [self.hf.eos_token, *self.hf.convert_ids_to_tokens(self.turn_end_ids())]))
        return text.rstrip() if text.rstrip().endswith(ends) else text

    def escape(self, text: str) -> str:
        """Keeps the special tokens that someone has typed from being read as such."""
        return break_up(_control_tokens(self, str(self.hf.chat_template)), text)

    @staticmethod
    def unescape(text: str) -> str:
        return text.replace(ESCAPE, "")

    @functools.cached_property
    def _unescaping(self) -> tokenizers.Tokenizer:
        """A copy of the tokenizer that removes `ESCAPE` after it has looked for special tokens."""
        rules = json.loads(self.hf.backend_tokenizer.to_str()) | {"truncation": None, "padding": None}
        removal = {"type": "Replace", "pattern": {"String": ESCAPE}, "content": ""}
        rules["normalizer"] = {"type": "Sequence", "normalizers": [removal, *filter(None, [rules["normalizer"]])]}
        rules["added_tokens"] = [token | {"normalized": False} for token in rules["added_tokens"]]
        return tokenizers.Tokenizer.from_str(json.dumps(rules))

    @functools.cached_property
    def start_ids(self) -> list[int]:
        """What the tokenizer puts before plain text: the BOS token if the model expects one, or else nothing."""
        bare = self.encode("a")
        wrapped = self.hf("a").input_ids
        for count in range(len(wrapped)):
            if wrapped[count : count + len(bare)] == bare:
                return wrapped[:count]
        return []

    def encode(self, text: str) -> list[int]:
        """The ids of exactly this text: no special token is added."""
        if ESCAPE in text or (len(text) > _WINDOW and self.hf.is_fast):
            return [id_ for ids, _ in self._encode_in_windows(text) for id_ in ids]
        return self.hf(text, add_special_tokens=False, return_attention_mask=False, verbose=False)["input_ids"]

    def encode_with_spans(self, text: str) -> tuple[list[int], list[Span]]:
        """As `encode`, with the characters that each token stands for."""
        ids: list[int] = []
        spans: list[Span] = []
        for window_ids, window_spans in self._encode_in_windows(text):
            ids += window_ids
            spans += window_spans
        return ids, spans

    def _encode_in_windows(self, text: str) -> Iterator[tuple[list[int], list[Span]]]:
        """The ids and spans of each part of a text, as a tokenizer needs hundreds of bytes for each character.

        Two windows meet at a token that both agree on.
        """
        if not self.hf.is_fast:
            raise UserError(
                f"{type(self.hf).__name__} cannot tell which characters a token stands for, so responses cannot be "
                "masked, nor special tokens kept as text. Name a tokenizer that has a tokenizer.json with `tokenizer=`."
            )

        def window(start: int, size: int) -> tuple[list[int], list[Span]]:
            part = text[start : start + size]
            if ESCAPE in part:
                encoded = self._unescaping.encode(part, add_special_tokens=False)
            else:
                encoded = self.hf(part, add_special_tokens=False, verbose=False).encodings[0]
            return encoded.ids, [(start + first, start + last) for first, last in encoded.offsets]

        origin = 0
        size = _WINDOW
        kept = 0  # The window's first token that has not been yielded.
        ids, spans = window(origin, size)
        while origin + size < len(text):
            # Tokens near a window's two ends may differ from those of the whole text.
            cut = len(ids) - _OVERLAP
            restart = spans[max(len(ids) - 2 * _OVERLAP, 0)][0] if ids else origin
            next_ids, next_spans = window(restart, _WINDOW)
            if cut > kept + _OVERLAP and spans[cut] in next_spans[: 4 * _OVERLAP]:
                cut = spans.index(spans[cut], kept)  # The bytes of one character share their span.
                yield ids[kept:cut], spans[kept:cut]
                origin = restart
                size = _WINDOW
                kept = next_spans.index(spans[cut])
                ids = next_ids
                spans = next_spans
            else:
                size *= 2
                ids, spans = window(origin, size)
        yield ids[kept:], spans[kept:]

    def with_start(self, ids: list[int]) -> list[int]:
        """Plain text's ids after one BOS if the model expects one, whether or not the text spelt it out."""
        return ids if ids[: len(self.start_ids)] == self.start_ids else self.start_ids + ids

    def encode_whole(self, text: str) -> list[int]:
        """The ids with the special tokens that the tokenizer adds. There is one BOS even if the text spelt it out."""
        ids = self._unescaping.encode(text).ids if ESCAPE in text else self.hf(text, verbose=False)["input_ids"]
        start = self.start_ids
        return ids[len(start) :] if ids[: 2 * len(start)] == 2 * start else ids

    def encode_pair(self, first: str, second: str) -> tuple[list[int], list[int]]:
        """Two segments as a cross-encoder reads them: their ids, and each token's type."""
        encoded = self._unescaping.encode(self.escape(first), self.escape(second))
        return encoded.ids, encoded.type_ids

    def decode(self, ids: Sequence[int]) -> str:
        """The text without special tokens, except for reasoning tags.

        Ids that the tokenizer does not have are left out, and half a character becomes U+FFFD.
        """
        if not self._hidden.keys().isdisjoint(ids):
            ids = [id_ for id_ in ids if id_ not in self._hidden]
        if self.hf.is_fast:  # Transformers would check a list's items one by one.
            return self.hf.backend_tokenizer.decode(ids, skip_special_tokens=False)
        return self.hf.decode([id_ for id_ in ids if id_ < self._id_limit], clean_up_tokenization_spaces=False)

    def spell(self, ids: Sequence[int]) -> str:
        """The text with special tokens, as the ids read in the middle of a text, where an opening space stays."""
        known = [id_ for id_ in ids if id_ < self._id_limit]
        anchor, written = self._anchor
        return self.hf.decode(anchor + known, clean_up_tokenization_spaces=False).removeprefix(written)

    @functools.cached_property
    def _anchor(self) -> tuple[list[int], str]:
        """The ids and the text of a word that `spell` puts first."""
        ids = self.encode("a")
        return ids, self.hf.decode(ids, clean_up_tokenization_spaces=False)

    def is_special(self, token_id: int) -> bool:
        return token_id in self._special_ids

    def spell_exactly(self, ids: Sequence[int]) -> str:
        """As `spell`, but where ordinary tokens spell a special one, that is escaped."""
        pieces = []
        for is_hidden, run in itertools.groupby(ids, self._hidden.__contains__):
            if is_hidden:
                pieces += [self._hidden[id_] for id_ in run]
            else:
                pieces.append(break_up(self._hidden_pattern, self.spell(list(run))))
        return "".join(pieces)

    def without_special(self, text: str) -> str:
        """What `decode` would leave of a text from `spell_exactly`."""
        return self.unescape(self._hidden_pattern.sub("", text))

    def hides(self, token: str) -> bool:
        return self._hidden_pattern.fullmatch(token) is not None

    @functools.cached_property
    def _hidden(self) -> dict[int, str]:
        """The tokens that `decode` leaves out."""
        return {id_: token for id_, token in self._special.items() if not _REASONING_TAG.fullmatch(token)}

    @functools.cached_property
    def _hidden_pattern(self) -> re.Pattern[str]:
        return any_of(self._hidden.values())

    @functools.cached_property
    def _id_limit(self) -> int:
        return max(self.hf.get_vocab().values()) + 1

    def check_ids(self, ids: Sequence[int] | np.ndarray, vocab_size: int) -> None:
        """Refuses an id that has no embedding row. On a device it would silently read another row."""
        if not len(ids):
            return
        largest = int(np.max(ids))
        if largest >= vocab_size:
            raise UserError(
                f"The token {self.hf.convert_ids_to_tokens(largest)!r} has id {largest}, but the model has only "
                f"{vocab_size} embedding rows for the tokenizer's {len(self.hf)} tokens. "
                "Set `resize_embeddings=True` on the model to add rows."
            )

    def fingerprint(self) -> str:
        """A hash of all that decides which ids a text or a conversation gets."""
        self.encode("a")  # Clears the truncation and padding that an earlier call may have left in the backend.
        rules = self.hf.backend_tokenizer.to_str() if self.hf.is_fast else sorted(self.hf.get_vocab().items())
        settings = (self.hf.chat_template, self.hf.special_tokens_map, self.hf.split_special_tokens, self.start_ids)
        return hashlib.sha256(f"{type(self.hf).__name__}{settings}{rules}{self.has_legacy_rules}".encode()).hexdigest()

    def lasting_fingerprint(self) -> str:
        """A hash of the vocabulary and the template alone, which a new version of a library leaves the same."""
        return hashlib.sha256(ascii((sorted(self.hf.get_vocab().items()), self.hf.chat_template)).encode()).hexdigest()


def break_up(tokens: re.Pattern[str], text: str) -> str:
    return tokens.sub(lambda token: token[0][0] + ESCAPE + token[0][1:], text)


def any_of(tokens: Iterable[str]) -> re.Pattern[str]:
    spelt = sorted((token for token in tokens if len(token.strip()) > 1), key=len, reverse=True)
    return re.compile("|".join(map(re.escape, spelt)) or "(?!)")


@functools.cache
def _with_fixed_date(template: str) -> str:
    return re.sub(r"""strftime_now\(\s*(["'])(.*?)\1\s*\)""", lambda call: repr(_TODAY.strftime(call[2])), template)


@functools.lru_cache(16)
def _control_tokens(tokenizer: Tokenizer, template: str) -> re.Pattern[str]:
    """The special tokens, and any other added ones that the template parts turns with, as DeepSeek's does."""
    try:
        turns = [{"role": role, "content": ""} for role in ("user", "assistant", "user")]
        seams = tokenizer.render(turns, for_reply=True) if tokenizer.has_template else ""
    except TemplateRefusal:
        seams = ""
    added_tokens = tokenizer.hf.added_tokens_decoder.values()
    tokens = {token.content for token in added_tokens if token.special} | set(tokenizer.hf.all_special_tokens)
    tokens |= {token.content for token in added_tokens if token.content in seams and "think" not in token.content}
    return any_of(tokens)
