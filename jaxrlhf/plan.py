"""Compiles a run for GPUs or a TPU slice that is not attached, and says whether it fits and what a step costs."""

import json
import os
import sys
from collections.abc import Sequence

from jaxrlhf import cli
from jaxrlhf.commands.planning.machines import parse_topology
from jaxrlhf.errors import DoesNotFit
from jaxrlhf.runtime.attached import WITHOUT_A_TPU
from jaxrlhf.runtime.chips import GPUS, TPUS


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
    named = {"topology": arguments.topology} if len(machines) == 1 else {}
    print(json.dumps(as_json(plan) | named) if arguments.json else as_text(plan))
    if not plan.fits:
        raise DoesNotFit(plan.advice)


if __name__ == "__main__":
    sys.exit(cli.run_command(main))
