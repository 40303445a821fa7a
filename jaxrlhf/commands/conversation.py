"""The work of `chat`: one conversation, whose replies are given out as they are sampled."""

import random
from collections.abc import Callable
from typing import Any

from jaxrlhf import config
from jaxrlhf.commands.chat_model import LEAST_TEMPERATURE, ChatModel, recorded_settings
from jaxrlhf.data.examples import Message
from jaxrlhf.data.messages import shared_length, turn
from jaxrlhf.data.reasoning import turn_text
from jaxrlhf.engines.engine import Request, Result
from jaxrlhf.errors import UserError
from jaxrlhf.rollout.endpoint.chat import Chat, ContextFull, Refusal

Write = Callable[[str], None]


class Conversation(ChatModel):
    """A model without a template, or from a run that used none, continues each message as plain text."""

    def __init__(
        self,
        options: config.Model,
        max_tokens: int | None,
        sampling: dict[str, Any],
        system_prompt: str | None,
        is_plain: bool,
        seed: int | None,
    ) -> None:
        super().__init__(options, max_tokens, 1, sampling)
        self._tokenizer = self._model.folder.tokenizer
        sources = recorded_settings(self._model.folder).get("data", [])
        was_plain = bool(sources) and not any(source.get("chat", True) for source in sources)
        self._is_plain = is_plain or was_plain or not self._has_own_template
        if self._is_plain and system_prompt:
            raise UserError("--system-prompt needs a chat template, and this conversation is plain text.")
        trained_with = {source.get("system_prompt") for source in sources}
        self._has_several_prompts = system_prompt is None and len(trained_with) > 1
        if system_prompt is None and len(trained_with) == 1:
            [system_prompt] = trained_with
        self._opening = [turn("system", system_prompt)] if system_prompt else []
        self._messages: list[Message] = list(self._opening)
        self._random = random.Random(seed)

    @property
    def description(self) -> str:
        if self._is_plain:
            form = "The model continues each line as plain text."
        elif self._opening:
            form = f"The system prompt is {self._opening[0]['content']!r}."
        elif self._has_several_prompts:
            form = "The run's sources have different system prompts, so none is used: choose with --system-prompt."
        else:
            form = "No system prompt is given."
        return f"{form} The temperature is {self._temperature:g}."

    def start_again(self) -> None:
        self._messages = list(self._opening)

    def answer(self, text: str, limit: int, write: Write) -> str | None:
        """Writes the reply piece by piece. Gives a remark for the user if there is no reply, or it is cut off."""
        text = text.encode(errors="replace").decode()  # Bytes that are not UTF-8 arrive as lone surrogates.
        try:
            result = self._continue(text, limit, write) if self._is_plain else self._converse(text, limit, write)
        except ContextFull as error:
            return f"{error} Type /new to start again, or raise --max-tokens."
        except (Refusal, UserError) as error:
            return str(error)
        if result.stop_reason == "stop":
            return None
        flag = "--max-new-tokens" if len(result.ids) == limit else "--max-tokens"
        return f"The reply is cut off at {flag}."

    def _continue(self, text: str, limit: int, write: Write) -> Result:
        prompt = self._tokenizer.start_ids + self._tokenizer.encode(self._tokenizer.escape(text))
        self._tokenizer.check_ids(prompt, self._model.folder.vocab_size)
        if len(prompt) >= self._max_tokens:
            raise ContextFull(len(prompt), self._max_tokens)
        write(text)
        return self._sample(prompt, limit, write, self._tokenizer.spell)

    def _converse(self, text: str, limit: int, write: Write) -> Result:
        """As in training, a later turn goes on from the ids that were sampled."""
        messages = [*self._messages, turn("user", text)]
        exchange = self._history.read(Chat(messages))
        prompt = exchange.prompt_ids
        result = self._sample(prompt, limit, write, lambda ids: turn_text(self._tokenizer, prompt, ids))
        assert result.stop_reason, "Nothing interrupts this engine."
        reply = self._history.answer(exchange, result.ids, result.stop_reason, len(messages))
        self._history.add(exchange)
        self._messages = [*messages, reply.message]
        return result

    def _sample(self, prompt: list[int], limit: int, write: Write, as_text: Callable[[list[int]], str]) -> Result:
        request = Request(
            prompt,
            seed=self._random.getrandbits(64),
            temperature=self._temperature if self._temperature >= LEAST_TEMPERATURE else 0,
            limit=min(limit, self._max_tokens - len(prompt)),
            stop=self._rollout.stop,
            has_turns=True,
        )
        written = ""
        try:
            self._engine.submit([request])
            ended = self._engine.poll()
            while not ended:
                text = as_text(self._engine.sampled_so_far(request)).rstrip("\ufffd")  # Half of a character waits.
                if text.startswith(written):
                    write(text[len(written) :])
                    written = text
                ended = self._engine.poll()
        except KeyboardInterrupt:
            self._engine.interrupt()
            raise
        result = ended[request]
        text = as_text(result.ids[:-1] if result.ids[-1] in self._stop_ids else result.ids)
        write(text[shared_length(text, written) :])
        return result
