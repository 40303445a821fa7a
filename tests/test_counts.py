"""How much of a realistic step's work is in vain, counted from the host's real scheduling and packing."""

import pytest
import transformers

from benchmarks.counted import counts
from jaxrlhf import read_metrics
from jaxrlhf.config.loading import load_config
from jaxrlhf.runtime.platform import CPU, TPU
from tests.harness import command


@pytest.mark.parametrize("name", ["a", pytest.param("c", marks=pytest.mark.slow)])
@pytest.mark.slow
def test_decoding_reads_little_more_than_what_is_filled_and_long_attention_little_more_than_it_needs(name):
    found = counts.rehearsed(name)
    assert 1 < found["cache read / filled"] <= 1.25 and found["microbatch fill"] >= 0.85
    if name == "c":
        assert all(1 < found[f"{kernel} done / needed"] <= 1.3 for kernel in ("splash", "hopper", "cudnn", "plain"))
    else:
        assert 1 < found["hopper done / needed"] <= 1.6 and 1 < found["splash done / needed"] <= 1.85


@pytest.mark.slow
def test_extra_prompts_keep_the_slots_busy():
    assert counts.rehearsed("a", 128)["slots busy"] >= 0.85


@pytest.mark.parametrize(("platform", "shards"), [(CPU, 1), (TPU, 1), (TPU, 4), (TPU, 8)])
def test_short_completions_fill_their_microbatches(platform, shards):
    assert counts.fill_with_short_completions(platform, shards) >= 0.85


def narrow(name, auto, folder, **sizes):
    """The real model's tokenizer and architecture, which decide the programs, with next to no arithmetic."""
    auto.from_config(transformers.AutoConfig.from_pretrained(name, **sizes)).save_pretrained(folder)
    transformers.AutoTokenizer.from_pretrained(name).save_pretrained(folder)
    return str(folder)


@pytest.mark.slow
@pytest.mark.hub
def test_the_quick_start_compiles_few_programs(tmp_path):
    settings = load_config("ppo")
    actor = narrow(settings.actor.path, transformers.AutoModelForCausalLM, tmp_path / "actor", n_embd=12, n_layer=2)
    classifier = transformers.AutoModelForSequenceClassification
    judge = narrow(settings.rewards[0].path, classifier, tmp_path / "judge", dim=12, hidden_dim=12, n_layers=2)
    changes = ["steps=1", f"run_dir={tmp_path / 'run'}", f"actor.path={actor}", f"rewards[0].path={judge}"]
    done = command("train", "--config", "ppo", *(f"--config.{change}" for change in changes))
    assert done.returncode == 0, done.stderr
    assert 10 < read_metrics(tmp_path / "run")[0]["perf/compilations"] <= 20
