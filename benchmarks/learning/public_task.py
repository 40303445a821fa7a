"""GRPO on reasoning-gym's `chain_sum`, here and in TRL, with the same model, rows, settings and number of samples.

It needs the `test` extra and `reasoning-gym`. Transformers evaluates every model, so neither trainer grades itself.
A case is the untrained model, or a seed.
"""

import argparse
import functools
import re
from pathlib import Path
from typing import Any

import datasets
import reasoning_gym
import torch
import transformers
import trl

import jaxrlhf
from benchmarks.common import Figures
from jaxrlhf import config

CASES = ["start", "0", "1", "2"]
MODEL = "HuggingFaceTB/SmolLM2-135M-Instruct"
SYSTEM = "Be brief."
STEPS = 24
PROMPTS = 4
SAMPLES = 8
NEW_TOKENS = 20
RATE = 1e-5
KL = 0.02
HELD_OUT = 300
TASK = reasoning_gym.create_dataset("chain_sum", size=1000, seed=0, max_terms=2, min_digits=2, max_digits=2)

Row = dict[str, Any]


def split() -> tuple[list[Row], list[Row]]:
    """Rows to train on, as many as a run takes, and held-out ones. No question is in both."""
    answers = {entry["question"]: entry["answer"] for entry in TASK}
    rows = [
        {"prompt": [{"role": "system", "content": SYSTEM}, {"role": "user", "content": question}], "answer": answer}
        for question, answer in answers.items()
    ]
    return rows[HELD_OUT : HELD_OUT + STEPS * PROMPTS], rows[:HELD_OUT]


def is_right(text: str, answer: str) -> float:
    """The task's own verdict on the last number, without its partial credit."""
    numbers = re.findall(r"-?\d+(?:\.\d+)?", text)
    return float(bool(numbers) and TASK.score_answer(numbers[-1], {"answer": answer}) == 1)


def accuracy(completions: list[list[Row]], answer: list[str], **_: object) -> list[float]:
    return [is_right(turns[0]["content"], right) for turns, right in zip(completions, answer, strict=True)]


def train_ours(rows: list[Row], seed: int, out: Path) -> Path:
    settings = config.GRPO(
        str(out),
        steps=STEPS,
        seed=seed,
        actor=config.Model(MODEL, optimizer=config.Optimizer(RATE)),
        data=rows,
        rewards=[accuracy],
        rollout=config.Rollout(PROMPTS, samples_per_prompt=SAMPLES, max_new_tokens=NEW_TOKENS),
        kl=config.KL(KL, unbiased=True),
    )
    return jaxrlhf.run(settings)


def train_trl(rows: list[Row], seed: int, out: Path) -> Path:
    arguments = trl.GRPOConfig(
        str(out),
        max_steps=STEPS,
        seed=seed,
        learning_rate=RATE,
        lr_scheduler_type="constant",
        per_device_train_batch_size=SAMPLES,
        gradient_accumulation_steps=PROMPTS,
        num_generations=SAMPLES,
        max_completion_length=NEW_TOKENS,
        beta=KL,
        model_init_kwargs={"dtype": "float32"},
        bf16=False,
        gradient_checkpointing=False,
        logging_steps=1,
        save_strategy="no",
        report_to="none",
    )
    trainer = trl.GRPOTrainer(MODEL, accuracy, arguments, datasets.Dataset.from_list(rows))
    trainer.train()
    trainer.save_model()
    return out


def evaluate(path: str | Path, rows: list[Row]) -> dict[str, float]:
    """The share of rows that is answered right: by one sample at temperature 1, and by the likeliest tokens."""
    tokenizer = transformers.AutoTokenizer.from_pretrained(MODEL, padding_side="left")
    model = transformers.AutoModelForCausalLM.from_pretrained(path, dtype=torch.float32)
    options = {"add_generation_prompt": True, "padding": True, "return_tensors": "pt", "return_dict": True}
    inputs = tokenizer.apply_chat_template([row["prompt"] for row in rows], **options)
    generate = functools.partial(model.generate, **inputs, max_new_tokens=NEW_TOKENS, use_cache=True)
    transformers.set_seed(0)
    found = {
        "sampled": generate(do_sample=True, temperature=1.0, top_k=0, top_p=1.0),
        "greedy": generate(do_sample=False),
    }
    start = inputs["input_ids"].shape[1]
    answers = [row["answer"] for row in rows]
    texts = {way: tokenizer.batch_decode(ids[:, start:], skip_special_tokens=True) for way, ids in found.items()}
    return {way: sum(map(is_right, said, answers)) / len(rows) for way, said in texts.items()}


def measure(case: str, options: argparse.Namespace, folder: Path) -> Figures:
    train, held_out = split()
    if case == "start":
        return evaluate(MODEL, held_out)
    return {
        "jaxrlhf": evaluate(train_ours(train, int(case), folder / "jaxrlhf"), held_out),
        "trl": evaluate(train_trl(train, int(case), folder / "trl"), held_out),
        "trl_version": trl.__version__,
    }
