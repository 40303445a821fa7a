"""Compiles a run for GPUs or a TPU slice that is not attached, and says whether it fits and what a step costs."""

import json
import os
import subprocess
import sys
import tempfile
from collections.abc import Sequence
from pathlib import Path
from typing import Any

from jaxrlhf import cli, config
from jaxrlhf.commands.planning.machines import parse_topology
from jaxrlhf.errors import DoesNotFit, RunError, UserError
from jaxrlhf.runtime.attached import WITHOUT_A_TPU
from jaxrlhf.runtime.chips import GPUS, TPUS

_PICKLED_CONFIG = """\
import pathlib, pickle
def get_config():
    return pickle.loads(pathlib.Path(__file__).with_suffix(".pickle").read_bytes())
"""


def plan(stage: config.Stage, topology: str) -> dict[str, Any]:
    """What `--json` prints. It runs in a process of its own, so that this one keeps its accelerators."""
    import cloudpickle

    parse_topology(topology)
    with tempfile.TemporaryDirectory() as scratch:
        file = Path(scratch, "stage.py")
        file.with_suffix(".pickle").write_bytes(cloudpickle.dumps(stage))
        file.write_text(_PICKLED_CONFIG)
        line = [sys.executable, "-m", "jaxrlhf.plan", "--json", "--topology", topology, "--config", str(file)]
        variables = os.environ | {"PYTHONPATH": os.pathsep.join(map(str, sys.path))}
        result = subprocess.run(line, capture_output=True, text=True, env=variables, check=False)
    if not result.stdout.strip():
        message = result.stderr.rpartition("Error: ")[2].strip()
        if result.returncode == 2:
            raise UserError(message)
        raise RunError(message)
    return json.loads(result.stdout)


def main(argv: Sequence[str]) -> None:
    parser = cli.make_parser("plan", __doc__)
    kinds = ", ".join([*GPUS, *TPUS])
    meaning = f"a kind ({kinds}) and a count, such as h100-8 or v5e-16; without a count, the smallest that fits"
    parser.add_argument("--topology", required=True, help=meaning)
    parser.add_argument("--json", action="store_true", help="print the result as one JSON object")
    os.environ.update(WITHOUT_A_TPU, JAX_PLATFORMS="cpu")
    arguments, settings = cli.parse_with_config(parser, argv)
    machines = parse_topology(arguments.topology)

    from jaxrlhf.commands.planning.plans import make_plan
    from jaxrlhf.commands.planning.summary import as_json, as_text

    plan = make_plan(settings, machines)
    if arguments.json:
        result = as_json(plan)
        if len(machines) == 1:
            result["topology"] = arguments.topology  # As the user spelled it.
        print(json.dumps(result))
    else:
        print(as_text(plan))
    if not plan.fits:
        raise DoesNotFit(plan.advice)


if __name__ == "__main__":
    sys.exit(cli.run_command(main))
