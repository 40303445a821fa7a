"""Takes a run's steps in this Python, which need not have PyTorch: `python -m tests.kernels.interpreted FILE`.

The file holds the pickled config, and is replaced with the results.
"""

import pickle
import sys
from pathlib import Path

from jaxrlhf.runtime import context
from tests.harness import run_ours
from tests.kernels import hopper_interpreter

if __name__ == "__main__":
    file = Path(sys.argv[1])
    settings = pickle.loads(file.read_bytes())
    if settings.actor.attention == "hopper":
        hopper_interpreter.install()
        context.platform_of = lambda _: hopper_interpreter.PLATFORM
    file.write_bytes(pickle.dumps(run_ours(settings)))
