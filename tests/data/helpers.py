"""Tiny tokenizers and chat templates in the styles that real models use, and shorthand for tests."""

import copy
import functools
import itertools
import json

from hypothesis import HealthCheck, settings
from tokenizers import Tokenizer as Backend
from tokenizers import decoders, models, pre_tokenizers, processors, trainers

from jaxrlhf import config
from jaxrlhf.data.sources import Reader
from jaxrlhf.data.tokenizer import Tokenizer

seeded = settings(
    derandomize=True, database=None, deadline=None, max_examples=30, suppress_health_check=list(HealthCheck)
)

_TURNS = "{% for m in messages %}<|open|>{{ m.role }}\nCONTENT<|close|>\n{% endfor %}"
_OPENING = "{% if add_generation_prompt %}<|open|>assistant\n{% endif %}"
TEMPLATES = {
    "tagged": _TURNS.replace("CONTENT", "{{ m.content }}") + _OPENING,
    "trimming": "{{ bos_token }}" + _TURNS.replace("CONTENT", "{{ m.content | trim }}") + _OPENING,
    # Has no generation prompt, ends replies with EOS, and insists that roles alternate.
    "bracketed": (
        "{{ bos_token }}{% for m in messages %}"
        "{% if (m.role == 'user') != (loop.index is odd) %}{{ raise_exception('roles must take turns') }}{% endif %}"
        "{{ '[Q] ' ~ m.content ~ ' [A]' if m.role == 'user' else ' ' ~ m.content ~ eos_token }}{% endfor %}"
    ),
    # Cuts the reasoning out of earlier replies, and gives the last one an empty block if it has none.
    "reasoning": _TURNS.replace(
        "CONTENT",
        "{% if m.role != 'assistant' %}{{ m.content }}"
        "{% elif not loop.last %}{{ m.content.split('</think>')[-1] }}"
        "{% else %}{{ '' if '</think>' in m.content else '<think></think>' }}{{ m.content }}{% endif %}",
    )
    + _OPENING,
    "unterminated": (
        "{% for m in messages %}{{ m.role }}: {{ m.content }}\n\n{% endfor %}"
        "{% if add_generation_prompt %}assistant:{% endif %}"
    ),
}
_SPECIAL_TOKENS = ["<s>", "</s>", "<unk>", "<|open|>", "<|close|>"]
_CORPUS = ["the cat sat on the mat\n\nthe user and the assistant\n\n\nhello there, hello again"] * 3


@functools.cache
def _train(style):
    from transformers import PreTrainedTokenizerFast

    backend = Backend(models.BPE(unk_token="<unk>"))
    if style == "sentencepiece":  # Starts a text with a space, and merges across line breaks.
        backend.pre_tokenizer = pre_tokenizers.Metaspace(prepend_scheme="first")
        backend.decoder = decoders.Metaspace(prepend_scheme="first")
        alphabet = [*map(chr, range(33, 127)), "\n", "é", "猫"]
    else:
        backend.pre_tokenizer = pre_tokenizers.ByteLevel(add_prefix_space=False)
        backend.decoder = decoders.ByteLevel()
        alphabet = pre_tokenizers.ByteLevel.alphabet()
    trainer = trainers.BpeTrainer(special_tokens=_SPECIAL_TOKENS, initial_alphabet=alphabet, show_progress=False)
    backend.train_from_iterator(_CORPUS, trainer)
    if wrapping := {"bos": "<s> $A", "sentencepiece": "<s> $A", "bos_and_eos": "<s> $A </s>"}.get(style):
        backend.post_processor = processors.TemplateProcessing(wrapping, special_tokens=[("<s>", 0), ("</s>", 1)])
    return PreTrainedTokenizerFast(
        tokenizer_object=backend, bos_token="<s>", eos_token="</s>", pad_token="</s>", unk_token="<unk>"
    )


def tiny_tokenizer(style="bytes", template=None):
    """`style` is "bytes", "bos", "bos_and_eos" or "sentencepiece". BOS is 0 and EOS, which is also the pad, is 1."""
    hf = copy.deepcopy(_train(style))
    hf.chat_template = TEMPLATES.get(template, template)
    return Tokenizer(hf)


def chat(*contents, system=None):
    """Turns that alternate between user and assistant."""
    turns = [{"role": r, "content": c} for r, c in zip(itertools.cycle(["user", "assistant"]), contents, strict=False)]
    return turns if system is None else [{"role": "system", "content": system}, *turns]


def template_ids(tokenizer, turns, **options):
    return tokenizer.hf.apply_chat_template(turns, return_dict=True, **options)["input_ids"]


def targets(tokenizer, tokens):
    """The text of each run of target tokens."""
    runs = itertools.groupby(zip(tokens.ids.tolist(), tokens.loss_mask, strict=True), key=lambda item: item[1])
    spelt = (tokenizer.hf.convert_ids_to_tokens([id_ for id_, _ in run]) for is_target, run in runs if is_target)
    # The token in front keeps SentencePiece from dropping an opening space.
    return [tokenizer.hf.convert_tokens_to_string(["x", *run])[1:] for run in spelt]


def write_rows(path, rows, **options):
    path.write_text("".join(json.dumps(row) + "\n" for row in rows))
    return config.Source(path, **options)


def rows_of(path, **options):
    """Each row as (prompt, reply or None), or as the reason that it is skipped."""
    return [
        str(row)
        if isinstance(row, Exception)
        else (row.prompt[-1]["content"], row.replies[0][0]["content"] if row.replies else None)
        for _, row in Reader(config.Source(path, **options)).rows()
    ]
