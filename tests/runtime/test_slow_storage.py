"""A save may take as long as its storage needs."""

import itertools
import time
import types

import jax.numpy as jnp
from etils import epath
from orbax.checkpoint._src.futures import future

from jaxrlhf.storage.checkpoints import Checkpoints


def test_a_save_that_takes_hours_is_completed(tmp_path, monkeypatch):
    hours = itertools.count(1)
    clock = types.SimpleNamespace(**vars(time) | {"time": lambda: time.time() + 3600 * min(next(hours), 5)})
    monkeypatch.setattr(future, "time", clock)  # Where Orbax works out how much of its limit is left.
    with Checkpoints(epath.Path(tmp_path)) as checkpoints:
        checkpoints.save(1, {"weights": jnp.arange(4.0)}, {})
    assert checkpoints.read_array(1, ["weights"]).tolist() == [0, 1, 2, 3]
