"""Runs jaxrlhf on a Cloud TPU slice, through preemptions, and releases the slice at the end."""

import argparse
import dataclasses
import re
import shlex
import signal
import sys
import tempfile
from collections.abc import Sequence
from pathlib import Path

from tpu_scripts import bundle, workers
from tpu_scripts.cloud import Slice, choose_hardware, must_hide_agent
from tpu_scripts.messages import LaunchError, UsageError, say
from tpu_scripts.supervisor import Limits, Supervisor, release

_LIMITS_HELP = {
    "max_restarts": "resume after this many interruptions at most",
    "poll_seconds": "time between two looks at the slice",
    "grace_seconds": "after a worker stops, wait this long for signs of a preemption",
    "retry_seconds": "repeat a failing gcloud call for this long",
    "silence_seconds": "give up on a run that logs nothing for this long",
}


def launch(tpu: Slice, options: argparse.Namespace) -> int:
    """Request a slice, run the config on it and release it. The same command again attaches or resumes."""
    hardware = choose_hardware(options.accelerator, options.runtime_version, options.create_flag)
    arguments = list(options.overrides)
    if options.allow_changes:
        arguments.append("--allow-changes")
    job = bundle.describe_job(options.config, options.run_dir, arguments, options.env)
    limits = Limits(**{name: getattr(options, name) for name in _LIMITS_HELP})
    with tempfile.TemporaryDirectory() as folder:
        archive = Path(folder, workers.ARCHIVE)
        bundle.pack(job, archive)
        say(f"Each worker gets the checkout and {job.folder} ({archive.stat().st_size / 1e6:.1f} MB packed).")
        say(f"Variables: {', '.join(job.environment) or 'none'}.")
        say(f"Command: python -m jaxrlhf.train {bundle.hide_tokens(shlex.join(job.arguments), job)}")
        supervisor = Supervisor(tpu, hardware, job, archive, limits, options.keep)
        if tpu.dry_run:
            supervisor.rehearse()
            return 0
        return supervisor.run()


def status(tpu: Slice, options: argparse.Namespace) -> int:
    """Show the state of the slice, and of the run on each worker."""
    request = tpu.request()
    if not tpu.dry_run:
        state = f"{request.state} ({request.accelerator})" if request else "does not exist"
        print(f"{tpu.id}: {state}")
    if tpu.dry_run or (request and request.state == "ACTIVE"):
        for report in workers.reports(tpu):
            print(report)
    return 0


def logs(tpu: Slice, options: argparse.Namespace) -> int:
    """Show the end of each worker's log."""
    reports = workers.reports(tpu) if not tpu.dry_run else [workers.Report("HOST", "running", "-", options.lines)]
    skipped = {report.host: max(0, report.log_lines - options.lines) for report in reports}
    print(bundle.hide_tokens(workers.read_logs(tpu, reports, skipped)), end="")
    return 0


def delete(tpu: Slice, options: argparse.Namespace) -> int:
    """Release the slice now. The run folder stays, with its last checkpoint."""
    if tpu.dry_run:
        tpu.delete()
    elif tpu.request():
        release(tpu, Limits())
    else:
        # An error, since with a mistyped name or zone the real slice is still billed.
        raise UsageError(f"There is no {tpu.id} in {tpu.project}, {tpu.zone}. Nothing was deleted.")
    return 0


def _make_parser() -> argparse.ArgumentParser:
    parser = argparse.ArgumentParser("python -m tpu_scripts", description=__doc__)
    commands = parser.add_subparsers(required=True)
    for command in (launch, status, logs, delete):
        sub = commands.add_parser(
            command.__name__, help=command.__doc__, description=command.__doc__, allow_abbrev=False
        )
        sub.set_defaults(command=command)
        sub.add_argument("name", help="your name for the slice, which Google Cloud shows as jaxrlhf-NAME")
        sub.add_argument("--project", required=True)
        sub.add_argument("--zone", required=True)
        sub.add_argument("--dry-run", action="store_true", help="print the gcloud calls and make none")
        if command is launch:
            _add_launch_options(sub)
        if command is logs:
            sub.add_argument("--lines", type=int, default=50, help="for each worker (default: %(default)s)")
    return parser


def _add_launch_options(parser: argparse.ArgumentParser) -> None:
    parser.epilog = "Override any config field as --config.steps=10."
    add = parser.add_argument
    add("--accelerator", required=True, help="such as v4-32, v5e-64, v5p-16 or v6e-8")
    add("--config", required=True, metavar="FILE", help="a config file, or a shipped config's name")
    add("--run-dir", required=True, metavar="gs://BUCKET/FOLDER")
    add("--allow-changes", action="store_true", help="resume although settings, data or models have changed")
    add("--env", action="append", default=[], metavar="NAME", help="also pass this variable to the workers")
    add("--keep", action="store_true", help="do not release the slice at the end")
    add("--runtime-version", help="the TPU image (default: chosen by generation)")
    add("--create-flag", action="append", default=[], metavar="FLAG", help="for `queued-resources create`")
    capacity = parser.add_mutually_exclusive_group()
    for flag in ("--spot", "--reserved"):
        capacity.add_argument(flag, dest="create_flag", action="append_const", const=flag, help="instead of on demand")
    for name, default in dataclasses.asdict(Limits()).items():
        kind = int if name == "max_restarts" else float
        meaning = f"{_LIMITS_HELP[name]} (default: {default})"
        add(f"--{name.replace('_', '-')}", type=kind, default=default, metavar="N", help=meaning)


def _parse(argv: Sequence[str]) -> argparse.Namespace:
    parser = _make_parser()
    overrides = [word for word in argv if word.startswith("--config.") and "=" in word]
    options = parser.parse_args([word for word in argv if word not in overrides])
    options.overrides = overrides
    if not re.fullmatch("[a-z0-9-]{0,39}[a-z0-9]", options.name):
        parser.error("the name takes up to 40 lower-case letters, digits and hyphens, and cannot end in a hyphen")
    for name in _LIMITS_HELP:
        if getattr(options, name, 0) < 0:
            parser.error(f"--{name.replace('_', '-')} cannot be negative")
    return options


def main(argv: Sequence[str]) -> int:
    options = _parse(argv)
    # Like Ctrl-C, so that the user hears of a slice that is left and the archive with the tokens is removed.
    for number in (signal.SIGTERM, signal.SIGHUP):
        if signal.getsignal(number) != signal.SIG_IGN:  # As under nohup.
            signal.signal(number, signal.default_int_handler)
    try:
        without_agent = options.command is not delete and not options.dry_run and must_hide_agent()
        tpu = Slice(options.name, options.project, options.zone, options.dry_run, without_agent)
        return options.command(tpu, options)
    except (LaunchError, OSError) as error:
        say(f"Error: {error}")
        return error.status if isinstance(error, LaunchError) else 1
    except KeyboardInterrupt:
        say("The launcher has stopped. A run that has started goes on.")
        return 130


if __name__ == "__main__":
    sys.exit(main(sys.argv[1:]))
