"""Runs a config's held-out evaluation alone, and prints its metrics as JSON."""

import json
import math
import os
import sys
from collections.abc import Sequence

from jaxrlhf import cli, config


def evaluate(
    stage: config.Stage, *, model: str | os.PathLike[str] | None = None, out: str | os.PathLike[str] | None = None
) -> dict[str, float]:
    """The `eval/` metrics of the stage's model. It neither reads nor writes the run folder.

    `model` is measured in that one's place, and against the same reference. `out` gets the samples, as JSON Lines.
    """
    from jaxrlhf.commands.evaluation import evaluate_stage

    model_path = None if model is None else os.fspath(model)
    out_path = None if out is None else os.fspath(out)
    return evaluate_stage(stage, model_path, out_path)


def main(argv: Sequence[str]) -> None:
    parser = cli.make_parser("evaluate", __doc__)
    parser.add_argument(
        "--model", metavar="PATH", help="a model to measure in place of the config's, such as an export or RUN_DIR:best"
    )
    parser.add_argument("--out", metavar="FILE", help="write an online stage's samples here, as JSON Lines")
    cli.add_cluster_arguments(parser)
    arguments, settings = cli.parse_with_config(parser, argv)

    from jaxrlhf.commands.cluster import in_cluster

    with in_cluster(arguments):
        metrics = evaluate(settings, model=arguments.model, out=arguments.out)
    print(json.dumps({name: value if math.isfinite(value) else None for name, value in metrics.items()}, indent=2))


if __name__ == "__main__":
    sys.exit(cli.run_command(main))
