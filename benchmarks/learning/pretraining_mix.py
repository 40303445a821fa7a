"""Held-out language-model loss after the quick start, with and without a pretraining loss.

The text is GSM8K's questions. Transformers measures the loss on the exports, so it needs the `test` extra.
"""

import argparse
import dataclasses
from pathlib import Path

import numpy as np
import torch
import transformers

import jaxrlhf
from benchmarks.common import Figures, mean_with_error, read_rows
from jaxrlhf import config
from jaxrlhf.config.loading import load_config

STEPS = 10
HELD_OUT = 64


def add_arguments(parser: argparse.ArgumentParser) -> None:
    meaning = "GSM8K's splits, in JSON Lines"
    parser.add_argument("--gsm8k", type=Path, nargs=2, required=True, metavar=("TRAIN", "TEST"), help=meaning)


def losses(folder: str | Path, texts: list[str]) -> np.ndarray:
    model = transformers.AutoModelForCausalLM.from_pretrained(folder)
    tokenizer = transformers.AutoTokenizer.from_pretrained(folder)
    with torch.no_grad():
        sequences = [tokenizer(text, return_tensors="pt").input_ids for text in texts]
        return np.array([model(ids, labels=ids).loss.item() for ids in sequences])


def measure(case: str, options: argparse.Namespace, folder: Path) -> Figures:
    train, test = options.gsm8k
    questions = config.Source(str(train), map_fn=lambda row: {"text": row["question"]})
    texts = [row["question"] for row in read_rows(test)[:HELD_OUT]]
    settings = dataclasses.replace(load_config("ppo"), steps=STEPS)
    before = losses(settings.actor.path, texts)
    figures: Figures = {"initial_loss": before.mean()}
    for name, pretrain in (("without", None), ("with", config.Pretrain([questions], weight=0.5, batch_size=4))):
        export = jaxrlhf.run(dataclasses.replace(settings, run_dir=str(folder / name), pretrain=pretrain))
        rewards = [line["reward/mean"] for line in jaxrlhf.read_metrics(folder / name)]
        change = mean_with_error(losses(export, texts) - before)
        figures[name] = {"loss_change": change, "last_rewards": np.mean(rewards[-3:])}
    return figures
