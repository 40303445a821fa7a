"""The work that a step needs, counted alike for every tool: linear layers only, no padding, a shared prompt once."""

import itertools
import operator
from dataclasses import dataclass

from benchmarks.comparison.job import Job

Sample = tuple[list[int], int]  # A prompt, and its completion's length with the stop token.
_WITH_GRADIENT = 3  # A backward pass costs two forward ones.


@dataclass(frozen=True)
class Sizes:
    layers: int  # Weights in the layers' matrices.
    head: int  # Weights in the output head.
    cache: int  # Keys and values that a token leaves behind.

    def forward(self, tokens: int, targets: int = 0) -> float:
        return 2.0 * (tokens * self.layers + targets * self.head)


@dataclass(frozen=True)
class Work:
    tokens: int  # Real tokens, with a prompt once for each completion.
    flops: float
    update_flops: float
    decode_values: float = 0  # The weights and cached values that decoding must read.


def online_work(job: Job, samples: list[Sample]) -> Work:
    sizes, replies = Sizes(**job.sizes), sum(length for _, length in samples)
    prompts = sum(len(prompt) for prompt, _ in samples)
    inputs = prompts // job.group_size + replies - len(samples)  # A completion's last token is never an input.
    language, scalar = sizes.forward(inputs, replies), sizes.forward(inputs)
    update = _WITH_GRADIENT * (language + scalar * (job.kind == "ppo"))
    sampling_and_reference, reward = 2 * language, scalar * (job.reward_model is not None)
    weights = max(length for _, length in samples) * (sizes.layers + sizes.head)
    cached = sizes.cache * sum(length * (len(prompt) + (length - 1) / 2) for prompt, length in samples)
    return Work(prompts + replies, sampling_and_reference + reward + update, update, weights + cached)


def offline_work(job: Job, batch: list[dict[str, list[int]]]) -> Work:
    tokens = shared = targets = 0
    for example in batch:
        if job.kind == "sft":
            tokens += len(example["input_ids"])
            targets += sum(label >= 0 for label in example["labels"])
        else:
            sides = [example["chosen_ids"], example["rejected_ids"]]
            tokens += sum(map(len, sides))
            shared += sum(itertools.takewhile(bool, map(operator.eq, *sides)))
    flops = _WITH_GRADIENT * Sizes(**job.sizes).forward(tokens - shared, targets)
    return Work(tokens, flops, flops)
