"""Takes a stage's steps by hand, without a run folder."""

import contextlib
from collections.abc import Iterator

from jaxrlhf import config
from jaxrlhf.algorithms.trainer import Trainer
from jaxrlhf.runtime.context import Context
from jaxrlhf.training.loop import make_trainer
from jaxrlhf.training.resuming import load_models


@contextlib.contextmanager
def started(settings: config.Stage, context: Context) -> Iterator[Trainer]:
    """A trainer whose models are loaded."""
    trainer = make_trainer(settings, context)
    load_models(trainer, settings.seed, {})
    with trainer.running():
        yield trainer
