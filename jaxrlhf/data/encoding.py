"""Turns a parsed row into what a stage trains on. Each function raises `Skipped` for a row that will not do."""

import math

import numpy as np

from jaxrlhf.config import Source
from jaxrlhf.data.examples import Message, Pair, Prompt, Tokens
from jaxrlhf.data.layouts import Row, with_system
from jaxrlhf.data.masks import make_tokens, mask_completion, mask_conversation, with_end
from jaxrlhf.data.messages import normal_key, turn
from jaxrlhf.data.skipping import BadRow, Skipped
from jaxrlhf.data.tokenizer import Tokenizer
from jaxrlhf.errors import UserError
from jaxrlhf.log import logger


def ensure_template(tokenizer: Tokenizer) -> None:
    """Gives the plain template to a tokenizer that has none, and says so."""
    if not tokenizer.has_template:
        tokenizer.use_plain_template()
        logger.info("The tokenizer has no chat template, so a plain `User:` / `Assistant:` one is used and exported.")


def to_prompt(row: Row, source: Source, tokenizer: Tokenizer) -> Prompt:
    """The row without its replies."""
    _require_prompt(row)
    if source.reward_prompt and _is_raw(row, source):
        raise UserError("reward_prompt is a system turn, and raw text has no turns. Use `prompt` rows with chat=True.")
    turns = _actor_turns(row, source)
    if _is_chat(row, source, tokenizer):
        ids = tokenizer.encode(tokenizer.render(turns, for_reply=True))
    else:
        ids = tokenizer.with_start(tokenizer.encode(_joined(turns)))
    if not ids:
        raise BadRow("the prompt has no tokens")
    # A reward that asks for `answer` should find it under a header spelt `Answer` too.
    columns = {normal_key(key): value for key, value in row.columns.items()} | row.columns
    content = turns if row.form == "messages" else turns[-1]["content"]
    return Prompt(ids, content, None if _is_raw(row, source) else _reward_turns(row, source), columns)


def to_demonstrations(row: Row, source: Source, tokenizer: Tokenizer, max_tokens: int) -> list[Tokens]:
    """One sequence with its replies as targets, or the pieces of a raw text. A pair gives its chosen side."""
    if row.form == "text":
        return _split_text(tokenizer, _joined(row.prompt) + "".join(map(_joined, row.replies[:1])), max_tokens)
    _require_prompt(row)
    prompt = _actor_turns(row, source)
    turns = _up_to_last_reply(prompt + (row.replies[0] if row.replies else []))
    if not turns:
        raise BadRow("no reply to train on: add a `completion` or an assistant turn, or name raw text `text`")
    if not turns[-1]["content"].strip() and "tool_calls" not in turns[-1]:
        raise BadRow("the reply is empty")
    if _is_chat(row, source, tokenizer):
        return [mask_conversation(tokenizer, turns, first_target=0, prompt_turns=min(len(prompt), len(turns) - 1))]
    return [mask_completion(tokenizer, _joined(prompt), _joined(row.replies[0]))]


def to_scored_items(row: Row, source: Source) -> list[str | list[Message]]:
    """What to give `Tokenizer.encode_scored`: two items for a pair, chosen first, and one for any other row."""
    if _is_raw(row, source):
        return [_joined(_reward_turns(row, source)) + _joined(reply) for reply in row.replies or [[]]]
    return [_reward_turns(row, source) + reply for reply in row.replies or [[]]]


def to_reward_pair(row: Row, source: Source, tokenizer: Tokenizer, margin_column: str | None) -> Pair:
    """Both sides as a reward model reads them, with the token that is scored as the only target."""
    _require_pair(row)
    sides = [tokenizer.encode_scored(item) for item in to_scored_items(row, source)]
    chosen, rejected = (make_tokens(ids, np.arange(len(ids)) == len(ids) - 1) for ids in sides)
    return _make_pair(chosen, rejected, _read_margin(row, margin_column))


def to_dpo_pair(row: Row, source: Source, tokenizer: Tokenizer, margin_column: str | None) -> Pair:
    """Both sides, with the replies after the point where they part as targets."""
    _require_pair(row)
    prompt = _actor_turns(row, source)
    if _is_chat(row, source, tokenizer):
        sides = [_up_to_last_reply(prompt + reply) for reply in row.replies]
        chosen, rejected = (
            mask_conversation(tokenizer, side, first_target=len(prompt), prompt_turns=len(prompt)) for side in sides
        )
    else:
        chosen, rejected = (mask_completion(tokenizer, _joined(prompt), _joined(reply)) for reply in row.replies)
    return _make_pair(chosen, rejected, _read_margin(row, margin_column))


def _is_raw(row: Row, source: Source) -> bool:
    """Whether no template may wrap the row."""
    return row.form == "text" or (row.form == "strings" and not source.chat)


def _is_chat(row: Row, source: Source, tokenizer: Tokenizer) -> bool:
    if row.form == "messages":
        ensure_template(tokenizer)
    return tokenizer.has_template and not _is_raw(row, source)


def _actor_turns(row: Row, source: Source) -> list[Message]:
    return row.prompt if row.form == "text" else with_system(row.prompt, source.system_prompt)


def _reward_turns(row: Row, source: Source) -> list[Message]:
    turns = _actor_turns(row, source)
    if source.reward_prompt is None or row.form == "text":
        return turns
    rest = turns[1:] if turns and turns[0]["role"] == "system" else turns
    return [turn("system", source.reward_prompt), *rest] if source.reward_prompt else rest


def _joined(turns: list[Message]) -> str:
    return "\n\n".join(message["content"] for message in turns)


def _up_to_last_reply(turns: list[Message]) -> list[Message]:
    return turns[: max((index + 1 for index, message in enumerate(turns) if message["role"] == "assistant"), default=0)]


def _split_text(tokenizer: Tokenizer, text: str, max_tokens: int) -> list[Tokens]:
    """Pieces in which each token but the very first is a target once. Each opens with BOS, or the token before."""
    ids = with_end(tokenizer, tokenizer.with_start(tokenizer.encode(text)))
    opening = max(len(tokenizer.start_ids), 1)
    if max_tokens <= opening:
        raise Skipped(f"over {max_tokens:,} tokens")
    if len(ids) <= opening:
        raise BadRow("no token is a target")
    pieces = [
        (tokenizer.start_ids or [ids[start - 1]]) + ids[start : start + max_tokens - opening]
        for start in range(opening, len(ids), max_tokens - opening)
    ]
    return [make_tokens(piece, np.arange(len(piece)) >= opening) for piece in pieces]


def _require_prompt(row: Row) -> None:
    if not any(message["content"].strip() for message in row.prompt if message["role"] != "system"):
        raise BadRow("the prompt is empty")


def _require_pair(row: Row) -> None:
    if len(row.replies) != 2:
        raise BadRow("not a pair: it needs both `chosen` and `rejected`")
    if row.form != "text":
        _require_prompt(row)


def _make_pair(chosen: Tokens, rejected: Tokens, margin: float) -> Pair:
    if np.array_equal(chosen.ids, rejected.ids):
        raise Skipped("the two sides are the same")
    return Pair(chosen, rejected, margin)


def _read_margin(row: Row, column: str | None) -> float:
    if column is None:
        return 0.0
    value = {normal_key(key): value for key, value in row.columns.items()}.get(normal_key(column))
    if value is None:
        raise BadRow(f"the margin column `{column}` is missing", f"the other columns are {list(row.columns)!r:.200}")
    try:
        margin = float(value)
    except (TypeError, ValueError, OverflowError):
        margin = math.nan
    if not math.isfinite(margin):
        raise BadRow(f"the margin `{column}` is not a number such as 0.5", f"it is {value!r:.60}")
    return margin
