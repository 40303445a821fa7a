"""Times the preparation of prompts, and a second start that finds them in the cache.

    python benchmarks/data.py --rows 100000 1000000

Each start is a process of its own, so that its peak memory is its own.
"""

import argparse
import json
import os
import random
import resource
import subprocess
import sys
import tempfile
import time
from pathlib import Path

WORDS = "the a of and to in river market teacher explain why how many cost garden bridge winter letter write short"


def write_prompts(path: Path, rows: int) -> None:
    """Distinct prompts of 5 to 30 words, each with one more column."""
    generator, vocabulary = random.Random(0), WORDS.split()
    with path.open("w") as file:
        for index in range(rows):
            words = " ".join(generator.choices(vocabulary, k=generator.randint(5, 30)))
            print(json.dumps({"prompt": f"Task {index}: {words}?", "answer": str(index)}), file=file)


def start(path: str, tokenizer_name: str) -> dict[str, float]:
    """What a run does before its first step: prepares the prompts and takes a batch."""
    from jaxrlhf import config
    from jaxrlhf.data.order import Stream
    from jaxrlhf.data.prepare import Recipe, prepare
    from jaxrlhf.data.tokenizer import Tokenizer

    tokenizer = Tokenizer.load(tokenizer_name)
    memory_before, wall, cpu = peak_mebibytes(), time.perf_counter(), time.process_time()
    dataset, _ = prepare(Recipe(config.Source(path), tokenizer, "prompts", 512, len(tokenizer.hf)))
    Stream([config.Source(path)], [dataset], seed=0, mixing="batch").take(0, 1024)
    return {
        "wall_s": round(time.perf_counter() - wall, 2),
        "cpu_s": round(time.process_time() - cpu, 2),
        "peak_mib": peak_mebibytes(),
        "peak_mib_before": memory_before,
        "mean_tokens": round(float(dataset.lengths.mean()), 1),
    }


def peak_mebibytes() -> int:
    return resource.getrusage(resource.RUSAGE_SELF).ru_maxrss // (2**20 if sys.platform == "darwin" else 2**10)


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__.splitlines()[0])
    parser.add_argument("--rows", type=int, nargs="+", default=[100_000, 1_000_000])
    parser.add_argument("--tokenizer", default="HuggingFaceTB/SmolLM2-135M-Instruct")
    parser.add_argument("--start", metavar="FILE", help=argparse.SUPPRESS)
    arguments = parser.parse_args()
    if arguments.start:
        print(json.dumps(start(arguments.start, arguments.tokenizer)))
        return
    for rows in arguments.rows:
        with tempfile.TemporaryDirectory() as folder:
            path, cache = Path(folder, "prompts.jsonl"), Path(folder, "cache")
            write_prompts(path, rows)
            command = [sys.executable, __file__, "--start", str(path), "--tokenizer", arguments.tokenizer]
            environment = os.environ | {"JAXRLHF_CACHE": str(cache), "TOKENIZERS_PARALLELISM": "false"}
            for name in ("first", "second"):
                figures = json.loads(subprocess.check_output(command, env=environment))
                cache_mib = sum(file.stat().st_size for file in cache.rglob("*")) // 2**20
                print(json.dumps({"rows": rows, "start": name, **figures, "cache_mib": cache_mib}), flush=True)


if __name__ == "__main__":
    main()
