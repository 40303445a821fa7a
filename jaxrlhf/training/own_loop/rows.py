"""Turns what a user hands to `sample` and `encode` into ids, by the rules of a stage's data."""

import dataclasses
import itertools
from collections.abc import Iterable, Mapping
from typing import Any

from jaxrlhf import config
from jaxrlhf.data import tokenizing
from jaxrlhf.data.episode import Episode
from jaxrlhf.data.examples import Prompt, ToolsByEnvironment, row_id
from jaxrlhf.data.layouts import Row, parse_row_of
from jaxrlhf.data.messages import is_message
from jaxrlhf.data.tool_calls import require_sound_calls
from jaxrlhf.errors import UserError
from jaxrlhf.hf.folder import ModelFolder
from jaxrlhf.log import logger

_NEVER_SPLIT = 2**31  # Tokens of raw text.


class Rows:
    """A base model gets the plain chat template at its first conversation. Its plain strings never get one."""

    def __init__(self, folder: ModelFolder, max_tokens: int) -> None:
        self._folder = folder
        self._tokenizer = folder.tokenizer
        self._max_tokens = max_tokens
        self._is_chat_model = folder.tokenizer.has_template
        self._notes: set[str] = set()

    def prompts(
        self, items: Any, tools: ToolsByEnvironment | None, continue_final_message: bool, agent: Any
    ) -> list[Prompt]:
        """Tokenizes the items. `tools` is None unless their episodes may have several turns."""
        if isinstance(items, str | Mapping) or not isinstance(items, Iterable):
            raise UserError(f"`prompts` must be a list, even of one prompt, not {items!r:.100}.")
        is_chat = self._is_chat_model or tools is not None
        source = config.Source("", chat=is_chat, continue_final_message=continue_final_message, agent=agent)
        prompts = []
        for index, item in enumerate(items):
            if is_message(item):
                raise UserError("`prompts` is one conversation. Put it in a list: sample([messages]).")
            try:
                row = self._parse({"prompt": item} if isinstance(item, str) else item, source)
                if tools is not None:
                    tokenizing.ensure_template(self._tokenizer)
                    row = tokenizing.with_tools(row, source, self._tokenizer, tools)
                prompt = tokenizing.to_prompt(row, source, self._tokenizer)
                self._check(row, prompt.ids)
                prompts.append(dataclasses.replace(prompt, row=row_id(prompt.content, prompt.columns)))
            except UserError as error:
                raise UserError(f"prompts[{index}] cannot be used: {error}") from error
        return prompts

    def episode(self, item: Any) -> Episode:
        source = config.Source("", chat=self._is_chat_model)
        try:
            row = self._parse(item, source)
            [tokens] = tokenizing.to_demonstrations(row, source, self._tokenizer, _NEVER_SPLIT)
            self._check(row, tokens.ids.tolist())
        except UserError as error:
            raise UserError(f"The conversation cannot be encoded: {error}") from error
        targets = tokens.loss_mask.nonzero()[0]
        start = targets[0]
        end = targets[-1] + 1
        if end > self._max_tokens:
            raise UserError(f"The conversation has {end} tokens, over max_tokens={self._max_tokens}.")

        turns = _turns_of(row)
        roles = [turn["role"] for turn in row.prompt]
        opening = len(roles)  # The number of turns before the first that is trained on.
        if row.learns_prompt and "assistant" in roles[1:]:
            opening = roles.index("assistant", 1)
        content = turns[:opening] if row.form == "messages" else turns[opening - 1]["content"]
        mask = tokens.loss_mask[start:end].tolist()
        turn_lengths = [len(list(run)) for is_target, run in itertools.groupby(mask) if is_target]
        return Episode(
            Prompt(tokens.ids[:start].tolist(), content, turns[:opening], row.columns, row.template_options),
            completion_ids=tokens.ids[start:end].tolist(),
            completion_mask=mask,
            logprobs=[0.0] * len(mask),
            turn_lengths=turn_lengths,
            turn_rewards=[0.0] * len(turn_lengths),
            stop_reason="stop",
            completion=next((turn["content"] for turn in reversed(turns) if turn["role"] == "assistant"), ""),
            turns=turns[opening:],
        )

    def _parse(self, item: Any, source: config.Source) -> Row:
        row = parse_row_of(source, item)
        if not self._tokenizer.has_template and row.form != "text":
            self._tokenizer.require_base_model()
        require_sound_calls(_turns_of(row))
        return row

    def _check(self, row: Row, ids: list[int]) -> None:
        self._tokenizer.check_ids(ids, self._folder.vocab_size)
        for note in sorted(row.notes - self._notes):
            logger.warning(f"Some rows {note}.")
        self._notes |= row.notes


def _turns_of(row: Row) -> list[Any]:
    """The turns of the row's prompt, and of its first reply if it has one."""
    return [*row.prompt, *row.replies[0]] if row.replies else list(row.prompt)
