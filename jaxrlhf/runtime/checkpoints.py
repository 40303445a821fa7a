"""Asynchronous, atomic Orbax checkpoints. Each holds a tree of arrays and a JSON object of counters."""

from collections.abc import Sequence
from typing import Any

import jax
import numpy as np
import orbax.checkpoint as ocp
import tensorstore
from etils import epath
from flax import traverse_util

from jaxrlhf.errors import RunError, UserError
from jaxrlhf.log import mute_orbax

mute_orbax("read_only=True", "is read only")

# Stacked matrices are stored in small chunks, cut between layers first, so that an export can read one layer alone.
_CHUNKS = ocp.SaveArgs(chunk_byte_size=4 << 20, shard_axes=(0,))


class _LatestAndBest:
    """An Orbax preservation policy."""

    def __init__(self, latest: int) -> None:
        self.latest = latest
        self.best_step: int | None = None

    def should_preserve(self, checkpoints: Sequence[Any], *, context: Any) -> list[bool]:
        kept = {*sorted(checkpoint.step for checkpoint in checkpoints)[-self.latest :], self.best_step}
        return [checkpoint.step in kept for checkpoint in checkpoints]


class Checkpoints:
    """With `keep=None`, it only reads. An old checkpoint is deleted only once a newer one is complete."""

    def __init__(self, folder: epath.Path, keep: int | None = None) -> None:
        self._policy = _LatestAndBest(keep or 1)
        if keep is None:
            options = ocp.CheckpointManagerOptions(read_only=True, create=False)
        else:
            options = ocp.CheckpointManagerOptions(preservation_policy=self._policy, cleanup_tmp_directories=True)
        self._manager = ocp.CheckpointManager(folder, options=options)

    def __enter__(self) -> "Checkpoints":
        return self

    def __exit__(self, *_: object) -> None:
        self._manager.close()

    @staticmethod
    def latest_step(folder: epath.Path) -> int:
        """The last complete step, or 0. One host may ask alone."""
        return max(ocp.utils.checkpoint_steps(folder), default=0) if folder.exists() else 0

    def steps(self) -> list[int]:
        return sorted(self._manager.all_steps())

    def save(self, step: int, arrays: dict[str, Any], counters: dict[str, Any]) -> None:
        """Returns once the arrays are copied to the host. Writing goes on in the background."""
        self.wait()
        self._policy.best_step = counters.get("best_step")
        chunks = jax.tree.map(lambda array: _CHUNKS if array.ndim > 2 else ocp.SaveArgs(), arrays)
        items = ocp.args.Composite(
            arrays=ocp.args.PyTreeSave(arrays, chunks), counters=ocp.args.JsonSave(dict(counters))
        )
        self._manager.save(step, args=items, force=True)

    def wait(self) -> None:
        self._manager.wait_until_finished()

    def restore_counters(self, step: int) -> dict[str, Any]:
        return self._manager.restore(step, args=ocp.args.Composite(counters=ocp.args.JsonRestore())).counters

    @staticmethod
    def require_shapes(folder: epath.Path, step: int, shapes: dict[str, Any]) -> None:
        """One host may ask alone."""
        metadata = ocp.PyTreeCheckpointHandler().metadata(folder / str(step) / "arrays")
        stored = traverse_util.flatten_dict(metadata.tree, sep="/")
        wanted = traverse_util.flatten_dict(shapes, sep="/")
        for name in sorted({*stored, *wanted}):
            was, now = (tuple(side[name].shape) if name in side else "absent" for side in (stored, wanted))
            if was != now:
                raise UserError(f"The checkpoint does not fit this config: {name} is {was} there, and {now} here.")

    def restore_arrays(self, step: int, shapes: dict[str, Any]) -> dict[str, Any]:
        """Reads the part of the tree that `shapes` describes into its shardings, whatever mesh saved it."""
        wanted = jax.tree.map(lambda leaf: ocp.ArrayRestoreArgs(sharding=leaf.sharding, dtype=leaf.dtype), shapes)
        item = ocp.args.PyTreeRestore(shapes, restore_args=wanted, partial_restore=True)
        return self._manager.restore(step, args=ocp.args.Composite(arrays=item)).arrays

    def read_array(self, step: int, keys: Sequence[str], index: int | None = None) -> np.ndarray:
        """The array under `keys`, or `array[index]`. Orbax reads only whole arrays, so this asks its storage."""
        folder = self._manager.directory / str(step) / "arrays"
        base: dict[str, str] = {"driver": "file", "path": f"{folder}/"}
        if str(folder).startswith("gs://"):
            bucket, _, path = str(folder).removeprefix("gs://").partition("/")
            base = {"driver": "gcs", "bucket": bucket, "path": f"{path}/"}
        store = {"driver": "ocdbt", "base": base, "path": ".".join(keys)}
        try:
            # By default, a chunk that has been deleted would read as zeros.
            array = tensorstore.open({"driver": "zarr", "kvstore": store, "fill_missing_data_reads": False}).result()
            return (array if index is None else array[index]).read().result()
        except ValueError as error:
            raise RunError(
                f"Cannot read {keys[-1]} from {folder.parent}. The checkpoint is damaged, out of reach, or has just "
                "been deleted by a run that is still going."
            ) from error
