"""Every family against Transformers on PyTorch."""

import json

import numpy as np
import pytest
import safetensors.numpy
import torch
import transformers

from jaxrlhf import config
from jaxrlhf.batching.lengths import Lengths
from jaxrlhf.batching.sequences import TokenSequence
from jaxrlhf.rewards.classifier import ClassifierScorer
from jaxrlhf.rollout.engine import complete, seeded_requests
from jaxrlhf.rollout.jax.sampler import Sampler
from jaxrlhf.runtime.context import Context
from tests.harness import forward, load, our_logits, torch_logits, write_export
from tests.tiny import DECODERS, ENCODERS, VOCAB, as_internlm2, load_torch

pytestmark = pytest.mark.usefixtures("few_devices")
SEQUENCES = [np.random.default_rng(length).integers(4, VOCAB, length).tolist() for length in (23, 1, 9)]


def greedy_replies(model, context, prompts, tokens):
    rollout = config.Rollout(max_new_tokens=tokens)
    longest = max(map(len, prompts))
    sampler = Sampler(model, rollout, [], context, samples=len(prompts), prompts=Lengths(longest, longest, longest, 0))
    return complete(sampler, seeded_requests(prompts, 0, 0))


def check_greedy_decoding(model, context, theirs, prompts, tokens):
    for prompt, reply in zip(prompts, greedy_replies(model, context, prompts, tokens), strict=True):
        logits = torch.tensor(torch_logits(theirs, prompt + reply.ids)[len(prompt) - 1 : -1])
        assert reply.ids == logits.argmax(-1).tolist()
        np.testing.assert_allclose(reply.logprobs, logits.log_softmax(-1).max(-1).values, atol=1e-4)


@pytest.mark.parametrize("name", DECODERS)
def test_logits_and_cached_decoding(zoo, name):
    model, context = load(zoo(name))
    theirs = load_torch(zoo(name))
    np.testing.assert_allclose(our_logits(model, SEQUENCES[:1])[0], torch_logits(theirs, SEQUENCES[0]), atol=1e-4)
    check_greedy_decoding(model, context, theirs, SEQUENCES, 7)


@pytest.mark.parametrize("name", DECODERS | ENCODERS)
def test_scores(zoo, name):
    folder = zoo(name, "score", num_labels=3) if name in ENCODERS else zoo(name, "score")
    model, context = load(folder, "linear")
    queries = [TokenSequence.reading(ids, 0 if name in ENCODERS else len(ids) - 1) for ids in SEQUENCES]
    ours = forward(model, context, queries, lambda model, batch: {"scores": model.scores(batch)})["scores"][:, 0]
    theirs = load_torch(folder, "score")
    np.testing.assert_allclose(ours, [torch_logits(theirs, ids) for ids in SEQUENCES], atol=1e-4)


@pytest.mark.hub
@pytest.mark.parametrize(
    "name",
    [
        "HuggingFaceTB/SmolLM2-135M-Instruct",
        "distilbert/distilgpt2",
        pytest.param("ibm-granite/granite-4.0-350m", marks=pytest.mark.slow),
    ],
)
def test_real_decoders(name):
    model, context = load(name)
    theirs = transformers.AutoModelForCausalLM.from_pretrained(name, dtype=torch.float32)
    prompts = [model.folder.tokenizer.encode(text) for text in ("The capital of France is", "Once upon a time, a")]
    # distilgpt2's logits reach 100, where float32 itself resolves only 1e-5.
    np.testing.assert_allclose(
        our_logits(model, prompts[:1])[0], torch_logits(theirs, prompts[0]), atol=1e-4, rtol=1e-5
    )
    check_greedy_decoding(model, context, theirs, prompts, 12)


@pytest.mark.hub
def test_real_sentiment_classifier():
    name = "distilbert/distilbert-base-uncased-finetuned-sst-2-english"
    texts = ["A fine film.", "It was long, and in parts a little dull, but I liked some of it", "Well."]
    scorer = ClassifierScorer("test", config.RewardModel(name, label="POSITIVE"), Context.on_devices(None, 64), 32)
    scorer.model.load()
    batch = transformers.AutoTokenizer.from_pretrained(name)(texts, padding=True, return_tensors="pt")
    expected = load_torch(name, "score")(**batch).logits.softmax(-1)[:, 1].detach()
    np.testing.assert_allclose(scorer.score_items(texts), expected, atol=1e-4)


def test_internlm2_is_llama_with_grouped_projections_and_its_model_code_is_never_run(zoo, tmp_path):
    llama, folder = load_torch(zoo()), tmp_path / "m"
    code = {"AutoConfig": "trap.Config", "AutoModelForCausalLM": "trap.Model"}
    arrays = as_internlm2(zoo(), folder, auto_map=code)
    (folder / "trap.py").write_text("raise SystemExit('Model code was run.')\n")
    for trust in (False, True):
        model, context = load(str(folder), trust_remote_code=trust)
    np.testing.assert_allclose(our_logits(model, SEQUENCES[:1])[0], torch_logits(llama, SEQUENCES[0]), atol=1e-4)
    check_greedy_decoding(model, context, llama, SEQUENCES, 4)

    out = write_export(model, tmp_path)
    np.testing.assert_equal(safetensors.numpy.load_file(out / "model.safetensors"), arrays)
    assert json.loads((out / "config.json").read_text())["auto_map"] == code and (out / "trap.py").exists()
