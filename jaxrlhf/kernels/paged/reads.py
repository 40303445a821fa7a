"""What a paged kernel takes and gives.

A pool is [pages, kv_heads, page, width]. A token's key is its first head_dim features, and its value the last head_dim.
So the width is 2 x head_dim, or head_dim for a latent that is both.

A task is a list of pages and some rows of queries, which read those pages together. A row here is one query head of one
token. Its result follows from its own query, span and keys, to the last bit: neither the other rows and tasks nor the
pages' places in the pool change it.
"""

from typing import Any, NamedTuple

import jax
import jax.numpy as jnp

from jaxrlhf.kernels.softmax import HIDDEN

PAGED_ATTENTION = "paged_attention"  # The kernels' name in profiles and in compiled programs.


class Reads(NamedTuple):
    """A span counts tokens along its task's pages. A row with an empty span sees nothing."""

    pages: Any  # [tasks, pages of the longest sequence]
    starts: Any  # [tasks, rows]
    ends: Any

    def page_range(self, page: int) -> tuple[Any, Any]:
        """For each task, the first page that any row sees, and the one after the last. It takes NumPy's arrays too."""
        xp = self.ends.__array_namespace__()
        sees = self.starts < self.ends
        end = -(-xp.where(sees, self.ends, 0).max(-1) // page)
        return xp.where(sees, self.starts // page, end[..., None]).min(-1), end


class Partials(NamedTuple):
    """Attention over separate parts of the keys. Where a part has none, its output may be anything."""

    outputs: jax.Array  # [parts, ..., head_dim]
    log_totals: jax.Array  # [parts, ...]: the log-sum-exp of the scores, or `HIDDEN`.


def merged(partials: list[Partials], sinks: jax.Array | None = None) -> jax.Array:
    """Attention over all the keys. A sink is one more score, whose value is 0."""
    outputs = [output for each in partials for output in each.outputs]
    log_totals = [log_total[..., None] for each in partials for log_total in each.log_totals]
    peak = jnp.stack(log_totals).max(0)
    weights = [jnp.exp(log_total - peak) for log_total in log_totals]
    terms = [jnp.where(log > HIDDEN, w * out, 0) for log, w, out in zip(log_totals, weights, outputs, strict=True)]
    sink_weight = 0 if sinks is None else jnp.exp(sinks[..., None] - peak)
    return (sum(terms[1:], terms[0]) / sum(weights, sink_weight)).astype(outputs[0].dtype)
