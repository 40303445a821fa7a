"""Turns a parsed row into what a stage trains on. Each function raises `Skipped` for a row that will not do."""

import dataclasses
import math
from typing import Any

import numpy as np

from jaxrlhf.config import Source
from jaxrlhf.data.examples import Labelled, Message, Pair, Prompt, Tokens, ToolsByEnvironment
from jaxrlhf.data.feedback import read_label
from jaxrlhf.data.fields import TOOLS_KEYS
from jaxrlhf.data.layouts import Row, with_system
from jaxrlhf.data.masks import make_tokens, mask_completion, mask_conversation, with_end
from jaxrlhf.data.messages import normal_key, switched_off, turn
from jaxrlhf.data.scored import encode_judged, joined
from jaxrlhf.data.skipping import BadRow, Skipped, TooLong
from jaxrlhf.data.template import Template, is_mid_reasoning
from jaxrlhf.data.tokenizer import Tokenizer
from jaxrlhf.errors import UserError
from jaxrlhf.log import logger


def ensure_template(tokenizer: Tokenizer) -> None:
    """Gives the plain template to a tokenizer that has none, and says so."""
    if not tokenizer.has_template:
        tokenizer.use_plain_template()
        logger.info("The tokenizer has no chat template, so a plain `User:` / `Assistant:` one is used and exported.")


def to_prompt(row: Row, source: Source, tokenizer: Tokenizer) -> Prompt:
    """The row without its responses."""
    # A reward that asks for `answer` should find it under a header spelt `Answer` too.
    columns = {normal_key(key): value for key, value in row.columns.items()} | row.columns
    if source.agent and not row.prompt:
        stand_in = tokenizer.encode(tokenizer.render([turn("user", "")], for_reply=True))  # Until the agent asks.
        for_rewards = [turn("system", source.reward_prompt)] if source.reward_prompt else []
        return Prompt(stand_in, [], for_rewards, columns, template_options(row, source))
    _require_prompt(row)
    has_no_turns = is_raw(row, source) or _is_templated(row, source, tokenizer)
    if source.reward_prompt and has_no_turns:
        raise UserError("reward_prompt is a system turn, and raw text has no turns. Use `prompt` rows with chat=True.")
    prefill = row.final_turns if source.continue_final_message else []
    if row.final_turns and not prefill:
        row.notes.add("end in an assistant turn, which is left off (continue_final_message=True continues it)")
    turns = _actor_turns(row, source) + prefill
    if _is_chat(row, source, tokenizer):
        template = _template(row, source, tokenizer)
        text = template.render_prefilled(turns) if prefill else template.render_whole(turns, for_reply=True)
        ids = tokenizer.encode(text)
    else:
        ids = tokenizer.with_start(tokenizer.encode(_plain_prompt(row, source, tokenizer)))
    if not ids:
        raise BadRow("the prompt has no tokens")
    content = turns if row.form == "messages" else turns[-1]["content"]
    reward_turns = None if has_no_turns else _reward_turns(row, source) + prefill
    # The actor's turns are stored only where `Prompt.messages` could not find them from the other fields.
    implied = row.form == "messages" or turns == (reward_turns or turns[-1:]) or _is_templated(row, source, tokenizer)
    return Prompt(ids, content, reward_turns, columns, template_options(row, source), None if implied else turns)


def with_tools(row: Row, source: Source, tokenizer: Tokenizer, tools: ToolsByEnvironment) -> Row:
    """The row for an episode of several turns, in which the model is shown the tools that it can really call.

    With `tools` empty, those are the row's own, as an environment gets their calls.
    """
    if not _is_chat(row, source, tokenizer):
        raise BadRow("tools and environments need turns: give a `prompt` or `messages`, not raw or templated text")
    if not tools:
        return row
    columns = {normal_key(key): value for key, value in row.columns.items()}
    name = None if None in tools else str(columns.get("environment"))
    if name not in tools:
        raise BadRow(f"its `environment` is none of {', '.join(map(str, tools))}", f"it is {name!r:.60}")
    options = dict(row.template_options)
    parts = row.parts
    if options.pop("tools", tools[name]) != tools[name]:
        row.notes.add("have `tools` of their own, which are not shown to the model, as nothing could run them")
        parts = {key: None if normal_key(key) in TOOLS_KEYS else part for key, part in parts.items()}
    if tools[name]:
        options["tools"] = tools[name]
    return dataclasses.replace(row, template_options=options, parts=parts)


def with_opening(prompt: Prompt, tokenizer: Tokenizer, added: str | list[Message], gap: str) -> Prompt:
    """The prompt with what an environment has opened the episode with. Text joins a last user turn, after `gap`."""

    def extended(turns: list[Message]) -> list[Message]:
        if not isinstance(added, str):
            return turns + added
        if turns[-1]["role"] == "user" or not gap:
            return [*turns[:-1], turns[-1] | {"content": turns[-1]["content"] + gap + added}]
        return [*turns, turn("user", added)]

    turns = extended(prompt.messages)
    ids = tokenizer.encode(Template(tokenizer, prompt.template_options).render(turns, for_reply=True))
    content = turns[-1]["content"] if isinstance(prompt.content, str) else turns
    reward_turns = extended(prompt.reward_turns or prompt.messages)
    return dataclasses.replace(prompt, ids=ids, content=content, reward_turns=reward_turns, actor_turns=turns)


def to_demonstrations(row: Row, source: Source, tokenizer: Tokenizer, max_tokens: int) -> list[Tokens]:
    """One sequence with its responses as targets, or the pieces of a raw text. A pair gives its chosen side."""
    _require_learnt(row)
    if row.form == "text":
        return _split_text(tokenizer, joined(row.prompt) + "".join(map(joined, row.replies[:1])), max_tokens)
    _require_prompt(row)
    reply = row.replies[0] if row.replies else []
    answers = [message for message in row.prompt + reply if message["role"] == "assistant"]
    if not answers:
        raise BadRow("no response to train on: add a `completion` or an assistant turn, or name raw text `text`")
    if not answers[-1]["content"].removeprefix(row.prefill).strip() and "tool_calls" not in answers[-1]:
        raise BadRow("the response is empty")
    if is_mid_reasoning(answers[-1]["content"]):
        row.notes.add("end in reasoning that is never closed, and are trained on as they are")
    return [_mask(row, reply, source, tokenizer, row.learns_prompt)]


def to_scored_items(row: Row, source: Source, tokenizer: Tokenizer) -> list[str | list[Message]]:
    """What to give `encode_judged`: two items for a pair, chosen first, and one for any other row."""
    if _is_templated(row, source, tokenizer):
        return [joined(row.prompt[-1:]) + joined(reply) for reply in row.replies or [[]]]
    if is_raw(row, source):
        return [joined(_reward_turns(row, source)) + joined(reply) for reply in row.replies or [[]]]
    return [_reward_turns(row, source) + reply for reply in row.replies or [[]]]


def to_reward_pair(row: Row, source: Source, tokenizer: Tokenizer, margin_column: str | None) -> Pair:
    """Both sides as a reward model reads them, with the token that is scored as the only target."""
    _require_pair(row)
    template = _template(row, source, tokenizer)
    items = to_scored_items(row, source, tokenizer)
    sides = [encode_judged(template, item, checked=True) for item in items]
    conversations = (item for item in items if isinstance(item, list))
    if tokenizer.has_template and any(map(template.strips_last_reasoning, conversations)):
        row.notes.add("are scored without their reasoning, which the chat template leaves out")
    chosen, rejected = (make_tokens(ids, np.arange(len(ids)) == len(ids) - 1) for ids in sides)
    return _make_pair(chosen, rejected, _read_margin(row, margin_column))


def to_dpo_pair(row: Row, source: Source, tokenizer: Tokenizer, margin_column: str | None) -> Pair:
    """Both sides, with the responses after the point where they part as targets."""
    _require_pair(row)
    chosen, rejected = (_mask(row, reply, source, tokenizer, learns_prompt=False) for reply in row.replies)
    return _make_pair(chosen, rejected, _read_margin(row, margin_column))


def to_labelled(row: Row, source: Source, tokenizer: Tokenizer) -> list[Labelled]:
    """The row's completion with its label. A pair gives both its sides."""
    if not row.replies:
        raise BadRow("no completion to judge: add a `completion` or an assistant turn, and a `label`")
    if row.form != "text":
        _require_prompt(row)
    labels = [True, False] if len(row.replies) == 2 else [read_label(row.columns, row.notes)]
    sides = [_mask(row, reply, source, tokenizer, learns_prompt=False) for reply in row.replies]
    return [Labelled(side.ids, side.loss_mask, label) for side, label in zip(sides, labels, strict=True)]


def template_options(row: Row, source: Source) -> dict[str, Any]:
    return {} if row.form == "text" else (source.chat_template_kwargs or {}) | row.template_options


def _template(row: Row, source: Source, tokenizer: Tokenizer) -> Template:
    turns = [message for turns in (_actor_turns(row, source), *row.replies) for message in turns]
    template = Template(tokenizer, template_options(row, source))
    if template.escapes(turns) and not is_raw(row, source) and not _is_templated(row, source, tokenizer):
        row.notes.add("have special tokens in a user, system or tool turn, which are kept as text")
    return template


def _mask(row: Row, reply: list[Message], source: Source, tokenizer: Tokenizer, learns_prompt: bool) -> Tokens:
    if not _is_chat(row, source, tokenizer):
        ends = tokenizer.turn_end_ids() if _is_templated(row, source, tokenizer) else []
        return mask_completion(tokenizer, _plain_prompt(row, source, tokenizer), joined(reply), *ends)
    prompt = _actor_turns(row, source)
    turns = [_without_end(message, tokenizer) for message in prompt + reply]
    replies = [index for index, message in enumerate(turns) if message["role"] == "assistant"]
    wanted = [index for index in replies if learns_prompt or index >= len(prompt)]
    if source.train_on == "last":
        wanted = wanted[-1:]
    learnt = [index for index in wanted if not switched_off(turns[index])]
    if not learnt:
        raise Skipped("every response is excluded from training")
    if any(turns[index].get("weight", 1) not in (1, "1") for index in learnt):
        row.notes.add("have a turn whose `weight` is neither 0 nor 1, and counts as 1")
    if learnt[-1] < len(turns) - 1:
        row.notes.add("have turns after their last response with loss, which are left off")
    turns = turns[: learnt[-1] + 1]
    template = _template(row, source, tokenizer)
    return mask_conversation(template, turns, learnt, min(len(prompt), len(turns) - 1), row.prefill, row.notes)


def _without_end(message: Message, tokenizer: Tokenizer) -> Message:
    """Removes the end token that a response was saved with, as the template would add a second one."""
    if message["role"] != "assistant":
        return message
    content = message["content"].rstrip()
    for end in tokenizer.hf.convert_ids_to_tokens(tokenizer.turn_end_ids()):
        if content.endswith(end):
            return message | {"content": content.removesuffix(end)}
    return message


def _plain_prompt(row: Row, source: Source, tokenizer: Tokenizer) -> str:
    """The prompt's text, for a row that no template wraps."""
    if "tools" in row.template_options:
        raise BadRow("`tools` need a chat template, and this row goes through none")
    turns = _actor_turns(row, source)
    if _is_templated(row, source, tokenizer):
        note = "are in the chat template already, so it is not applied"
        if len(turns) > 1:
            note += ", nor the system prompt"
        row.notes.add(note)
        return turns[-1]["content"]
    return joined(turns)


def _require_learnt(row: Row) -> None:
    """Skips a row that a column excludes from training.

    A `label` of 0 may as well be a class, so it excludes the row only beside a `completion`, as in KTO's data.
    """
    marks = {normal_key(key): value for key, value in row.columns.items()}
    if normal_key(marks.get("label")) in ("0", "0.0") and "completion" not in marks:
        del marks["label"]
        if row.form != "text":
            row.notes.add("have `label` 0 and are trained on; if that marks a bad response, make it false")
    key = switched_off(marks) if len(row.replies) < 2 else None
    if key:
        raise Skipped(f"`{key}` excludes it from training")


def _is_templated(row: Row, source: Source, tokenizer: Tokenizer) -> bool:
    if row.form != "strings" or not (source.chat and tokenizer.has_template):
        return False
    text = row.prompt[-1]["content"] + "".join(map(joined, row.replies[:1]))
    return Template(tokenizer, {}).has_written(text)


def is_raw(row: Row, source: Source) -> bool:
    """Whether no template may wrap the row."""
    return row.form == "text" or (row.form == "strings" and not source.chat)


def _is_chat(row: Row, source: Source, tokenizer: Tokenizer) -> bool:
    if row.form == "messages":
        ensure_template(tokenizer)
    return tokenizer.has_template and not is_raw(row, source) and not _is_templated(row, source, tokenizer)


def _actor_turns(row: Row, source: Source) -> list[Message]:
    return row.prompt if row.form == "text" else with_system(row.prompt, source.system_prompt)


def _reward_turns(row: Row, source: Source) -> list[Message]:
    turns = _actor_turns(row, source)
    if source.reward_prompt is None or row.form == "text":
        return turns
    rest = turns[1:] if turns and turns[0]["role"] == "system" else turns
    return [turn("system", source.reward_prompt), *rest] if source.reward_prompt else rest


def _split_text(tokenizer: Tokenizer, text: str, max_tokens: int) -> list[Tokens]:
    """Pieces in which each token but the very first is a target once. Each opens with BOS, or the token before."""
    ids = with_end(tokenizer, tokenizer.with_start(tokenizer.encode(tokenizer.up_to_end(text))))
    opening = max(len(tokenizer.start_ids), 1)
    if max_tokens <= opening:
        raise TooLong(max_tokens)
    if len(ids) <= opening:
        raise BadRow("no token is a target")
    room = max_tokens - opening
    pieces = []
    for start in range(opening, len(ids), room):
        before = tokenizer.start_ids or [ids[start - 1]]
        piece = before + ids[start : start + room]
        pieces.append(make_tokens(piece, np.arange(len(piece)) >= opening))
    return pieces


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
