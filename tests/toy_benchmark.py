"""A benchmark that takes no time, for the tests of the command."""

from benchmarks.common import Trial

CASES = ["first", "second", "broken"]


def add_arguments(parser):
    parser.add_argument("--data")
    parser.add_argument("--size", action=Trial, type=int, default=10, help="another size")


def measure(case, options, folder):
    if case == "broken":
        raise RuntimeError("It failed.")
    return {"size": options.size}
