"""From a client's messages to ids and back. Messages that go on from an earlier reply get the ids that were sampled.

Clients store a reply in their own way, so messages are compared by their meaning: roles, text and calls.
"""

import contextlib
import functools
import hashlib
import itertools
import json
from collections.abc import Iterator, Sequence
from dataclasses import dataclass
from typing import Any, Literal

from jaxrlhf.data.episode import StopReason
from jaxrlhf.data.examples import Message
from jaxrlhf.data.template import Template, reasoning_of, split_reasoning
from jaxrlhf.data.tokenizer import MOST_CHARACTERS_PER_TOKEN, Tokenizer
from jaxrlhf.data.turn_reader import ResponseTemplate
from jaxrlhf.data.turns import PROBE_TOOL, Turns
from jaxrlhf.errors import UserError
from jaxrlhf.hf.folder import ModelFolder
from jaxrlhf.rollout.endpoint.chat import Chat, ContextFull, Refusal, Reply

# Transformers would take these for its own arguments, and a client must not replace the template.
_RESERVED = (
    "self",
    "turns",
    "tools",
    "chat_template",
    "tokenize",
    "add_generation_prompt",
    "continue_final_message",
    "for_reply",
)


@dataclass(eq=False)
class Exchange:
    """A request as ids, and then its reply."""

    chat: Chat
    messages: list[Message]  # The request's, with each result in its call's place.
    prompt_ids: list[int]
    parent: "Exchange | None"  # The one whose ids it goes on from.
    turns: Turns
    digest: bytes
    ids: Sequence[int] = ()  # Those sampled.
    reply: Reply | None = None
    text: str = ""  # Of the reply, with its reasoning.
    withheld_calls: int = 0  # The calls left out of the reply, as its client has asked for one at a time.
    is_extended: bool = False

    @property
    def length(self) -> int:
        return len(self.prompt_ids) + len(self.ids)


class History:
    """The exchanges that a request may go on from.

    `context` is the most tokens in a sequence. `variables` are the template's, where a request does not set them.
    """

    def __init__(
        self,
        folder: ModelFolder,
        stop_ids: Sequence[int],
        context: int,
        variables: dict[str, Any] | None = None,
        response_template: ResponseTemplate | None = None,
    ) -> None:
        self._folder = folder
        self._stop_ids = stop_ids
        self.context = context
        self._variables = {name: value for name, value in (variables or {}).items() if name != "tools"}
        self._response_template = response_template
        self._exchanges: dict[bytes, list[Exchange]] = {}  # By the digest of their messages, with the reply.

    def read(self, chat: Chat) -> Exchange:
        """The request as ids, with room for at least one more token. Otherwise it raises `Refusal`."""
        reserved = [name for name in chat.variables if name in _RESERVED]
        if reserved:
            raise Refusal(f"A request cannot set the template's variable {reserved[0]!r}.")
        fewest_tokens = sum(len(message["content"]) for message in chat.messages) // MOST_CHARACTERS_PER_TOKEN
        if fewest_tokens > self.context:  # It would keep all other episodes waiting for the tokenizer.
            raise ContextFull(fewest_tokens, self.context)
        options = self._variables | chat.variables
        if chat.tools:
            options["tools"] = chat.tools
        messages = list(_with_results_in_order(chat.messages))
        # Item n is the digest of the options and the first n messages.
        digests = list(itertools.accumulate(map(_meaning, messages), _chained, initial=_digest_of(options)))
        try:
            turns = _turns(self._folder.tokenizer, json.dumps([options, self._response_template], default=str))
            parent, ids = self._extension(turns, messages, digests) or (None, turns.opening(messages))
            self._folder.tokenizer.check_ids(ids, self._folder.vocab_size)
        except UserError as error:
            raise Refusal(f"The messages cannot be shown to the model: {error}") from error
        if len(ids) >= self.context:
            raise ContextFull(len(ids), self.context)
        if parent:
            parent.is_extended = True
        return Exchange(chat, messages, ids, parent, turns, digests[-1])

    def answer(self, exchange: Exchange, ids: Sequence[int], reason: StopReason, number: int) -> Reply:
        """The reply in the sampled `ids`. Its `number` sets its calls' ids apart from those of other replies."""
        chat = exchange.chat
        is_cut = reason != "stop"
        has_stop_token = ids[-1] in self._stop_ids
        text_ids = ids[:-1] if has_stop_token else ids
        turn = exchange.turns.read(exchange.prompt_ids, text_ids, is_cut=is_cut or not chat.may_call)
        message = turn.message
        if "tool_calls" in message and not chat.parallel_calls:
            exchange.withheld_calls = len(message["tool_calls"]) - 1
            del message["tool_calls"][1:]
        for index, call in enumerate(message.get("tool_calls", ())):
            call["id"] = f"c{number:06}{index:02}"  # Mistral's templates insist on nine characters.
        stop = None
        if not (is_cut or has_stop_token):
            _, answer = split_reasoning(self._folder.tokenizer.spell(ids))
            stop = _first_of(chat.stop, answer)
        if stop:
            message["content"] = _before(stop, message["content"])
        finish: Literal["stop", "length", "tool_calls"] = "stop"
        if is_cut:
            finish = "length"
        elif "tool_calls" in message:
            finish = "tool_calls"
        exchange.ids = ids
        exchange.text = turn.text
        exchange.reply = Reply(message, finish, len(exchange.prompt_ids), len(ids), stop)
        return exchange.reply

    def add(self, exchange: Exchange) -> None:
        """Lets later requests go on from the exchange. Call it once the client has its reply."""
        for digest in _digests_with_reply(exchange):
            self._exchanges.setdefault(digest, []).append(exchange)

    def forget(self, exchange: Exchange) -> None:
        exchange.parent = None
        for digest in _digests_with_reply(exchange):
            self._exchanges[digest].remove(exchange)
            if not self._exchanges[digest]:
                del self._exchanges[digest]

    def _extension(
        self, turns: Turns, messages: list[Message], digests: list[bytes]
    ) -> tuple[Exchange, list[int]] | None:
        """The longest exchange that the messages begin with, and its ids with those of the rest."""
        for count in range(len(messages), 0, -1):
            known = self._exchanges.get(digests[count])
            if not known:
                continue
            reply = messages[count - 1]
            rest = messages[count:]
            parent = max(known, key=functools.partial(_likeness, reply))
            if rest and rest[0]["role"] == "tool" and "tool_calls" not in reply:
                return None  # Templates cannot go on with a result that follows no call.
            ids = turns.following(rest, parent.ids, has_stopped=parent.ids[-1] in self._stop_ids)
            if not self._shows(ids, rest):
                return None
            return parent, [*parent.prompt_ids, *parent.ids, *ids]
        return None

    def _shows(self, ids: list[int], messages: list[Message]) -> bool:
        """Whether the ids have each system message. A template may move a later one to the top, or leave it out."""
        systems = [message["content"].strip() for message in messages if message["role"] == "system"]
        return all(text in self._folder.tokenizer.spell(ids) for text in systems)


def call_end_ids(tokenizer: Tokenizer, response_template: ResponseTemplate | None = None) -> list[int]:
    """The token that the model must stop on after a call of any tool, if its template has tools."""
    with contextlib.suppress(UserError):
        call_end_id = _turns(tokenizer, json.dumps([{"tools": [PROBE_TOOL]}, response_template])).call_end_id
        return [] if call_end_id is None else [call_end_id]
    return []


@functools.lru_cache(64)
def _turns(tokenizer: Tokenizer, settings: str) -> Turns:
    options, response_template = json.loads(settings)
    return Turns(Template(tokenizer, options), response_template, has_observations=False, runs_calls=False)


def _with_results_in_order(messages: list[Message]) -> Iterator[Message]:
    """Sorts tools' results into the order of their calls, and adds each tool's name, which some templates show.

    Most templates show no ids, so only its place tells which call a result answers.
    """
    names: dict[str, str] = {}
    for is_result, run in itertools.groupby(messages, lambda message: message["role"] == "tool"):
        if is_result:
            places = {call_id: place for place, call_id in enumerate(names)}
            for result in sorted(run, key=lambda result: places.get(result["tool_call_id"], len(places))):
                name = names.get(result["tool_call_id"])
                yield result | {"name": name} if name else result
        else:
            for message in run:
                names = {call["id"]: call["function"]["name"] for call in message.get("tool_calls", ())}
                yield message


def _meaning(message: Message) -> list[Any]:
    if message["role"] != "assistant":
        return [message["role"], message["content"]]
    calls = [call["function"] for call in message.get("tool_calls", ())]
    _, answer = split_reasoning(message["content"])
    return ["assistant", answer.strip(), calls]


def _digest_of(options: dict[str, Any]) -> bytes:
    tools = sorted(options.get("tools", ()), key=lambda tool: str(tool["function"]["name"]))
    return _chained(b"", options | {"tools": tools})


def _chained(digest: bytes, value: Any) -> bytes:
    """The hash of a digest and a value. It ignores the order of keys, and takes 1.0 as 1, as JavaScript writes it."""
    plain = json.loads(json.dumps(value, default=str), parse_float=_whole_if_possible)
    return hashlib.blake2b(digest + json.dumps(plain, sort_keys=True).encode(), digest_size=16).digest()


def _whole_if_possible(text: str) -> float:
    number = float(text)
    return int(number) if number.is_integer() else number


def _digests_with_reply(exchange: Exchange) -> set[bytes]:
    """The digests with the reply as it was sent, and with its stop string, which some clients put back."""
    assert exchange.reply
    message = exchange.reply.message
    with_stop = message | {"content": message["content"] + (exchange.reply.stop_string or "")}
    return {_chained(exchange.digest, _meaning(each)) for each in (message, with_stop)}


def _likeness(sent: Message, exchange: Exchange) -> tuple[bool, ...]:
    """Ranks the replies that mean the same as the `sent` message, as they may have different tokens."""
    assert exchange.reply
    own = exchange.reply.message
    same_calls = sent.get("tool_calls") == own.get("tool_calls")
    return (
        same_calls,
        reasoning_of(sent) == reasoning_of(own),
        sent["content"] == own["content"],
        not exchange.is_extended,
    )


def _first_of(strings: Sequence[str], text: str) -> str | None:
    return min((string for string in strings if string in text), key=text.index, default=None)


def _before(stop: str, content: str) -> str:
    """The content up to the stop string. The content has been stripped, so the string may lack its white space."""
    reasoning, answer = split_reasoning(content)
    found = stop if stop in answer else stop.strip()
    return reasoning + answer.partition(found)[0] if found else content
