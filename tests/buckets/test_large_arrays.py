"""Arrays large enough to be stored in several chunks, and uploaded in several requests."""

import jax
import numpy as np
import safetensors.numpy

from jaxrlhf import config
from jaxrlhf.hf.export import write_weights
from jaxrlhf.runtime.mesh import abstract_array, make_mesh
from jaxrlhf.storage.checkpoints import Checkpoints
from jaxrlhf.storage.run_folder import RunFolder

VALUES = np.random.default_rng(0).standard_normal((3, 1024, 1030), np.float32)


def test_a_checkpoint_in_a_bucket_is_read_on_another_mesh_and_by_layer():
    saved, wanted = (
        abstract_array(make_mesh(config.Mesh(), jax.devices()[:count]), VALUES.shape, VALUES.dtype, axes)
        for count, axes in ((2, (None, None, "hidden")), (8, (None, "hidden")))
    )
    folder = RunFolder("gs://bucket/a run").checkpoints
    with Checkpoints(folder, keep=1) as checkpoints:
        checkpoints.save(1, {"actor": {"layers.up": jax.device_put(VALUES, saved.sharding)}}, {})
    with Checkpoints(folder) as checkpoints:
        restored = checkpoints.restore_arrays(1, {"actor": {"layers.up": wanted}})["actor"]["layers.up"]
        np.testing.assert_array_equal(restored, VALUES)
        np.testing.assert_array_equal(checkpoints.read_array(1, ("actor", "layers.up"), 2), VALUES[2])


def test_a_large_shard_arrives_whole(store):
    write_weights(RunFolder("gs://bucket/run").export, iter([("up", VALUES.nbytes, lambda: VALUES)]))
    stored = safetensors.numpy.load(store.objects["run/export/model.safetensors"].content)
    np.testing.assert_array_equal(stored["up"], VALUES)
