"""Finds the replies in a rendered conversation, for any chat template, and marks their tokens as targets."""

import contextlib

import numpy as np

from jaxrlhf.data.examples import Message, Tokens
from jaxrlhf.data.messages import shared_length
from jaxrlhf.data.skipping import BadRow
from jaxrlhf.data.tokenizer import PLACEHOLDER, Span, TemplateRefusal, Tokenizer


def mask_conversation(tokenizer: Tokenizer, turns: list[Message], *, first_target: int, prompt_turns: int) -> Tokens:
    """A conversation that ends in a reply. Targets are the replies from turn `first_target` on, with terminators."""
    text = tokenizer.render(turns)
    replies = [index for index in range(first_target, len(turns)) if turns[index]["role"] == "assistant"]
    spans = {index: span for index in replies if (span := _find_reply(tokenizer, turns, index, text))}
    if len(turns) - 1 not in spans:
        raise BadRow("the chat template leaves the reply out, so there is no target")
    prompt_end = next(start for index, (start, _) in spans.items() if index >= prompt_turns)

    if tokenizer.turn_end_id(is_last=True) is None:  # Without a terminator, the model would never learn to stop.
        start, end = spans[len(turns) - 1]
        text = text[:end] + (tokenizer.hf.eos_token or "")
        spans[len(turns) - 1] = (start, len(text))

    ids, token_spans, _ = _encode_in_two(tokenizer, text[:prompt_end], text[prompt_end:])
    token_starts, token_ends = np.array(token_spans).reshape(-1, 2).T
    mask = np.zeros(len(ids), bool)
    for start, end in spans.values():
        mask |= (token_ends > start) & (token_starts < end)
    return make_tokens(ids, mask)


def mask_completion(tokenizer: Tokenizer, prompt: str, completion: str) -> Tokens:
    """Plain text with no template. Targets are the completion and an end token."""
    ids, _, prompt_length = _encode_in_two(tokenizer, prompt, completion)
    started = tokenizer.with_start(ids)
    prompt_length += len(started) - len(ids)
    ids = with_end(tokenizer, started)
    return make_tokens(ids, np.arange(len(ids)) >= prompt_length)


def with_end(tokenizer: Tokenizer, ids: list[int]) -> list[int]:
    end = tokenizer.hf.eos_token_id
    return ids if end is None or ids[-1:] == [end] else [*ids, end]


def make_tokens(ids: list[int], mask: np.ndarray) -> Tokens:
    mask[:1] = False  # Nothing predicts the first token.
    if not mask.any():
        raise BadRow("no token is a target")
    return Tokens(np.array(ids, np.int32), mask)


def _find_reply(tokenizer: Tokenizer, turns: list[Message], index: int, text: str) -> Span | None:
    """The characters of `text` that the model writes in a turn, or None if the template leaves the turn out.

    Searching for the content would not do, as templates trim it or cut reasoning out of it. So the whole
    conversation is rendered again with a placeholder in its place, and the reply is what differs.
    """
    other = tokenizer.render([*turns[:index], turns[index] | {"content": PLACEHOLDER}, *turns[index + 1 :]])
    start = shared_length(text, other)
    end = len(text) - shared_length(text[start:][::-1], other[start:][::-1])
    if other == text:
        if "tool_calls" not in turns[index]:
            return None
        start = end = -1  # Some templates write a tool call in place of the content.

    # The model writes all that follows the generation prompt, such as an empty reasoning block before the content.
    with contextlib.suppress(TemplateRefusal):
        prompt = tokenizer.render(turns[:index], for_reply=True)
        if text.startswith(prompt) and prompt != tokenizer.render(turns[:index]):
            start, end = len(prompt), max(end, len(prompt))
        elif start > 0 and text.startswith(prompt) and not text[len(prompt) : start].strip():
            start = len(prompt)  # A template with no generation prompt, whose reply opens with a space.
    if start < 0:
        return None

    terminator_id = tokenizer.turn_end_id(is_last=index == len(turns) - 1)
    if terminator_id is not None:
        terminator = tokenizer.hf.convert_ids_to_tokens(terminator_id)
        if (position := text.find(terminator, end)) >= 0:
            end = position + len(terminator)
    return start, end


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
