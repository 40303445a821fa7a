"""How much of a run's gain in held-out reward is only a change in the length of its completions.

    python benchmarks/length_effect.py RUN_DIR

It compares the first evaluation with the last, prompt by prompt. The part that length explains is what the first
evaluation's completions would gain if they had the last one's lengths: mean rewards within ranges of length, weighted
by how many completions each range has before and after. Standard errors come from resampling the prompts.
"""

import json
import sys
from pathlib import Path

import numpy as np

RANGES, RESAMPLES = 5, 2000


def read(file: Path) -> np.ndarray:
    """[prompts, 2]: reward and length."""
    lines = map(json.loads, file.read_text().split("\n")[:-1])
    return np.array([(line["reward"], len(line["completion_ids"])) for line in lines], float)


def figures(before: np.ndarray, after: np.ndarray) -> dict[str, float]:
    edges = np.unique(np.quantile(before[:, 1], np.arange(1, RANGES) / RANGES, method="lower"))
    edges = edges[edges > before[:, 1].min()]  # So that no range is empty.
    was, now = (np.digitize(side[:, 1], edges) for side in (before, after))
    typical = np.array([before[was == index, 0].mean() for index in range(len(edges) + 1)])
    gain, by_length = after[:, 0].mean() - before[:, 0].mean(), typical[now].mean() - before[:, 0].mean()
    return {
        "Change in reward": gain,
        "Change in length": after[:, 1].mean() - before[:, 1].mean(),
        "Change in reward that length explains": by_length,
        "Change in reward at equal length": gain - by_length,
        "Correlation of reward and length, before": np.corrcoef(before.T)[0, 1],
    }


def main(run: Path) -> None:
    first, *_, last = sorted((run / "evaluations").glob("step_*.jsonl"))
    before, after = read(first), read(last)
    resamples = np.random.default_rng(0).integers(len(before), size=(RESAMPLES, len(before)))
    resampled = [figures(before[rows], after[rows]) for rows in resamples]
    print(f"{len(before)} prompts")
    for name, value in figures(before, after).items():
        print(f"{name}: {value:+.3f} ± {np.std([found[name] for found in resampled]):.3f}")


if __name__ == "__main__":
    main(Path(sys.argv[1]))
