"""vLLM imports torchvision for Qwen3.5, even for text alone, and PyPI's does not load beside its CPU build."""

import sys
from unittest.mock import MagicMock

__version__ = "0.28.0"
for name in ("transforms", "transforms.v2", "transforms.v2.functional", "transforms.functional", "io"):
    sys.modules[f"torchvision.{name}"] = MagicMock()
