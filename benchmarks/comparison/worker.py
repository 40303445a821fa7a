"""A job's own process: `python -m benchmarks.comparison.worker RUNNER JOB_FILE START_TIME`."""

import importlib
import sys
from pathlib import Path

from benchmarks.comparison.job import Job
from benchmarks.comparison.recorder import Recorder

if __name__ == "__main__":
    runner, file, started = sys.argv[1:]
    job = Job.load(Path(file))
    importlib.import_module(f"benchmarks.comparison.runners.{runner}").run(job, Recorder(job, float(started)))
