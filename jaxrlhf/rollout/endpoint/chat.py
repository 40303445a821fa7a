"""A request for the model's next turn and its answer, in the one form that all routes are read into."""

from collections.abc import Awaitable, Callable
from dataclasses import dataclass, field
from typing import Any, Literal

from jaxrlhf.data.examples import Message


@dataclass(frozen=True)
class Chat:
    messages: list[Message]
    """Each has a `role` (system, user, assistant or tool) and text as `content`. An assistant's may have
    `reasoning_content` and `tool_calls`, each with an `id` and its arguments as a dict. A tool's has `tool_call_id`."""
    tools: list[dict[str, Any]] = field(default_factory=list)
    """Schemas, in the form that chat templates take."""
    may_call: bool = True
    """False: the model is shown the tools, and whatever it writes comes back as text."""
    max_tokens: int | None = None
    stop: tuple[str, ...] = ()
    variables: dict[str, Any] = field(default_factory=dict)
    """For the chat template."""
    sampling: dict[str, Any] = field(default_factory=dict)
    """What it asks of the sampler, such as `temperature`, `top_p` and `seed`."""
    parallel_calls: bool = True
    """False: the reply has only the first of the turn's calls."""
    is_retry: bool = field(default=False, compare=False)
    """Whether the client says that it has sent this before."""


@dataclass(frozen=True)
class Reply:
    message: Message
    """As an assistant's in `Chat.messages`. It has no stop string."""
    finish: Literal["stop", "length", "tool_calls"]
    prompt_tokens: int
    completion_tokens: int
    stop_string: str | None = None
    """The one of `Chat.stop` that ended it."""


class Refusal(Exception):
    """A request that gets status 400. Its message is for the client."""


class ContextFull(Refusal):
    """Each route words it as its API does, as agents look for those words."""

    def __init__(self, tokens: int, most: int) -> None:
        super().__init__(f"The messages have {tokens} tokens, and there is room for {most}.")
        self.tokens = tokens
        self.most = most


# It runs on the event loop, and is cancelled if the client goes away.
Replier = Callable[[Chat], Awaitable[Reply]]
