"""Held-out language-model loss after the quick start, with and without a pretraining loss.

    python benchmarks/pretraining_mix.py GSM8K_TRAIN GSM8K_TEST OUT_FOLDER

The text is GSM8K's questions. Transformers measures the loss on the exports, so it needs the `test` extra.
"""

import dataclasses
import itertools
import json
import sys
from pathlib import Path

import numpy as np
import torch
import transformers

import jaxrlhf
from jaxrlhf import config
from jaxrlhf.config.loading import load_config
from jaxrlhf.data.sources import Reader

STEPS, HELD_OUT = 10, 64


def questions(path: str) -> config.Source:
    return config.Source(path, map_fn=lambda row: {"text": row["question"]})


def losses(folder: str | Path, texts: list[str]) -> np.ndarray:
    model = transformers.AutoModelForCausalLM.from_pretrained(folder)
    tokenizer = transformers.AutoTokenizer.from_pretrained(folder)
    with torch.no_grad():
        sequences = [tokenizer(text, return_tensors="pt").input_ids for text in texts]
        return np.array([model(ids, labels=ids).loss.item() for ids in sequences])


def main(train: str, test: str, out: Path) -> None:
    texts = [row.prompt[0]["content"] for _, row in itertools.islice(Reader(questions(test)).rows(), HELD_OUT)]
    settings = dataclasses.replace(load_config("ppo"), steps=STEPS)
    before = losses(settings.actor.path, texts)
    print(f"At the start: {before.mean():.3f}")
    for name, pretrain in (("without", None), ("with", config.Pretrain([questions(train)], weight=0.5, batch_size=4))):
        export = jaxrlhf.run(dataclasses.replace(settings, run_dir=str(out / name), pretrain=pretrain))
        change = losses(export, texts) - before
        rewards = [json.loads(line)["reward/mean"] for line in (out / name / "metrics.jsonl").read_text().splitlines()]
        error = change.std(ddof=1) / HELD_OUT**0.5
        print(f"{name} pretraining: loss {change.mean():+.3f} ± {error:.3f}, reward {np.mean(rewards[-3:]):.2f}")


if __name__ == "__main__":
    main(sys.argv[1], sys.argv[2], Path(sys.argv[3]))
