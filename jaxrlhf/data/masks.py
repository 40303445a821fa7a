"""Tokenises a conversation or a completion, and marks what the model writes as targets."""

from collections.abc import Collection

import numpy as np

from jaxrlhf.data.examples import Message, Tokens
from jaxrlhf.data.replies import Rendered
from jaxrlhf.data.skipping import BadRow
from jaxrlhf.data.template import Template
from jaxrlhf.data.tokenizer import PLACEHOLDER, Span, Tokenizer

STRIPPED = "have a turn without loss, as the chat template strips its reasoning"
RESTORED = "have their last turn's reasoning written in <think> tags, as the chat template would leave it out"


def mask_conversation(
    template: Template, turns: list[Message], learnt: Collection[int], prompt_turns: int, prefill: str, notes: set[str]
) -> Tokens:
    """A conversation that ends in a response. Targets are what the model writes in `learnt` turns, with terminators.

    The first response after `prompt_turns` follows the ids that the prompt has alone, and begins with `prefill`.
    """
    rendered = Rendered(template, turns)
    spans = rendered.spans()
    last = len(turns) - 1
    stripped = {index for index in spans if "reasoning" in rendered.places[index].missing}
    if last in stripped:
        spans[last] = rendered.restore_reasoning(spans[last])
        notes.add(RESTORED)
    stripped.discard(last)
    if stripped & set(learnt):
        notes.add(STRIPPED)
    spans[last] = rendered.terminate(spans[last])
    first = min(index for index in spans if index >= prompt_turns)
    spans[first] = rendered.after_prefill(first, spans[first], prefill)

    text = rendered.text
    prompt_end = spans[first][0]
    ids, token_spans, _ = _encode_in_two(template.tokenizer, text[:prompt_end], text[prompt_end:])
    token_starts, token_ends = np.maximum.accumulate(np.array(token_spans).reshape(-1, 2)).T
    mask = np.zeros(len(ids), bool)
    for start, end in (spans[index] for index in learnt if index not in stripped):
        mask[token_ends.searchsorted(start, "right") : token_starts.searchsorted(end)] = True
    return make_tokens(ids, mask)


def mask_completion(tokenizer: Tokenizer, prompt: str, completion: str, end: int | None = None) -> Tokens:
    """Plain text with no template. Targets are the completion and an end token."""
    ids, _, prompt_length = _encode_in_two(tokenizer, prompt, tokenizer.up_to_end(completion))
    started = tokenizer.with_start(ids)
    prompt_length += len(started) - len(ids)
    ids = with_end(tokenizer, started, end)
    return make_tokens(ids, np.arange(len(ids)) >= prompt_length)


def with_end(tokenizer: Tokenizer, ids: list[int], end: int | None = None) -> list[int]:
    """The ids followed by `end`, which is EOS by default, unless their last token ends a response already."""
    eos = tokenizer.hf.eos_token_id
    end = eos if end is None else end
    if end is None or (ids and ids[-1] in (eos, *tokenizer.turn_end_ids())):
        return ids
    return [*ids, end]


def make_tokens(ids: list[int], mask: np.ndarray) -> Tokens:
    mask[:1] = False  # Nothing predicts the first token.
    if not mask.any():
        raise BadRow("no token is a target")
    return Tokens(np.array(ids, np.int32), mask)


def _encode_in_two(tokenizer: Tokenizer, prompt: str, rest: str) -> tuple[list[int], list[Span], int]:
    """The ids and spans of prompt + rest, and how many are the prompt's. The prompt has the ids that it has alone."""
    prompt_ids, prompt_spans = tokenizer.encode_with_spans(prompt)
    # If a token would straddle the border, the rest is encoded by itself, as a model would have to sample it.
    # A stand-in before it keeps SentencePiece from adding the space that it starts a text with.
    for context in (prompt, "\n", PLACEHOLDER, ""):
        context_ids = prompt_ids if context is prompt else tokenizer.encode(context)
        ids, spans = tokenizer.encode_with_spans(context + rest)
        if ids[: len(context_ids)] == context_ids:
            break
    shift = len(prompt) - len(context)
    rest_spans = [(start + shift, end + shift) for start, end in spans[len(context_ids) :]]
    return prompt_ids + ids[len(context_ids) :], prompt_spans + rest_spans, len(prompt_ids)
