"""Held-out accuracy of a reward model, beside "the shorter response wins" and TRL's RewardTrainer on the same split.

    python benchmarks/reward_accuracy.py PAIRS_FILE OUT_FOLDER

It needs the `test` extra and `trl`. Both trainers get the same token ids, batch size, rate, schedule and one epoch.
"""

import json
import sys
from collections.abc import Sequence
from pathlib import Path

import numpy as np

import jaxrlhf
from jaxrlhf import config
from jaxrlhf.data.examples import Pair
from jaxrlhf.data.stage_data import load_stage_data
from jaxrlhf.hf.folder import open_model

MODEL, RATE, BATCH = "distilbert/distilgpt2", 5e-5, 16


def show(name: str, gaps: Sequence[float]) -> None:
    right = (np.sign(gaps) + 1) / 2
    print(f"{name}: {right.mean():.3f} ± {right.std(ddof=1) / len(right) ** 0.5:.3f}", flush=True)


def trl_gaps(train: list[Pair], held_out: list[Pair], tokenizer_folder: Path, out: Path) -> list[float]:
    import datasets
    import torch
    import transformers
    import trl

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

    return [score(pair.chosen.ids) - score(pair.rejected.ids) for pair in held_out]


def main(pairs: str, out: Path) -> None:
    settings = config.RewardTraining(
        str(out / "jaxrlhf"),
        model=config.Model(MODEL, optimizer=config.Optimizer(RATE, schedule="linear")),
        data=[config.Source(pairs)],
        batch_size=BATCH,
        max_tokens=96,
        eval_fraction=0.35,
    )
    folder = open_model(settings.model)
    data = load_stage_data(settings, folder.tokenizer, folder.vocab_size)
    train, held_out = list(data.train[0]), list(data.held_out[0])
    print(f"{len(train)} pairs to train on, {len(held_out)} held out")
    show("The shorter response wins", [len(pair.rejected.ids) - len(pair.chosen.ids) for pair in held_out])
    export = jaxrlhf.run(settings)
    last = json.loads((out / "jaxrlhf/metrics.jsonl").read_text().splitlines()[-1])
    print(f"jaxrlhf: {last['eval/accuracy']:.3f} ± {last['eval/accuracy_stderr']:.3f}", flush=True)
    show("TRL", trl_gaps(train, held_out, export, out / "trl"))


if __name__ == "__main__":
    main(sys.argv[1], Path(sys.argv[2]))
