"""The compiler cannot see into a kernel. So each call stands in a scope whose name tells `plan` what it costs."""

from contextlib import AbstractContextManager

import jax

# What a cost is counted by:
PER_CALL = "call"
PER_KEY = "fused_keys"  # Each key that a query visits on average.
PER_PAGE = "pages"  # Each page that a task reads on average.

COST_PATTERN = r"cost_per_([a-z_]+)_(\d+)_flops_(\d+)_bytes"


def costing(unit: str, flops: float, bytes_moved: float) -> AbstractContextManager[None]:
    return jax.named_scope(f"cost_per_{unit}_{flops:.0f}_flops_{bytes_moved:.0f}_bytes")
