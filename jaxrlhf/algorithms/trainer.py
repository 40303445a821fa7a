"""What the training loop asks of a trainer."""

import abc
import contextlib
import dataclasses
from collections.abc import Callable, Sequence
from typing import Any

import numpy as np

from jaxrlhf import config
from jaxrlhf.core.train_state import TrainState
from jaxrlhf.data.labels import are_told_apart
from jaxrlhf.data.stage_data import StageData
from jaxrlhf.hf.pretrained import Pretrained
from jaxrlhf.runtime.programs import Program

Metrics = dict[str, float]
DataChoices = dict[str, Any] | None  # Those with which a stored run began, or None for a new run.


@dataclasses.dataclass(frozen=True)
class Outcome:
    metrics: Metrics
    samples: list[dict[str, Any]] = dataclasses.field(default_factory=list)  # Lines for the run folder.


class Trainer(abc.ABC):
    """Making a trainer checks its config, data and models, and describes its programs. It loads no weights.

    A step depends only on its number, the train states and `counters`. A checkpoint holds just those.
    """

    steps: int
    data: StageData
    train_states: dict[str, TrainState]  # "actor" is the one that is exported.
    frozen_models: list[Pretrained]
    programs: list[Program]
    counters: dict[str, Any]
    stop_ids: Sequence[int] = ()
    sampling: config.Rollout | None = None

    @property
    def models(self) -> list[Pretrained]:
        return [train_state.model for train_state in self.train_states.values()] + self.frozen_models

    def fingerprints(self) -> dict[str, str]:
        """The fingerprints of all models and data that the stage reads, under the names that messages use."""
        found = {model.role: model.inventory.fingerprint() for model in self.models}
        judges = [model for model in self.frozen_models if model.role.startswith("reward ")]
        found |= {f"tokenizer of the {model.role}": model.folder.tokenizer.lasting_fingerprint() for model in judges}
        held_out = "".join(dataset.fingerprint for dataset in self.data.held_out)
        return found | {"data": self.data.fingerprint, "eval_data": held_out}

    def chosen_settings(self) -> dict[str, Any]:
        """By path, the values in effect for settings that a config may leave open."""
        rates = {state.model.role: state.optimizer.learning_rate for state in self.train_states.values()}
        return {"steps": self.steps} | {f"{role}.optimizer.learning_rate": rate for role, rate in rates.items()}

    @abc.abstractmethod
    def require_able_to_stop(self) -> None:
        """Refuses a new run whose loaded model could never learn to end its turns."""

    def running(self) -> contextlib.AbstractContextManager[None]:
        """A context for what the steps need outside this process, such as servers and workers."""
        return contextlib.nullcontext()

    @abc.abstractmethod
    def step(self, step: int) -> Outcome:
        """Trains on the batch of a step, counted from 1."""

    @abc.abstractmethod
    def evaluate(self, step: int) -> Outcome:
        """Measures the model after so many steps on the held-out data. The metrics' names lack their `eval/`."""


def mean(values: Any) -> float:
    """The mean of what is not NaN, or NaN if nothing is."""
    values = np.asarray(values, float)
    return float(np.nanmean(values)) if (~np.isnan(values)).any() else np.nan


def mean_with_error(name: str, values: np.ndarray) -> Metrics:
    known = values[~np.isnan(values)]
    error = known.std(ddof=1) / np.sqrt(len(known)) if len(known) > 1 else np.nan
    return {name: mean(known), f"{name}_stderr": float(error)}


def averaged(updates: list[Metrics]) -> Metrics:
    """The mean over a step's updates."""
    names = dict.fromkeys(name for update in updates for name in update)
    return {name: float(np.mean([update[name] for update in updates if name in update])) for name in names}


def with_each_source(
    sources: Sequence[config.Source], labels: Sequence[str], summarize: Callable[[np.ndarray], Metrics]
) -> Metrics:
    """The metrics of all held-out rows, and of each source's. `summarize` takes a mask over rows with these labels."""
    metrics = summarize(np.ones(len(labels), bool))
    if are_told_apart(sources):
        for label in dict.fromkeys(labels):
            own = summarize(np.array(labels) == label)
            metrics |= {f"{label}/{name}": value for name, value in own.items()}
    return metrics
