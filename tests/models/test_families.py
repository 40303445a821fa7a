"""Every family against Transformers on PyTorch."""

import functools
import json

import numpy as np
import pytest
import safetensors.numpy
import torch
import transformers

from jaxrlhf import config
from jaxrlhf.batching.sequences import TokenSequence
from jaxrlhf.rewards.classifier import ClassifierScorer
from jaxrlhf.runtime.context import Context
from tests.harness import forward, load, our_logits, torch_logits, write_export
from tests.marks import EXHAUSTIVE, tiered
from tests.models.comparisons import SEQUENCES, check_against_transformers, check_greedy_decoding
from tests.tiny import DECODERS, ENCODERS, WRAPPERS, as_internlm2, load_torch

pytestmark = pytest.mark.usefixtures("few_devices")
REAL_EXPERTS = "ibm-granite/granite-3.1-1b-a400m-instruct"
_WITHOUT_CLASSIFIER = ("codegen", "wrapped_mistral3", "wrapped_qwen3_5_moe", "wrapped_qwen4_moe", "wrapped_gemma4")
_LONGEST = ("gemma4", "gemma4_moe", "qwen4", "wrapped_qwen4", "wrapped_qwen4_moe")


@pytest.mark.parametrize("name", tiered(DECODERS | WRAPPERS, quick=("llama3", "gemma2", "qwen3_5"), longest=_LONGEST))
def test_logits_gradients_cached_decoding_and_export(zoo, tmp_path, name):
    check_against_transformers(zoo(name), tmp_path)


@pytest.mark.parametrize(
    "name", tiered([x for x in DECODERS | WRAPPERS | ENCODERS if x not in _WITHOUT_CLASSIFIER], ("gpt2", *ENCODERS))
)
def test_scores(zoo, name):
    folder = zoo(name, "score", num_labels=3) if name in ENCODERS else zoo(name, "score")
    model, context = load(folder, "linear")
    queries = [TokenSequence.reading(ids, 0 if name in ENCODERS else len(ids) - 1) for ids in SEQUENCES]
    ours = forward(model, context, queries, lambda model, batch: {"scores": model.scores(batch)})["scores"]
    theirs = load_torch(folder, "score")
    np.testing.assert_allclose(ours, [torch_logits(theirs, ids) for ids in SEQUENCES], atol=1e-4)


@pytest.mark.hub
@pytest.mark.parametrize(
    "name",
    [
        pytest.param("HuggingFaceTB/SmolLM2-135M-Instruct", marks=EXHAUSTIVE),
        "distilbert/distilgpt2",
        pytest.param("ibm-granite/granite-4.0-350m", marks=EXHAUSTIVE),
        pytest.param(REAL_EXPERTS, marks=EXHAUSTIVE),  # It takes over 10 GB.
    ],
)
@pytest.mark.slow
def test_real_decoders(name):
    model, context = load(name)
    theirs = transformers.AutoModelForCausalLM.from_pretrained(name, dtype=torch.float32)
    prompts = [model.folder.tokenizer.encode(text) for text in ("The capital of France is", "Once upon a time, a")]
    # distilgpt2's logits reach 100, where float32 itself resolves only 1e-5.
    np.testing.assert_allclose(
        our_logits(model, prompts[:1])[0], torch_logits(theirs, prompts[0]), atol=1e-4, rtol=1e-5
    )
    check_greedy_decoding(model, context, theirs, prompts, 12)


@pytest.mark.slow
@pytest.mark.exhaustive
@pytest.mark.hub
def test_the_real_pythia_is_as_near_to_float64_as_pytorchs_float32():
    """Its logits are near 840, where float32 has steps of 6e-5, so PyTorch's own log-probabilities are off by 2e-4."""
    model, context = load(name := "EleutherAI/pythia-160m")
    load_as = functools.partial(transformers.AutoModelForCausalLM.from_pretrained, name)
    exact, rounded = load_as(dtype=torch.float64), load_as(dtype=torch.float32)
    ids = model.folder.tokenizer.encode("The capital of France is Paris. Once upon a time, a king lived there.")
    np.testing.assert_allclose(our_logits(model, [ids])[0], torch_logits(exact, ids), atol=1e-4, rtol=1e-5)
    best = [torch.tensor(torch_logits(each, ids)).log_softmax(-1).amax(-1) for each in (exact, rounded)]
    their_error = (best[0] - best[1]).abs().max().item()
    check_greedy_decoding(model, context, exact, [ids[:5], ids[7:13]], 12, atol=1e-4 + their_error)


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
