"""Times the preparation of prompts, and a second start that finds them in the cache. A case is a number of rows."""

import argparse
import json
import os
import random
import time
from pathlib import Path

from benchmarks.common import Figures, in_own_process
from benchmarks.machine import peak_resident_bytes
from jaxrlhf import config
from jaxrlhf.data.order import Stream
from jaxrlhf.data.prepare import Recipe, prepare
from jaxrlhf.data.tokenizer import Tokenizer

CASES = ["100000", "1000000"]
TOKENIZER = "HuggingFaceTB/SmolLM2-135M-Instruct"
WORDS = "the a of and to in river market teacher explain why how many cost garden bridge winter letter write short"


def write_prompts(path: Path, rows: int) -> None:
    """Distinct prompts of 5 to 30 words, each with one more column."""
    generator = random.Random(0)
    vocabulary = WORDS.split()
    with path.open("w") as file:
        for index in range(rows):
            words = " ".join(generator.choices(vocabulary, k=generator.randint(5, 30)))
            print(json.dumps({"prompt": f"Task {index}: {words}?", "answer": str(index)}), file=file)


def start(path: str) -> Figures:
    """What a run does before its first step: prepares the prompts and takes a batch."""
    tokenizer = Tokenizer.load(TOKENIZER)
    memory_before = peak_resident_bytes()
    began = time.perf_counter()
    dataset, _ = prepare(Recipe(config.Source(path), tokenizer, "prompts", 512, len(tokenizer.hf)))
    Stream([config.Source(path)], [dataset], seed=0, mixing="batch").take(0, 1024)
    return {"seconds": time.perf_counter() - began, "added_mib": (peak_resident_bytes() - memory_before) / 2**20}


def measure(case: str, options: argparse.Namespace, folder: Path) -> Figures:
    path = folder / "prompts.jsonl"
    write_prompts(path, int(case))
    os.environ.update(JAXRLHF_CACHE=str(folder / "cache"), TOKENIZERS_PARALLELISM="false")
    return {name: in_own_process(start, str(path)) for name in ("first", "second")}
