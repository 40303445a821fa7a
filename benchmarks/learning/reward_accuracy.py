"""Held-out accuracy of a reward model, beside "the shorter response wins" and TRL's RewardTrainer on the same split.

It needs the `test` extra. Both trainers get the same token ids, batch size, rate, schedule and one epoch.
"""

import argparse
from collections.abc import Sequence
from pathlib import Path

import datasets
import numpy as np
import torch
import transformers
import trl

import jaxrlhf
from benchmarks.common import Figures, mean_with_error
from benchmarks.learning.shipped import held_out
from jaxrlhf import config
from jaxrlhf.data.examples import Pair
from jaxrlhf.data.stage_data import load_stage_data
from jaxrlhf.hf.folder import open_model

MODEL = "distilbert/distilgpt2"
RATE = 5e-5
BATCH = 16


def add_arguments(parser: argparse.ArgumentParser) -> None:
    parser.add_argument("--data", type=Path, required=True, help="a copy of hh-rlhf's harmless-base test split")


def accuracy(gaps: Sequence[float]) -> Figures:
    """A tie counts as half right."""
    return mean_with_error((np.sign(gaps) + 1) / 2)


def trl_gaps(train: list[Pair], test: list[Pair], tokenizer_folder: Path, out: Path) -> list[float]:
    transformers.set_seed(0)
    tokenizer = transformers.AutoTokenizer.from_pretrained(tokenizer_folder)
    model = transformers.AutoModelForSequenceClassification.from_pretrained(
        MODEL, num_labels=1, pad_token_id=tokenizer.pad_token_id
    )
    rows = [{"chosen_ids": pair.chosen.ids.tolist(), "rejected_ids": pair.rejected.ids.tolist()} for pair in train]
    options = trl.RewardConfig(
        str(out),
        learning_rate=RATE,
        per_device_train_batch_size=BATCH,
        num_train_epochs=1,
        bf16=False,
        use_cpu=True,
        gradient_checkpointing=False,
        save_strategy="no",
        report_to="none",
    )
    trl.RewardTrainer(
        model, options, train_dataset=datasets.Dataset.from_list(rows), processing_class=tokenizer
    ).train()
    model.eval()

    def score(ids: np.ndarray) -> float:
        with torch.no_grad():
            return model(torch.tensor([ids.tolist()])).logits.item()

    return [score(pair.chosen.ids) - score(pair.rejected.ids) for pair in test]


def measure(case: str, options: argparse.Namespace, folder: Path) -> Figures:
    settings = config.RewardTraining(
        str(folder / "jaxrlhf"),
        model=config.Model(MODEL, optimizer=config.Optimizer(RATE, schedule="linear")),
        data=[config.Source(str(options.data))],
        batch_size=BATCH,
        max_tokens=96,
        eval_fraction=0.35,
    )
    model = open_model(settings.model)
    data = load_stage_data(settings, model.tokenizer, model.vocab_size)
    train = list(data.train[0])
    test = list(data.held_out[0])
    export = jaxrlhf.run(settings)
    return {
        "train_pairs": len(train),
        "held_out_pairs": len(test),
        "shorter": accuracy([len(pair.rejected.ids) - len(pair.chosen.ids) for pair in test]),
        "jaxrlhf": held_out(settings.run_dir)["after"]["accuracy"],
        "trl": accuracy(trl_gaps(train, test, export, folder / "trl")),
        "trl_version": trl.__version__,
    }
