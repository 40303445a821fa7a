"""An agent's run repeats exactly only if no product rounds a row by its slot or by its neighbours."""

import dataclasses
from pathlib import Path

import numpy as np

from benchmarks import models
from benchmarks.common import Figures
from benchmarks.comparison import agent_task
from benchmarks.comparison.workloads import GPU_SHAPES, TINY
from benchmarks.gpu.outcomes import require
from benchmarks.sampling import complete, seeded_requests
from jaxrlhf import config
from jaxrlhf.batching.lengths import Lengths
from jaxrlhf.engines.jax.sampler import Sampler
from jaxrlhf.hf.folder import open_model
from jaxrlhf.hf.pretrained import Pretrained
from jaxrlhf.runtime.context import Context

_GROUP, _LONGEST, _NEW_TOKENS = 4, 150, 24


def same_samples(folder: Path, toy: bool) -> Figures:
    shape = TINY if toy else dataclasses.replace(GPU_SHAPES["gpu_1.5b"], layers=2, vocabulary=32_768)
    folder = folder / "exactness"
    folder.mkdir()
    options, context = config.Model(models.random_model(shape, folder), dtype="bfloat16"), Context.on_devices()
    model = Pretrained("actor", open_model(options), options, context)
    random = np.random.default_rng(0)
    prompts = [
        random.integers(shape.vocabulary, size=n).tolist() for n in random.integers(2, _LONGEST, 4 if toy else 48)
    ]
    rollout = config.Rollout(samples_per_prompt=_GROUP, max_new_tokens=_NEW_TOKENS, tools=[agent_task.locker_code])
    lengths = Lengths.of_array(np.array([len(prompt) for prompt in prompts]))
    sampler = Sampler(model, rollout, [], context, samples=len(prompts) * _GROUP, prompts=lengths)
    requests = seeded_requests(sampler, [prompt for prompt in prompts for _ in range(_GROUP)], 1.0, 0)
    model.load()
    with sampler.running():
        expected = dict(zip(requests, complete(sampler, requests), strict=True))
        figures = {"samples": len(requests)}
        for name, others in {"in reverse": requests[::-1], "without most others": requests[1::7]}.items():
            results = zip(others, complete(sampler, others), strict=True)
            figures[f"different {name}"] = count = sum(result != expected[request] for request, result in results)
            require(count == 0, f"Samples or their log-probabilities differ {name}.", figures)
    return figures
