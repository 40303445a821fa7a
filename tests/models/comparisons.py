"""Comparisons of a model with Transformers on PyTorch."""

import dataclasses

import jax.numpy as jnp
import numpy as np
import safetensors.torch
import torch

from benchmarks.sampling import complete, seeded_requests
from jaxrlhf import config
from jaxrlhf.batching.lengths import Lengths
from jaxrlhf.batching.packing import consecutive, pack
from jaxrlhf.batching.sequences import TokenSequence
from jaxrlhf.batching.shapes import BatchShape
from jaxrlhf.core.language import language_loss
from jaxrlhf.engines.jax.sampler import Sampler
from jaxrlhf.hf.folder import open_model
from jaxrlhf.models.compute import Compute
from jaxrlhf.models.heads import Head
from jaxrlhf.models.network import Adapters, Network
from jaxrlhf.models.passes import GradientPass
from jaxrlhf.runtime.context import Context
from jaxrlhf.runtime.mesh import batch_shards
from tests.harness import distance, load, our_logits, torch_logits, write_export
from tests.stages.plain_torch import policy_of
from tests.tiny import VOCAB, edited_copy, load_torch

SEQUENCES = [np.random.default_rng(length).integers(4, VOCAB, length).tolist() for length in (23, 1, 9)]


def check_greedy_decoding(model, context, theirs, prompts, tokens, atol=1e-4):
    rollout, longest = config.Rollout(max_new_tokens=tokens, samples_per_prompt=2), max(map(len, prompts))
    sampler = Sampler(model, rollout, [], context, samples=len(prompts), prompts=Lengths(longest, longest, longest, 0))
    for prompt, reply in zip(prompts, complete(sampler, seeded_requests(sampler, prompts, 0, 0)), strict=True):
        logits = torch.tensor(torch_logits(theirs, prompt + reply.ids)[len(prompt) - 1 : -1])
        assert reply.ids == logits.argmax(-1).tolist()
        np.testing.assert_allclose(reply.logprobs, logits.log_softmax(-1).max(-1).values, atol=atol)


def branching_pairs():
    """Prompts that share a beginning, with completions that share theirs or begin another. They cross chunks."""
    random = np.random.default_rng(0)
    system = random.integers(4, VOCAB, 50).tolist()
    prompts = [system + random.integers(4, VOCAB, size).tolist() for size in (21, 1)] + [[7]]
    completions = [random.integers(4, VOCAB, size).tolist() for size in (14, 9, 1)]
    completions += [completions[0][:5] + completions[1][:3], completions[1][:4]]
    return [(prompt, completion) for prompt in prompts for completion in completions]


def gradients_of(model, context, pairs, tokens=240, **options):
    """Of the completions' summed loss. Also gives each completion's losses, and all that the pass gave."""
    shape = BatchShape(batch_shards(context.mesh), tokens)
    run = GradientPass("test", model.network, shape, language_loss, context.meter, ("weight",), **options)
    packed = pack([TokenSequence.completing(*pair) for pair in pairs], consecutive(len(pairs), 5), run.shape)
    gradients = {name: jnp.zeros_like(model.weights[name]) for name in model.network.trainable}
    found = run(model.weights, gradients, packed, weight=1.0)
    return gradients, np.split(found["loss"], np.cumsum([len(completion) for _, completion in pairs])[:-1]), found


def check_gradients(model, gradients, theirs, folder):
    """They are exported in place of the weights, so that Transformers itself brings them into its layout."""
    weights, model.weights = model.weights, gradients
    ours, model.weights = load_torch(write_export(model, folder)).state_dict(), weights
    expected = {name: x.grad.numpy() for name, x in theirs.named_parameters() if x.grad is not None}
    assert distance({name: ours[name].numpy() for name in expected}, expected) < 1e-4


def check_against_transformers(folder, tmp_path, **options):
    (model, context), theirs, pairs = load(folder, trained=True, **options), load_torch(folder), branching_pairs()
    np.testing.assert_allclose(our_logits(model, SEQUENCES[:1])[0], torch_logits(theirs, SEQUENCES[0]), atol=1e-4)
    check_greedy_decoding(model, context, theirs, [SEQUENCES[0], *SEQUENCES], 7)

    exported = load_torch(write_export(model, tmp_path / "weights"))
    assert type(exported) is type(theirs)
    torch.testing.assert_close(exported.state_dict(), theirs.state_dict(), atol=0, rtol=0)
    np.testing.assert_allclose(torch_logits(exported, SEQUENCES[0]), torch_logits(theirs, SEQUENCES[0]), atol=1e-5)

    gradients, losses, _ = gradients_of(model, context, pairs)
    for own, pair in zip(losses, pairs, strict=True):
        (expected := -policy_of(theirs, *pair)[0]).sum().backward()
        np.testing.assert_allclose(own, expected.detach(), atol=1e-4)
    check_gradients(model, gradients, theirs, tmp_path / "gradients")


def rewritten(folder, out, tensors, **settings):
    edited_copy(folder, out, **settings)
    copies = {name: tensor.clone(memory_format=torch.contiguous_format) for name, tensor in tensors.items()}
    safetensors.torch.save_file(copies, out / "model.safetensors", {"format": "pt"})
    return str(out)


def tensors_of(folder):
    return safetensors.torch.load_file(f"{folder}/model.safetensors")


def compile_gradient(zoo, shape, *, remat=False, dtype=jnp.float32, lora=False, quantize=None, **sizes):
    context = Context.on_devices()
    architecture = dataclasses.replace(open_model(config.Model(zoo())).architecture, **sizes)
    adapters = Adapters(4, 1.0, ("layers.attention.query", "layers.mlp.down")) if lora else None
    compute = Compute(context.mesh, context.platform, jnp.dtype(dtype), remat)
    network = Network(architecture, Head("language"), compute, trained=True, adapters=adapters, quantize=quantize)
    return network, GradientPass("test", network, shape, language_loss, context.meter, ("weight",)).program.compiled
