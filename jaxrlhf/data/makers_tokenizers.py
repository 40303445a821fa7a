"""Tokenizers whose makers' code fails or gives wrong ids under Transformers 5. Their files are read without it."""

import json
import os
from collections.abc import Callable
from pathlib import Path
from typing import Any

from tokenizers import decoders, normalizers, processors

Folder = str | os.PathLike[str]

# They follow the pieces in this order. Its makers spell two of them "sop" and "eop", which would be found in words.
_CHATGLM_TOKENS = ["[MASK]", "[gMASK]", "[sMASK]", "<sop>", "<eop>"]
_CHATGLM_TOKENS += ["<|system|>", "<|user|>", "<|assistant|>", "<|observation|>"]
_CHATGLM_SAMPLE = "Some people  paid 12.50.\n\t你好，世界"
_MOSS_ENDS = ("<eoh>", "<eom>", "<eot>", "<eoc>", "<eor>")
# The form in MOSS's README, as its files have no template.
_MOSS_TEMPLATE = """\
{%- for message in messages -%}
    {%- if message['role'] == 'system' -%}
        {{- message['content'].rstrip('\\n') ~ '\\n' -}}
    {%- elif message['role'] == 'user' -%}
        {{- '<|Human|>: ' ~ message['content'] ~ '<eoh>\\n' -}}
    {%- elif message['role'] == 'assistant' -%}
        {{- '<|MOSS|>: ' ~ message['content'] ~ '<eom>\\n' -}}
    {%- else -%}
        {{- raise_exception('MOSS has no role ' ~ message['role']) -}}
    {%- endif -%}
{%- endfor -%}
{{- '<|MOSS|>:' if add_generation_prompt else '' -}}"""


def _internlm2(path: Folder, settings: dict[str, Any]) -> Any:
    from transformers import TokenizersBackend

    return TokenizersBackend.from_pretrained(path)


def _chatglm(path: Folder, settings: dict[str, Any]) -> Any:
    """From ChatGLM2 on: SentencePiece, and special tokens that only its code lists."""
    import sentencepiece
    from transformers import TokenizersBackend

    pieces = sentencepiece.SentencePieceProcessor(model_file=str(Path(path, "tokenizer.model")))
    ids = {token: len(pieces) + number for number, token in enumerate(_CHATGLM_TOKENS)}
    added = {str(id_): {"content": token, "special": True, "normalized": False} for token, id_ in ids.items()}
    hf = TokenizersBackend.from_pretrained(
        path,
        added_tokens_decoder=settings.get("added_tokens_decoder", {}) | added,
        additional_special_tokens=list(ids),
        eos_token=pieces.id_to_piece(pieces.eos_id()),
        pad_token=pieces.id_to_piece(pieces.unk_id()),
        stop_tokens=["<|user|>", "<|observation|>"],  # It ends its turn by opening the next.
    )
    backend = hf.backend_tokenizer
    # Transformers 5.19 leaves out the space that SentencePiece puts before a text.
    backend.normalizer = normalizers.Sequence([normalizers.Prepend("▁"), normalizers.Replace(" ", "▁")])
    steps = [decoders.Replace("▁", " "), decoders.ByteFallback(), decoders.Fuse(), decoders.Strip(" ", left=1)]
    backend.decoder = decoders.Sequence(steps)
    backend.post_processor = processors.TemplateProcessing("[gMASK] <sop> $A", special_tokens=list(ids.items()))
    _require_ids(hf, ids)
    if hf.encode(_CHATGLM_SAMPLE, add_special_tokens=False) != pieces.encode(_CHATGLM_SAMPLE):
        raise ValueError("Transformers converts its tokenizer.model to other ids than SentencePiece gives.")
    return hf


def _moss(path: Folder, settings: dict[str, Any]) -> Any:
    """GPT-2's algorithm, on a vocabulary of its own."""
    from transformers import GPT2Tokenizer

    hf = GPT2Tokenizer.from_pretrained(path)
    added = Path(path, "added_tokens.json")
    if added.is_file():
        _require_ids(hf, json.loads(added.read_text(encoding="utf-8")))
    vocabulary = hf.get_vocab()
    hf.add_tokens([token for token in _MOSS_ENDS if token in vocabulary], special_tokens=True)
    if hf.eos_token == "<eom>" and not hf.chat_template:  # The base model has another.
        hf.chat_template = _MOSS_TEMPLATE
    return hf


def _require_ids(hf: Any, ids: dict[str, int]) -> None:
    """Transformers numbers added tokens in turn, whatever ids the files give them."""
    for token, wanted in ids.items():
        found = hf.convert_tokens_to_ids(token)
        if found != wanted:
            raise ValueError(f"{token!r} should have id {wanted}, but Transformers gives it {found}.")


def respell_template(hf: Any) -> None:
    """ChatGLM3's published template has its makers' spelling of <sop>."""
    if "[gMASK]sop" in str(hf.chat_template) and "<sop>" in hf.get_added_vocab():
        hf.chat_template = hf.chat_template.replace("[gMASK]sop", "[gMASK]<sop>")


# By `tokenizer_class`.
READERS: dict[str, Callable[[Folder, dict[str, Any]], Any]] = {
    "InternLM2Tokenizer": _internlm2,
    "InternLM2TokenizerFast": _internlm2,
    "ChatGLMTokenizer": _chatglm,
    "MossTokenizer": _moss,
}
