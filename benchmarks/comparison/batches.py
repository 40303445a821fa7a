"""Works out the examples that jaxrlhf will take at each step, so that the peers can be given the very same."""

import dataclasses

import numpy as np

from benchmarks.comparison.job import Job
from benchmarks.comparison.settings import to_config
from jaxrlhf import config
from jaxrlhf.data.examples import Pair, Prompt, Tokens
from jaxrlhf.data.order import Epochs, Stream
from jaxrlhf.data.stage_data import load_stage_data
from jaxrlhf.hf.folder import open_model
from jaxrlhf.models.network import layer_parameters
from jaxrlhf.rollout.environments import Environments

_NO_LOSS = -100


def with_batches(job: Job) -> Job:
    folder = open_model(config.Model(job.model))
    settings = to_config(job, job.steps)
    tools = [Environments(settings.rollout).schemas] if job.workload == "agent" else []
    data = load_stage_data(settings, folder.tokenizer, folder.vocab_size, tools).train
    if job.new_tokens:
        stream = Stream(settings.data, data, seed=settings.seed, mixing="batch")
        batches = [stream.take(step * job.batch_size, job.batch_size) for step in range(job.steps)]
    else:
        epochs = Epochs(data, batch_size=job.batch_size, seed=settings.seed)
        batches = [epochs.batch(step) for step in range(job.steps)]
    a = folder.architecture
    sizes = {
        "layers": layer_parameters(a, active=True),
        "head": a.hidden_size * a.vocab_size,
        "cache": a.cached_features(),
    }
    rows = [[_as_row(example) for example in batch] for batch in batches]
    return dataclasses.replace(job, batches=rows, sizes=sizes, stop_ids=job.stop_ids or folder.stop_ids())


def _as_row(example: Prompt | Tokens | Pair) -> dict[str, list[int]]:
    if isinstance(example, Pair):
        return {"chosen_ids": example.chosen.ids.tolist(), "rejected_ids": example.rejected.ids.tolist()}
    if isinstance(example, Tokens):
        labels = np.where(example.loss_mask, example.ids, _NO_LOSS)
        return {"input_ids": example.ids.tolist(), "labels": labels.tolist()}
    return {"input_ids": list(example.ids)}
