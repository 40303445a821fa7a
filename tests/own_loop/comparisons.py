"""PyTorch's side of the tests of `Policy`."""

import optax
import safetensors.numpy
import torch

from jaxrlhf import config
from tests.stages.plain_torch import policy_of

PLAIN_DESCENT = config.Optimizer(1.0, algorithm=optax.sgd, max_grad_norm=None)


def gradient_between(before, after):
    """Of a step of `PLAIN_DESCENT`."""
    old, new = (safetensors.numpy.load_file(f"{folder}/model.safetensors") for folder in (before, after))
    return {name: old[name] - new[name] for name in new}


def torch_gradient(model, loss):
    loss.backward()
    return {name: parameter.grad.numpy() for name, parameter in model.named_parameters()}


def torch_logprobs(model, episode, temperature=1.0):
    logprobs, _ = policy_of(model, episode.prompt_ids, episode.completion_ids, temperature)
    return logprobs * torch.tensor(episode.completion_mask)
