"""A Transformers tokenizer, with one rule for special tokens that every stage shares."""

import datetime
import functools
import hashlib
import os
import re
from collections.abc import Sequence
from pathlib import Path
from typing import Any, Self

import jinja2
import numpy as np

from jaxrlhf.data.examples import Message
from jaxrlhf.errors import UserError

Span = tuple[int, int]  # From the first character to just past the last.

# For templates that print the date, or ids would change overnight. Llama 3.1 has this one built in.
_TODAY = datetime.datetime(2024, 7, 26)

# Stands for a turn's content, to find where a template puts it. Private-use characters pass through text filters.
PLACEHOLDER = "\U000f0a11"

# The space belongs to the reply, as most tokenizers join it to the word that follows.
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

    def __init__(self, hf_tokenizer: Any) -> None:
        self.hf = hf_tokenizer
        self._turn_ends: dict[tuple[str, bool], int | None] = {}

    @classmethod
    def load(
        cls,
        path: str | os.PathLike[str],
        *,
        revision: str | None = None,
        trust_remote_code: bool = False,
        chat_template: str | None = None,
    ) -> Self:
        """The tokenizer of a Hub name or folder. `chat_template` is Jinja text, or a file that holds it."""
        from transformers import AutoTokenizer

        try:
            # Left at None, trust_remote_code would ask on the terminal.
            options = {"revision": revision, "trust_remote_code": bool(trust_remote_code)}
            # Beside mistral_common, which vLLM brings, a tekken.json would load as a class without Jinja templates.
            options["mistral_format"] = False
            hf = AutoTokenizer.from_pretrained(path, config=_config_without_code(path, revision), **options)
        except Exception as error:
            raise UserError(f"Cannot load a tokenizer from {path}: {error}") from error
        # Given a folder with only a model's config, Transformers makes a tokenizer that knows no words.
        if len(hf) <= len(set(hf.all_special_ids)):
            raise UserError(f"{path} has no tokenizer files. Name a folder or Hub model that has with `tokenizer=`.")
        tokenizer = cls(hf)
        if chat_template is not None:
            hf.chat_template = _read_template(chat_template)
            tokenizer.render([{"role": "user", "content": "Hello"}], for_reply=True)  # Finds syntax errors now.
        return tokenizer

    def save(self, folder: str | os.PathLike[str]) -> None:
        self.hf.save_pretrained(os.fspath(folder))

    @property
    def has_template(self) -> bool:
        return bool(self.hf.chat_template)

    def use_plain_template(self) -> None:
        """Installs a `User:` / `Assistant:` template unless there is one. It needs no new tokens and is exported."""
        if self.has_template:
            return
        if self.hf.eos_token is None and self.hf.sep_token is None:
            raise UserError("The tokenizer has no chat template and no end token to build one with. Set chat_template.")
        start = "".join(self.hf.convert_ids_to_tokens(self.start_ids))
        end = "sep_token" if self.hf.eos_token is None else "eos_token"
        self.hf.chat_template = _PLAIN_TEMPLATE.replace("END", end).replace("START", repr(start))

    def render(self, turns: Sequence[Message], *, for_reply: bool = False) -> str:
        """A conversation as the chat template writes it. `for_reply` adds the opening of an assistant turn."""
        try:
            template = _with_fixed_date(self.hf.get_chat_template())
            return self.hf.apply_chat_template(
                list(turns), chat_template=template, tokenize=False, add_generation_prompt=for_reply
            )
        except jinja2.TemplateSyntaxError as error:
            raise UserError(f"The chat template is not valid Jinja, at line {error.lineno}: {error}") from error
        except (jinja2.TemplateError, TypeError, ValueError, LookupError) as error:
            raise TemplateRefusal(f"The chat template refuses the conversation: {error}") from error

    def turn_end_ids(self) -> list[int]:
        """The special token that the template ends an assistant turn with, if there is one."""
        token_id = self.turn_end_id(is_last=True) if self.has_template else None
        return [] if token_id is None else [token_id]

    def turn_end_id(self, *, is_last: bool) -> int | None:
        """The first special token after a reply. Some templates end a conversation's last reply with another."""
        key = (str(self.hf.chat_template), is_last)
        if key not in self._turn_ends:
            turns = [{"role": "user", "content": "Hello"}, {"role": "assistant", "content": PLACEHOLDER}]
            turns += [] if is_last else [{"role": "user", "content": PLACEHOLDER}]
            try:
                after_reply = self.render(turns).partition(PLACEHOLDER)[2].partition(PLACEHOLDER)[0]
            except TemplateRefusal:
                after_reply = ""
            special = {id_ for id_, token in self.hf.added_tokens_decoder.items() if token.special}
            special = (special | set(self.hf.all_special_ids)) - {self.hf.unk_token_id} | {self.hf.eos_token_id}
            self._turn_ends[key] = next((id_ for id_ in self.encode(after_reply) if id_ in special), None)
        return self._turn_ends[key]

    @functools.cached_property
    def start_ids(self) -> list[int]:
        """What the tokenizer puts before plain text: the BOS token if the model expects one, or else nothing."""
        bare, wrapped = self.encode("a"), self.hf("a").input_ids
        return next((wrapped[:count] for count in range(len(wrapped)) if wrapped[count:][: len(bare)] == bare), [])

    def encode(self, text: str) -> list[int]:
        """The ids of exactly this text: no special token is added."""
        return self.hf(text, add_special_tokens=False, return_attention_mask=False, verbose=False)["input_ids"]

    def encode_with_spans(self, text: str) -> tuple[list[int], list[Span]]:
        """As `encode`, with the characters that each token stands for."""
        if not self.hf.is_fast:
            raise UserError(
                f"{type(self.hf).__name__} cannot tell which characters a token stands for, so replies cannot be "
                "masked. Name a tokenizer that has a tokenizer.json with `tokenizer=`."
            )
        encoded = self.hf(text, add_special_tokens=False, return_offsets_mapping=True, verbose=False)
        return encoded["input_ids"], encoded["offset_mapping"]

    def with_start(self, ids: list[int]) -> list[int]:
        """Plain text's ids after one BOS if the model expects one, whether or not the text spelt it out."""
        return ids if ids[: len(self.start_ids)] == self.start_ids else self.start_ids + ids

    def encode_scored(self, item: str | list[Message]) -> list[int]:
        """What a reward model reads: the ids that Transformers gives for this text or conversation."""
        if not isinstance(item, str):
            if self.has_template:
                return self.encode(self.render(item))
            item = "\n\n".join(turn["content"] for turn in item)
        ids, start = self.hf(item, verbose=False)["input_ids"], self.start_ids
        return ids[len(start) :] if ids[: 2 * len(start)] == 2 * start else ids

    def decode(self, ids: Sequence[int] | np.ndarray) -> str:
        """Text without special tokens. Ids of spare embedding rows vanish, and half a character becomes U+FFFD."""
        known = [int(id_) for id_ in ids if 0 <= id_ < self._id_limit]
        return self.hf.decode(known, skip_special_tokens=True, clean_up_tokenization_spaces=False)

    @functools.cached_property
    def _id_limit(self) -> int:
        return max(self.hf.get_vocab().values()) + 1

    def check_ids(self, ids: Sequence[int] | np.ndarray, vocab_size: int) -> None:
        """Refuses an id that has no embedding row. On a device it would silently read another row."""
        if len(ids) and (largest := int(np.max(ids))) >= vocab_size:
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
        return hashlib.sha256(f"{type(self.hf).__name__}{settings}{rules}".encode()).hexdigest()


@functools.cache
def _with_fixed_date(template: str) -> str:
    return re.sub(r"""strftime_now\(\s*(["'])(.*?)\1\s*\)""", lambda call: repr(_TODAY.strftime(call[2])), template)


def _config_without_code(path: str | os.PathLike[str], revision: str | None) -> Any:
    """Trusting a tokenizer's code must not also run the code that the model's config names."""
    from transformers import AutoConfig, PreTrainedConfig

    try:
        return AutoConfig.from_pretrained(path, revision=revision, trust_remote_code=False)
    except (ValueError, OSError):
        return PreTrainedConfig()


def _read_template(template: str) -> str:
    if "{{" in template or "{%" in template:
        return template
    try:
        text = Path(template).expanduser().read_text(encoding="utf-8-sig")
    except (OSError, ValueError) as error:
        raise UserError(f"chat_template {template!r} is neither Jinja text nor a readable file: {error}") from error
    if "{{" not in text:
        raise UserError(f"{template} is not a Jinja chat template: it prints nothing with {{{{ ... }}}}.")
    return text
