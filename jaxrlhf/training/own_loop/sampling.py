"""A `Policy`'s engine and environments, which outlast a call of `sample`."""

import contextlib
import dataclasses
import math
from typing import Any

import numpy as np

from jaxrlhf import config
from jaxrlhf.batching.lengths import Lengths
from jaxrlhf.config.checks import require_field
from jaxrlhf.data.episode import Episode
from jaxrlhf.data.examples import Prompt, ToolsByEnvironment
from jaxrlhf.engines.engine import Engine
from jaxrlhf.engines.making import make_engine
from jaxrlhf.engines.vllm.probes import PROBE_PROMPTS
from jaxrlhf.errors import RunError, UserError
from jaxrlhf.hf.pretrained import Pretrained
from jaxrlhf.log import logger
from jaxrlhf.rollout.environments import Environments
from jaxrlhf.rollout.player import Player, failures_of
from jaxrlhf.rollout.queue import play_all
from jaxrlhf.runtime import mesh as meshes
from jaxrlhf.runtime.programs import compile_now

# The fields of a `Rollout` that may differ from call to call.
_OF_TURNS = (
    *("tools", "environment", "environment_factory", "agent", "max_turns", "judge_cut_turns", "max_episode_tokens"),
    *("max_result_tokens", "tool_timeout", "tool_concurrency", "response_template"),
)
_LEAST_SLOT_SHARE = 0.25  # Of the platform's slots. A first call may be a small trial.


class Sampling:
    """The engine is sized for the run's first call. `counters` keeps its sizes, as others could change the rounding."""

    def __init__(self, model: Pretrained, shared: config.Rollout, max_tokens: int, counters: dict[str, Any]) -> None:
        self._model = model
        self._shared = shared
        self._max_tokens = max_tokens
        self._counters = counters
        self._stop_ids = model.folder.stop_ids()
        self._engine: Engine | None = None
        self._environments: Environments | None = None
        self._engine_stack = contextlib.ExitStack()
        self._environments_stack = contextlib.ExitStack()

    def close(self) -> None:
        with self._engine_stack:
            self._environments_stack.close()

    def rollout(self, samples: int, max_new_tokens: int | None, stop: Any, turns: dict[str, Any]) -> config.Rollout:
        for name in turns:
            require_field(config.Rollout, name)
            if name not in _OF_TURNS:
                raise UserError(
                    f"`sample` does not take `{name}`. Of Rollout's fields it takes {', '.join(_OF_TURNS)}."
                )
        if max_new_tokens is None:
            max_new_tokens = turns.get("max_episode_tokens") or self._max_tokens
        stop = [stop] if isinstance(stop, str) else stop or ()
        return dataclasses.replace(
            self._shared, samples_per_prompt=samples, max_new_tokens=max_new_tokens, stop=stop, **turns
        )

    def open_environments(self, rollout: config.Rollout) -> ToolsByEnvironment | None:
        """Returns the tools' schemas. It reuses the last call's MCP servers and objects if the settings match."""
        if not rollout.has_turns:
            return None
        held = self._environments
        if not held or any(getattr(held.rollout, name) != getattr(rollout, name) for name in _OF_TURNS):
            self._environments = None
            self._environments_stack.close()
            held = Environments(rollout)
            self._environments_stack.enter_context(held.running())
            self._environments = held
        if rollout.environment and not rollout.tools:
            return {}  # Each row keeps its own tools.
        return held.schemas

    def play(self, rollout: config.Rollout, prompts: list[Prompt], seeds: list[int], version: int) -> list[Episode]:
        environments = self._environments if rollout.has_turns else None
        if environments:
            environments.require_columns({name for prompt in prompts for name in prompt.columns})
        player = Player(
            rollout, self._model.folder, self._stop_ids, self._max_tokens - 1, environments, self._max_tokens
        )
        if self._engine is None:
            self._engine = self._start_engine(rollout, prompts)
        meter = self._model.context.meter
        with meter.phase("generate"):
            episodes = play_all(
                self._engine, player, prompts, rollout.samples_per_prompt, rollout.temperature, seeds, version
            )
        meter.tokens += sum(len(episode.prompt_ids) + len(episode.completion_ids) for episode in episodes)
        for episode in episodes:
            if environments and environments.reward_name:
                episode.reward = episode.rewards.get(environments.reward_name, math.nan)
            episode.step = version + 1
        _report_failures(episodes, "agent" if rollout.agent else "environment")
        return episodes

    def _start_engine(self, rollout: config.Rollout, prompts: list[Prompt]) -> Engine:
        context = self._model.context
        lengths = Lengths.of_array(np.array([len(prompt.ids) for prompt in prompts]))
        first = {"prompts": len(prompts), "samples": rollout.samples_per_prompt, "lengths": dataclasses.asdict(lengths)}
        first = self._counters.get("first_sample", first)
        lengths = Lengths(**first["lengths"])
        room = max(self._max_tokens - lengths.longest, 1)
        sized = dataclasses.replace(
            rollout, samples_per_prompt=first["samples"], max_new_tokens=room, max_episode_tokens=room
        )
        least = getattr(rollout.engine, "slots", None)
        least = least or int(_LEAST_SLOT_SHARE * context.platform.slots_per_shard * meshes.batch_shards(context.mesh))
        engine = make_engine(
            self._model,
            sized,
            self._stop_ids,
            context,
            samples=max(first["prompts"] * first["samples"], least),
            prompts=lengths,
            probe_prompts=[prompt.ids for prompt in prompts[:PROBE_PROMPTS]],
        )
        self._engine_stack.enter_context(engine.running())
        compile_now(engine.programs)
        self._counters["first_sample"] = first
        return engine


def _report_failures(episodes: list[Episode], what: str) -> None:
    failures = failures_of(episodes)
    if len(failures) == len(episodes):
        raise RunError(f"The {what} has failed in every episode. {failures[0]}")
    if failures:
        logger.warning(f"The {what} has failed in {len(failures)} of {len(episodes)} episodes. {failures[0]}")
