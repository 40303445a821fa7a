"""`Policy`, whose methods a user's own training loop calls. docs/how-to/loops.md is its manual."""

import atexit
import contextlib
import gc
import itertools
import math
import os
import weakref
from collections.abc import Callable, Iterable, Iterator, Mapping, Sequence
from pathlib import Path
from typing import Any, Literal

import numpy as np

from jaxrlhf import config
from jaxrlhf.config.checks import checked
from jaxrlhf.config.policy import Policy as Settings
from jaxrlhf.core.policy_loss import Objective
from jaxrlhf.data.episode import Episode
from jaxrlhf.data.examples import Prompt
from jaxrlhf.errors import UserError
from jaxrlhf.log import logger
from jaxrlhf.rollout.batch import EpisodeBatch
from jaxrlhf.runtime import hosts
from jaxrlhf.runtime.out_of_memory import FOR_POLICY, explaining_out_of_memory
from jaxrlhf.runtime.programs import compile_now
from jaxrlhf.runtime.storage_failures import explaining_storage_failures
from jaxrlhf.storage.run_folder import RunFolder
from jaxrlhf.training.own_loop import checks
from jaxrlhf.training.own_loop.run import Run
from jaxrlhf.training.starting import start_devices
from jaxrlhf.training.state import require_finite_steps

Loss = Literal["ppo", "cispo", "sapo", "cross_entropy"] | Callable[..., Any]
Average = Literal["token", "sum"]

# The open runs by folder. No finalizer closes one, as the garbage collector may call it in any thread, under any lock.
_open: dict[str, tuple[Run, "weakref.ref[Policy]"]] = {}


class Policy:
    """A trained model with its optimiser, its sampler and its run folder. It goes on from the folder's last save.

    `max_tokens` bounds a whole sequence. The temperature holds for sampling and for every log-probability.
    `keep` is the number of checkpoints that stay.
    """

    def __init__(
        self,
        model: config.Model | str | os.PathLike[str],
        run_dir: str | os.PathLike[str],
        *,
        max_tokens: int | None = None,
        temperature: float = 1.0,
        seed: int = 0,
        mesh: config.Mesh | None = None,
        engine: config.JaxSampler | config.VLLM | None = None,
        microbatch_tokens: int | None = None,
        keep: int = 2,
        allow_changes: bool = False,
    ) -> None:
        settings = Settings(
            run_dir,  # type: ignore[arg-type]
            model=model,  # type: ignore[arg-type]
            max_tokens=max_tokens,
            temperature=temperature,
            seed=seed,
            mesh=mesh or config.Mesh(),
            engine=engine or config.JaxSampler(),
            microbatch_tokens=microbatch_tokens,
            keep=keep,
        )
        with explaining_storage_failures(), explaining_out_of_memory(FOR_POLICY):
            context = start_devices(settings)
            folder = hosts.on_each(lambda: RunFolder(settings.run_dir))
            hosts.on_leader(folder.require_ours_or_unused)
            run = Run(settings, folder, context, allow_changes)
            run.permitted_changes()  # A refusal must leave an earlier Policy as it is.
            _close(str(folder.path))  # As when a notebook's cell is run again.
            for path in hosts.on_leader(_abandoned):
                _close(path)
            run.open()
        self._path = str(folder.path)
        _open[self._path] = run, weakref.ref(self)
        atexit.register(run.close)

    @property
    def step(self) -> int:
        """The number of `optim_step`s so far, over all starts."""
        return self._open_run().step

    def sample(
        self,
        prompts: Iterable[Any],
        samples: int = 1,
        max_new_tokens: int | None = None,
        stop: str | Sequence[str] = (),
        *,
        continue_final_message: bool = False,
        **turns: Any,
    ) -> list[Episode]:
        """Episodes, a prompt's samples together. A prompt is a string, a list of messages or a row.

        `max_new_tokens` is by default all that `max_tokens` leaves. `turns` are `config.Rollout`'s fields for tools,
        environments and agents.
        """
        with self._working() as run:
            rollout = hosts.on_each(lambda: run.sampler.rollout(samples, max_new_tokens, stop, turns))
            tools = hosts.on_each(lambda: run.sampler.open_environments(rollout))
            problems = hosts.on_each(lambda: run.rows.prompts(prompts, tools, continue_final_message, rollout.agent))
            checks.require_same_on_hosts("sample", [each.ids for each in problems], samples, max_new_tokens, stop)
            _require_room(problems, max_new_tokens, run.max_tokens)
            if not problems:
                return []
            seeds = [run.settings.seed, run.step, run.counters["samples_in_step"]]
            episodes = run.sampler.play(rollout, problems, seeds, run.step)
            run.counters["samples_in_step"] += 1
            return episodes

    def encode(self, messages: Sequence[Mapping[str, Any]] | Mapping[str, Any]) -> Episode:
        """The episode of a conversation, or of a row with a response. Its mask is on the assistant's turns."""
        return self._open_run().rows.episode(messages)

    def logprobs(self, episodes: Iterable[Episode], initial: bool = False) -> list[np.ndarray]:
        """An array for each episode, along its `completion_ids` and its `branches`', with 0 where the mask is off.

        With `initial`, they are those of the model as it started.
        """
        with self._working() as run:
            batch = _batch_of(run, episodes, "logprobs", initial)
            masks = list(map(checks.mask_of, batch.episodes))
            found = [np.zeros(len(mask), np.float32) for mask in masks]
            if batch.lengths.any():
                with run.context.meter.phase("logprobs"):
                    logprobs = _read_logprobs(run, batch, initial)
                for array, mask, own in zip(found, masks, batch.split(logprobs), strict=True):
                    array[mask] = own
            return found

    def forward_backward(
        self, episodes: Iterable[Episode], advantages: Any = 1, loss: Loss = "ppo", average: Average = "token"
    ) -> dict[str, float]:
        """Adds to the gradient. `advantages` has a number for each episode, or an array along its `completion_ids`.

        `loss` is a `policy_loss`, or "cross_entropy": minus advantage times log-probability. `average` is "token",
        over this call's sampled tokens, or "sum".
        """
        with self._working() as run:
            objective = Objective(checked(loss, Loss, "`loss`"))
            average = checked(average, Average, "`average`")
            batch = _batch_of(run, episodes, "forward_backward", average)
            if not batch.lengths.any():
                raise UserError("`episodes` has no token to train on.")
            are_sampled = (episode.versions or not any(episode.completion_mask) for episode in batch.episodes)
            if loss != "cross_entropy" and not all(are_sampled):
                raise UserError(
                    "An episode from `encode` was not sampled, so it has no probability ratio. "
                    'Train on it with loss="cross_entropy".'
                )
            per_token = hosts.on_each(lambda: checks.token_advantages(advantages, batch.episodes))
            checks.require_same_on_hosts("forward_backward", per_token.tobytes())
            weights = np.full(len(per_token), 1 / len(per_token) if average == "token" else 1, np.float32)

            with run.context.meter.phase("actor"):
                run.actor.declare(objective)
                compile_now(run.actor.programs)
                reference = _read_logprobs(run, batch, initial=True) if run.actor.needs_reference(objective) else None
                old = batch.sampler_logprobs
                backward = run.actor.forward_backward(
                    batch, per_token, weights, objective, old_logprobs=old, reference_logprobs=reference
                )
            return backward.metrics

    def optim_step(self) -> dict[str, float]:
        """Applies and clears the gradient, and adds one to `step`. A gradient that is not finite is not applied."""
        with self._working() as run:
            checks.require_same_on_hosts("optim_step")
            if not run.actor.has_gradient:
                raise UserError("There is no gradient to apply. Call `forward_backward` before each `optim_step`.")
            run.actor.train_state.skipped_updates = 0
            with run.context.meter.phase("actor"):
                metrics = run.actor.optim_step(run.step + 1)
            skipped = run.actor.train_state.skipped_updates
            run.step += 1
            run.counters["samples_in_step"] = 0
            run.counters["bad_steps_in_a_row"] = run.counters["bad_steps_in_a_row"] + 1 if skipped else 0
            require_finite_steps(run.counters["bad_steps_in_a_row"])
            if skipped:
                logger.warning(f"The gradient of step {run.step} was not finite, so its update was skipped.")
            return metrics | {"skipped_updates": skipped} | run.take_speed()

    def log(self, metrics: Mapping[str, Any], episodes: Iterable[Episode] = ()) -> None:
        """Adds a line with these numbers and `step` to metrics.jsonl, TensorBoard and the report.

        `episodes` are kept in `rollouts/`, with the `reward`, `rewards`, `advantage` and `extra` that you have set.
        """
        with self._working() as run:
            kept = checks.checked_episodes(episodes, run.actor.model.folder, run.max_tokens)
            lines = [checks.plain_line(episode, run.step) for episode in kept]
            run.log(checks.checked_metrics(metrics, run.step), lines)

    def save(self) -> None:
        """Returns once the checkpoint is written."""
        with self._working() as run:
            _require_no_gradient(run, "save")
            run.save()

    def export(self) -> Path:
        """Saves, writes the model to `export/` in the run folder, and gives that path."""
        with self._working() as run:
            _require_no_gradient(run, "export")
            run.export()
            return run.folder.export if run.folder.is_remote else Path(run.folder.export)

    def close(self) -> None:
        """Frees the folder, the devices' memory and any servers, as the program's end does. It saves nothing."""
        if self._is_open():
            _close(self._path)

    def _is_open(self) -> bool:
        if self._path not in _open:
            return False
        _, owner = _open[self._path]
        return owner() is self

    def _open_run(self) -> Run:
        if not self._is_open():
            raise UserError("This Policy is closed, by `close` or by a later Policy on its folder. Use a new one.")
        run, _ = _open[self._path]
        return run

    @contextlib.contextmanager
    def _working(self) -> Iterator[Run]:
        with explaining_storage_failures(), explaining_out_of_memory(FOR_POLICY):
            yield self._open_run()


def _abandoned() -> list[str]:
    """The folders of open policies to which nothing refers any more."""
    return [path for path, (_, policy) in _open.items() if policy() is None]


def _close(path: str) -> None:
    if path in _open:
        run, _ = _open.pop(path)
        atexit.unregister(run.close)
        run.close()
        del run
        gc.collect()  # Programs and their owners refer to each other, and hold the weights.


def _require_room(prompts: list[Prompt], max_new_tokens: int | None, max_tokens: int) -> None:
    for index, prompt in enumerate(prompts):
        if len(prompt.ids) + (max_new_tokens or 1) > max_tokens:
            rest = f"max_new_tokens={max_new_tokens}" if max_new_tokens else "a completion"
            raise UserError(f"prompts[{index}] has {len(prompt.ids)} tokens. With {rest}, that is over {max_tokens=}.")


def _require_no_gradient(run: Run, call: str) -> None:
    checks.require_same_on_hosts(call)
    if run.actor.has_gradient:
        raise UserError(
            f"A checkpoint cannot hold the gradient that has been added up. Call `optim_step`, then `{call}`."
        )


def _batch_of(run: Run, given: Any, call: str, option: Any) -> EpisodeBatch:
    episodes = hosts.on_each(lambda: checks.checked_episodes(given, run.actor.model.folder, run.max_tokens))
    branches = [branch for episode in episodes for branch in episode.all_branches]
    tokens = [(each["prompt_ids"], each["completion_ids"], each["completion_mask"]) for each in branches]
    checks.require_same_on_hosts(call, option, tokens)
    # The group size is the largest at which every group has a single prompt.
    repeats = [len(list(same)) for _, same in itertools.groupby(episodes, lambda episode: episode.prompt_ids)]
    return EpisodeBatch(episodes, math.gcd(*repeats) or 1, run.actor.shape)


def _read_logprobs(run: Run, batch: EpisodeBatch, initial: bool) -> np.ndarray:
    if not initial:
        compile_now(run.actor.declare_logprobs().programs)
        return run.actor.logprobs(batch)
    if not run.reference.weights:
        run.reference.load(run.settings.seed)
    compile_now(run.initial.programs)
    return run.initial.logprobs(batch)
