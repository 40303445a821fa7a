"""Takes a run's steps in this Python, which need not have PyTorch: `python -m tests.kernels.interpreted FILE`.

The file holds the pickled config, and is replaced with the results.
"""

import pickle
import sys
from pathlib import Path

from tests.harness import run_ours

if __name__ == "__main__":
    file = Path(sys.argv[1])
    file.write_bytes(pickle.dumps(run_ours(pickle.loads(file.read_bytes()))))
