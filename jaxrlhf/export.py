"""Writes a Hugging Face folder from one of a run's checkpoints, on any machine."""

import os
import sys
from collections.abc import Sequence
from pathlib import Path
from typing import Literal

from jaxrlhf import cli
from jaxrlhf.config.checks import checked
from jaxrlhf.runtime.storage_failures import explaining_storage_failures


def export(
    run: str | os.PathLike[str],
    out: str | os.PathLike[str],
    *,
    step: int | Literal["best"] | None = None,
    dtype: Literal["float32", "bfloat16", "float16"] = "float32",
    role: Literal["actor", "critic"] = "actor",
    adapter: bool = False,
    base: str | os.PathLike[str] | None = None,
    trust_remote_code: bool = False,
) -> Path:
    """As the command, with its flags as keywords. Gives the folder."""
    from jaxrlhf.commands.export import export_checkpoint
    from jaxrlhf.storage.run_folder import is_in_bucket, open_folder

    base_path = os.fspath(base) if base else None
    dtype = checked(dtype, Literal["float32", "bfloat16", "float16"], "dtype")
    trust_remote_code = checked(trust_remote_code, bool, "trust_remote_code")
    with explaining_storage_failures():
        export_checkpoint(
            os.fspath(run),
            os.fspath(out),
            step=step,
            role=role,
            dtype=dtype,
            as_adapter=adapter,
            base_path=base_path,
            trust_remote_code=trust_remote_code,
        )
    folder = open_folder(out)
    return folder if is_in_bucket(folder) else Path(folder)


def step(text: str) -> int | str:
    return text if text == "best" else int(text)


def main(argv: Sequence[str]) -> None:
    parser = cli.make_parser("export", __doc__)
    parser.add_argument("--run", required=True, metavar="DIR", help="the run folder")
    parser.add_argument("--out", required=True, metavar="DIR", help="a new or empty folder")
    parser.add_argument("--step", type=step, help='a saved step, or "best" (default: the latest)')
    parser.add_argument("--dtype", choices=["float32", "bfloat16", "float16"], default="float32")
    parser.add_argument("--role", choices=["actor", "critic"], default="actor", help="actor: the stage's main model")
    parser.add_argument("--adapter", action="store_true", help="write LoRA as a PEFT adapter, not merged")
    parser.add_argument("--base", metavar="PATH", help="where a LoRA run's base model is, if it has moved")
    parser.add_argument("--trust-remote-code", action="store_true", help="allow the tokenizer's own code")
    arguments = parser.parse_args(argv)

    from jaxrlhf.commands.export import export_checkpoint

    exported = export_checkpoint(
        arguments.run,
        arguments.out,
        step=arguments.step,
        role=arguments.role,
        dtype=arguments.dtype,
        as_adapter=arguments.adapter,
        base_path=arguments.base,
        trust_remote_code=arguments.trust_remote_code,
    )
    print(f"Step {exported} is in {arguments.out}")


if __name__ == "__main__":
    sys.exit(cli.run_command(main))
