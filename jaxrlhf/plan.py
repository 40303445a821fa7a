"""Compiles a run for a TPU slice that is not attached, and says whether it fits."""

import json
import os
import sys
from collections.abc import Sequence
from typing import TYPE_CHECKING

from jaxrlhf import cli
from jaxrlhf.errors import DoesNotFit
from jaxrlhf.runtime.tpus import WITHOUT_A_TPU, parse_slice

if TYPE_CHECKING:
    from jaxrlhf.planning.memory import Plan


def main(argv: Sequence[str]) -> None:
    parser = cli.make_parser("plan", __doc__)
    parser.add_argument("--topology", required=True, help="a v4, v5e, v5p or v6e slice, such as v5e-16")
    parser.add_argument("--json", action="store_true", help="print the result as one JSON object")
    os.environ.update(WITHOUT_A_TPU, JAX_PLATFORMS="cpu")
    arguments, settings = cli.parse_with_config(parser, argv)
    parse_slice(arguments.topology)

    from jaxrlhf.planning.memory import absent_devices, describe_stage, make_plan
    from jaxrlhf.runtime.context import Context

    context = Context.on_devices(settings.mesh, settings.microbatch_tokens, absent_devices(arguments.topology))
    plan = make_plan(describe_stage(settings, context), context.device_bytes)
    result = {
        "topology": arguments.topology,
        "mesh": dict(context.mesh.shape),
        "fits": plan.fits,
        "peak_bytes_per_chip": plan.peak,
        "limit_bytes_per_chip": plan.limit,
        "resident": plan.resident,
        "phases": plan.phases,
        "advice": plan.advice,
    }
    print(json.dumps(result) if arguments.json else _table(plan, arguments.topology))
    if not plan.fits:
        raise DoesNotFit(plan.advice)


def _table(plan: "Plan", topology: str) -> str:
    def section(title: str, sizes: dict[str, int]) -> list[str]:
        return [title, *(f"  {name:28}{size / 2**30:8.2f}" for name, size in sizes.items()), ""] if sizes else []

    need = f"{'' if plan.phases else 'at least '}{plan.peak / 2**30:.2f} of {plan.limit / 2**30:.2f} GiB a chip"
    lines = section("Always resident, GiB a chip", plan.resident) + section("In all, while each runs", plan.phases)
    return "\n".join([*lines, f"It {'fits' if plan.fits else 'does not fit'} {topology}: {need}."])


if __name__ == "__main__":
    sys.exit(cli.run_command(main))
