"""Asynchronous, atomic Orbax checkpoints. Each holds a tree of arrays, and a JSON object of counters and checksums."""

import concurrent.futures
import contextlib
import itertools
import json
import shutil
from collections.abc import Sequence

import jax
import numpy as np
import orbax.checkpoint as ocp
import tensorstore
from etils import epath
from etils.epath.backend import fsspec_backend
from flax import traverse_util

from jaxrlhf.errors import UserError
from jaxrlhf.runtime import hosts
from jaxrlhf.runtime.host_memory import is_in_host_memory
from jaxrlhf.runtime.out_of_memory import allocating_for
from jaxrlhf.storage.checkpoint_folder import CheckpointFolder, Tree, checksum_of
from jaxrlhf.storage.checksums import checksums
from jaxrlhf.storage.run_folder import is_in_bucket, write_whole
from jaxrlhf.threads import in_background

# Stacked matrices are stored in small chunks, cut between layers first, so that an export can read one layer alone.
_CHUNKS = ocp.SaveArgs(chunk_byte_size=4 << 20, shard_axes=(0,))
# Orbax must have a limit, and its own of 20 minutes ends a large save to slow storage. JAX notices a lost host.
_SECONDS_TO_SAVE = 7 * 24 * 3600


def steps_to_keep(steps: Sequence[int], keep: int, every: int, best: int | None) -> set[int]:
    """Keeps the latest and the best. Of the others, it prefers multiples of `every` to timed saves and stops."""
    *earlier, latest = sorted(steps)
    ranked = sorted(earlier, key=lambda step: (step % every == 0, step), reverse=True)
    return {latest, *ranked[: keep - 1], *(step for step in earlier if step == best)}


class Checkpoints(CheckpointFolder):
    """An old checkpoint is deleted only once a newer one is complete. All hosts call `save` and `restore`."""

    _NOT_DAMAGE = (MemoryError, jax.errors.JaxRuntimeError)

    def __init__(self, folder: epath.Path, keep: int = 1, every: int = 1) -> None:
        super().__init__(folder)
        self._keep = keep
        self._every = every
        self._saving: concurrent.futures.Future | None = None
        self._described: dict[int, Tree] = {}

    def __enter__(self) -> "Checkpoints":
        return self

    def __exit__(self, *_: object) -> None:
        self.wait()

    def save(self, step: int, arrays: Tree, counters: Tree) -> None:
        """Returns once the arrays are copied to the host. Unless some are offloaded, it writes in the background."""
        self.wait()
        flat = traverse_util.flatten_dict(arrays, sep="/")
        described = {name: {"shape": array.shape, "checksums": checksums(array)} for name, array in flat.items()}
        record = json.loads(json.dumps(counters | {"arrays": described}))
        record["checksum"] = checksum_of(record)
        hosts.on_leader(self.remove_unfinished)
        if step in hosts.on_leader(self.steps):  # It was saved before its evaluation, which changes only counters.
            hosts.on_leader(lambda: write_whole(self._counters_file(step), json.dumps(record).encode()))
            hosts.on_leader(lambda: self._remove_old(counters.get("best_step")))
            return
        chunks = jax.tree.map(lambda array: _CHUNKS if array.ndim > 2 else ocp.SaveArgs(), arrays)
        items = ocp.args.Composite(arrays=ocp.args.PyTreeSave(arrays, chunks), counters=ocp.args.JsonSave(record))
        patience = ocp.options.AsyncOptions(timeout_secs=_SECONDS_TO_SAVE)
        writer = ocp.AsyncCheckpointer(ocp.CompositeCheckpointHandler(), async_options=patience)
        writer.save(self._folder / str(step), args=items)

        def finish() -> None:
            writer.close()
            if hosts.is_leader():
                self._remove_old(record.get("best_step"))

        self._saving = in_background(finish)
        if any(map(is_in_host_memory, flat.values())):  # They are read in place, and the next update overwrites them.
            self.wait()

    def wait(self) -> None:
        """Raises the error of a save that has failed, once."""
        saving = self._saving
        if saving:
            concurrent.futures.wait([saving])
            self._saving = None
            saving.result()

    def restore(self, step: int, shapes: Tree) -> tuple[Tree, Tree]:
        """The arrays that `shapes` describes, in its shardings whatever mesh saved them, and the counters."""
        record = hosts.on_leader(lambda: self._read_record(step))
        hosts.on_leader(lambda: self._require_shapes(step, record.get("arrays"), shapes))
        arrays = hosts.on_each(lambda: self.restore_arrays(step, shapes))
        flat = traverse_util.flatten_dict(arrays, sep="/")
        for name, saved in record.pop("arrays", {}).items():  # Version 0.1.0 stored no checksums.
            if checksums(flat[name]) != saved["checksums"]:
                raise self._damaged(step, f"{name} does not match its checksum")
        return arrays, record

    @allocating_for("state")
    def restore_arrays(self, step: int, shapes: Tree) -> Tree:
        """This host's part of the arrays, unchecked. It waits for no other host, as one may have found damage."""
        wanted = jax.tree.map(lambda leaf: ocp.ArrayRestoreArgs(sharding=leaf.sharding, dtype=leaf.dtype), shapes)
        item = ocp.args.PyTreeRestore(shapes, restore_args=wanted)
        with self._reading(step), contextlib.closing(ocp.PyTreeCheckpointHandler()) as handler:
            return handler.restore(self._folder / str(step) / "arrays", args=item)

    def read_array(self, step: int, keys: Sequence[str], index: int | None = None) -> np.ndarray:
        """The array under `keys`, or `array[index]`. Orbax reads only whole arrays, so this asks its storage."""
        folder = self._folder / str(step) / "arrays"
        name = "/".join(keys)
        base: dict[str, str] = {"driver": "file", "path": f"{folder}/"}
        if is_in_bucket(folder):
            bucket, _, path = str(folder).removeprefix("gs://").partition("/")
            base = {"driver": "gcs", "bucket": bucket, "path": f"{path}/"}
        store = {"driver": "ocdbt", "base": base, "path": ".".join(keys)}
        with self._reading(step):
            # By default, a chunk that has been deleted would read as zeros.
            stored = tensorstore.open({"driver": "zarr", "kvstore": store, "fill_missing_data_reads": False}).result()
            array = (stored if index is None else stored[index]).read().result()
        if step not in self._described:
            self._described[step] = self._read_record(step).get("arrays", {})
        saved = self._described[step].get(name, {}).get("checksums")
        if saved:
            expected = saved if index is None else [saved[index]]
            if checksums(array, whole=index is not None) != expected:
                raise self._damaged(step, f"{name} does not match its checksum")
        return array

    def set_aside(self, step: int, shelf: epath.Path) -> str:
        """Moves a checkpoint into `shelf`, where nothing reads or deletes it, and returns its new path."""
        source = self._folder / str(step)
        target = shelf / str(step)
        numbers = itertools.count(1)
        while target.exists():
            target = shelf / f"{step}.{next(numbers)}"
        if is_in_bucket(source):
            fsspec_backend.fs(source).copy(str(source), str(target), recursive=True)
            self.remove(source)
        else:
            shelf.mkdir(exist_ok=True)
            shutil.move(source, target)  # `checkpoints/` may be a link to another disk.
        return str(target)

    def _remove_old(self, best: int | None) -> None:
        steps = self.steps()
        for step in set(steps) - steps_to_keep(steps, self._keep, self._every, best):
            self.remove(self._folder / str(step))

    def _require_shapes(self, step: int, described: Tree | None, shapes: Tree) -> None:
        if described is None:
            with self._reading(step):
                tree = ocp.PyTreeCheckpointHandler().metadata(self._folder / str(step) / "arrays").tree
                described = {name: {"shape": x.shape} for name, x in traverse_util.flatten_dict(tree, sep="/").items()}
        stored = {name: tuple(array["shape"]) for name, array in described.items()}
        wanted = {name: array.shape for name, array in traverse_util.flatten_dict(shapes, sep="/").items()}
        for name in sorted({*stored, *wanted}):
            was = stored.get(name, "absent")
            now = wanted.get(name, "absent")
            if was != now:
                raise UserError(f"The checkpoint does not fit this config: {name} is {was} there, and {now} here.")
