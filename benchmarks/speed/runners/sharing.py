"""Counts a forward pass's FLOPs from the packed batches, with and without prompt sharing. It times nothing."""

import dataclasses

import numpy as np

from benchmarks.speed.flops import Sizes
from benchmarks.speed.job import Job
from benchmarks.speed.recorder import Recorder, save_figures
from benchmarks.speed.settings import to_config
from jaxrlhf.batching.packing import consecutive, pack
from jaxrlhf.batching.sequences import TokenSequence
from jaxrlhf.runtime.context import Context
from jaxrlhf.training.loop import make_trainer


def run(job: Job, recorder: Recorder) -> None:
    context = Context.on_devices(microbatch_tokens=job.microbatch_tokens)
    shape, sizes = make_trainer(to_config(job, 1), context).shape, Sizes(**job.sizes)  # The very shape that trains.
    pairs = job.kind == "reward"
    queries = _pair_queries(job) if pairs else _group_queries(job)
    figures = {}
    for name, group in (("shared", 2 if pairs else job.group_size), ("apart", 1)):
        own = dataclasses.replace(shape, shares_prefixes=name == "shared")
        packed = pack(queries, consecutive(len(queries), group), own, together=pairs)
        flops = sizes.forward(packed.token_count, 0 if pairs else packed.target_count)
        figures[name] = {"tokens": packed.token_count, "flops": flops}
    save_figures(job, figures)


def _pair_queries(job: Job) -> list[TokenSequence]:
    return [TokenSequence.reading(ids, len(ids) - 1) for pair in job.batches[0] for ids in pair.values()]


def _group_queries(job: Job) -> list[TokenSequence]:
    """Completions of full length that differ from their first token on: the least that sharing saves."""
    queries = []
    for prompt in job.prompts()[0]:
        for first in range(job.group_size):
            reply = first + np.arange(job.new_tokens)
            queries.append(TokenSequence(np.r_[prompt, reply[:-1]], np.arange(len(reply)) + len(prompt) - 1, reply))
    return queries
