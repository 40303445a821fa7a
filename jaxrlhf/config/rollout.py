"""How episodes are sampled, and what answers their turns."""

import math
from collections.abc import Callable, Sequence
from dataclasses import KW_ONLY, dataclass, field
from typing import Any

from jaxrlhf.config.checks import Checked, Count, Natural, Positive, PositiveShare
from jaxrlhf.config.engines import VLLM, JaxSampler
from jaxrlhf.errors import UserError


@dataclass(frozen=True)
class MCP(Checked):
    """All the tools of an MCP server. Needs the extra [mcp]."""

    server: str | Sequence[str] | object
    """A URL, a command that starts the server, or whatever else `mcp.Client` takes, such as a server object."""
    _: KW_ONLY
    token_env: str | None = None
    """With a URL: the environment variable that holds a bearer token."""
    env: dict[str, str] | None = field(default=None, hash=False, repr=False)
    """With a command: its variables, beyond HOME, LOGNAME, PATH, SHELL, TERM and USER. They are never stored."""

    def _check(self) -> None:
        if self.env and not self.is_command:
            raise UserError("MCP.env is only for a server that a command starts. A URL takes `token_env`.")
        for name, value in (self.env or {}).items():
            if not (isinstance(name, str) and isinstance(value, str)):
                raise UserError(f"MCP.env[{name!r}] must be a string, not of type {type(value).__name__}.")

    @property
    def is_url(self) -> bool:
        return isinstance(self.server, str) and self.server.startswith(("http://", "https://"))

    @property
    def is_command(self) -> bool:
        return isinstance(self.server, str | tuple) and not self.is_url


@dataclass(frozen=True)
class Rollout(Checked):
    """How completions are sampled. The model's own generation settings are ignored, except for its stop tokens."""

    prompts_per_step: Count = 64
    """Prompts in a step, over all devices."""
    _: KW_ONLY
    samples_per_prompt: Count = 1
    """Completions of each prompt."""
    max_prompt_tokens: Count = 512
    """Longer prompts are dropped and counted, never cut."""
    max_new_tokens: Count = 256
    """A turn that has not stopped by then is cut off. An episode that ends so counts as unfinished."""
    temperature: Positive = 1.0
    """Divides the logits, in sampling and in every log-probability."""
    top_k: Count | None = None
    """Sample among the k likeliest tokens."""
    top_p: PositiveShare | None = None
    """Sample among the likeliest tokens that together have this probability."""
    stop_token_ids: Sequence[Natural] | None = None
    """Any of these ends a completion. None: the model's."""
    stop: Sequence[str] = ()
    """Any of these strings ends a turn too, at the token that completes it. They are ignored during reasoning."""
    engine: JaxSampler | VLLM = JaxSampler()
    """What generates."""
    extra_prompts: Natural = 0
    """Start this many more groups than a step needs. The step trains on the first to finish, and the rest continue."""
    max_age: Count | None = None
    """A step waits for groups that are this many steps old. None: 2 + ceil(`extra_prompts` / `prompts_per_step`)."""
    replay_routing: bool = False
    """For a mixture of experts: train each sampled token through the experts that the sampler chose for it."""
    tools: Sequence[MCP | Callable[..., Any]] = ()
    """What the model may call: functions, plain or async, with type hints and Google docstrings, or MCP servers."""
    environment_factory: Callable[..., Any] | dict[str, Any] | None = field(default=None, hash=False)
    """As in TRL: a class whose public methods are tools, or a dict of those, chosen by the column `environment`."""
    environment: Callable[..., Any] | None = None
    """Makes an object for each episode, whose `step(message)` answers the model's turns with a `jaxrlhf.Step`."""
    agent: Callable[..., Any] | None = None
    """A function that plays one episode by calling the model at `base_url` with `api_key`, and gives its reward."""
    max_turns: Count = 8
    """The model's turns in an episode with tools, an environment or an agent."""
    judge_cut_turns: bool | None = None
    """A turn that is cut off goes to the environment's `step` too. False: it ends the episode. None: True."""
    max_episode_tokens: Count | None = None
    """Tokens after the prompt, results included. None: room for every turn, within the model's context."""
    max_result_tokens: Count = 512
    """A tool's result or an observation is cut to this many tokens, with a note that says so."""
    tool_timeout: Positive = 60.0
    """Seconds for one call of a tool or of an environment's method, or for an agent between its calls of the model."""
    tool_concurrency: Count = 64
    """Calls of tools and environments at a time, on each host."""
    response_template: dict[str, Any] | None = field(default=None, hash=False)
    """How to parse a turn, in Transformers' form. None: the known format that fits, or else the tokenizer's own."""

    def _check(self) -> None:
        self._check_turns()
        if self.uses_vllm and not 0.01 <= self.temperature <= 2:
            raise UserError(f"vLLM samples at temperatures from 0.01 to 2, not {self.temperature:g}.")
        if self.replay_routing and self.uses_vllm:
            raise UserError("Rollout.replay_routing needs the JAX sampler. With vLLM, see `importance_cap`.")
        if self.age_limit * self.prompts_per_step < self.extra_prompts:
            setting = "Rollout.max_age" if self.age_limit == self.max_age else "VLLM.max_staleness"
            raise UserError(
                f"{self.extra_prompts} extra prompts cannot all be used within {setting}={self.age_limit} steps of "
                f"{self.prompts_per_step}. Raise it to {math.ceil(self.extra_prompts / self.prompts_per_step)} or more."
            )

    def _check_turns(self) -> None:
        if "" in self.stop:
            raise UserError("Rollout.stop has an empty string, which would end every turn at once.")
        if not self.has_turns and (self.max_episode_tokens or math.inf) < self.max_new_tokens:
            raise UserError("Without tools or an environment, an episode is one turn. Lower Rollout.max_new_tokens.")
        if self.environment and self.environment_factory:
            raise UserError("Give Rollout.environment or Rollout.environment_factory, not both.")
        if self.agent and (self.tools or self.has_environment):
            raise UserError("An agent brings its own tools. Leave out `tools` and the environment.")
        factories = self.environment_factory
        if isinstance(factories, dict) and not (factories and all(map(callable, factories.values()))):
            raise UserError("As a dict, Rollout.environment_factory maps each environment's name to its class.")

    @property
    def has_environment(self) -> bool:
        return bool(self.environment or self.environment_factory)

    @property
    def has_turns(self) -> bool:
        """Whether anything answers the model, so that an episode can have several turns."""
        return bool(self.tools or self.agent) or self.has_environment

    @property
    def episode_tokens(self) -> int:
        """The most that can follow a prompt."""
        if not self.has_turns:
            return self.max_new_tokens
        ample = self.max_turns * (self.max_new_tokens + self.max_result_tokens) - self.max_result_tokens
        return self.max_episode_tokens or ample

    @property
    def sampled_tokens(self) -> int:
        """The most of those that the model can have sampled."""
        return min(self.episode_tokens, self.max_turns * self.max_new_tokens)

    @property
    def uses_vllm(self) -> bool:
        return isinstance(self.engine, VLLM)

    @property
    def groups_ahead(self) -> int:
        """How many more groups are under way than a step takes."""
        if self.extra_prompts:
            return self.extra_prompts
        return self.age_limit * self.prompts_per_step if self.max_staleness else 0

    @property
    def age_limit(self) -> int:
        """The most steps by which a token's weights are older than those that train on it."""
        given = [limit for limit in (self.max_age, self.max_staleness) if limit]
        return min(given, default=math.ceil(self.extra_prompts / self.prompts_per_step) + 2)

    @property
    def max_staleness(self) -> int:
        return self.engine.max_staleness if isinstance(self.engine, VLLM) else 0

    @property
    def truncates(self) -> bool:
        return self.top_k is not None or self.top_p not in (None, 1)

    @property
    def is_on_policy(self) -> bool:
        """Whether every token comes from the trainer's own code and latest weights."""
        return isinstance(self.engine, JaxSampler) and not self.extra_prompts

    @property
    def matches_trainer(self) -> bool:
        """Whether the sampler's log-probabilities are the model's own, but for rounding."""
        return self.is_on_policy and not self.truncates
