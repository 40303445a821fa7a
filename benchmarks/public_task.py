"""GRPO on reasoning-gym's `chain_sum`, here and in TRL, with the same model, rows, settings and number of samples.

    python benchmarks/public_task.py OUT_FOLDER [SEED ...]

It needs the `test` extra and `reasoning-gym`. Transformers evaluates every model, so neither trainer grades itself.
"""

import functools
import json
import re
import sys
from pathlib import Path
from typing import Any

import datasets
import numpy as np
import reasoning_gym
import torch
import transformers
import trl

import jaxrlhf
from jaxrlhf import config

MODEL, SYSTEM = "HuggingFaceTB/SmolLM2-135M-Instruct", "Be brief."
STEPS, PROMPTS, SAMPLES, NEW_TOKENS, RATE, KL = 24, 4, 8, 20, 1e-5, 0.02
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


def evaluate(path: str | Path, rows: list[Row]) -> dict[str, list[float]]:
    """Whether each row is answered right: by one sample at temperature 1, and by the likeliest tokens."""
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
    start, answers = inputs["input_ids"].shape[1], [row["answer"] for row in rows]
    texts = {way: tokenizer.batch_decode(ids[:, start:], skip_special_tokens=True) for way, ids in found.items()}
    return {way: list(map(is_right, said, answers)) for way, said in texts.items()}


def percent(values: np.ndarray) -> str:
    return f"{100 * values.mean():.1f} ± {100 * values.std(ddof=1) / len(values) ** 0.5:.1f}"


def main(out: Path, seeds: list[int]) -> None:
    train, held_out = split()
    out.mkdir(parents=True, exist_ok=True)

    def result(name: str, make_model: Any) -> dict[str, list[float]]:
        if not (file := out / f"{name}.json").exists():
            file.write_text(json.dumps(evaluate(make_model(out / name), held_out)))
        return json.loads(file.read_text())

    results = {"start": result("start", lambda _: MODEL)}
    for seed in seeds:
        for tool, trainer in (("jaxrlhf", train_ours), ("trl", train_trl)):
            results[f"{tool}-{seed}"] = result(f"{tool}-{seed}", functools.partial(trainer, train, seed))
    for way in ("sampled", "greedy"):
        for name, right in results.items():
            print(f"{way}, {name}: {percent(np.array(right[way]))}")
        for tool in ("jaxrlhf", "trl") if len(seeds) > 1 else ():
            by_seed = np.array([np.mean(results[f"{tool}-{seed}"][way]) for seed in seeds])
            print(f"{way}, {tool}, over seeds: {percent(by_seed)}")


if __name__ == "__main__":
    main(Path(sys.argv[1]), list(map(int, sys.argv[2:])) or [0, 1, 2])
