"""`export` reads a checkpoint, and an adapter's base, a layer at a time."""

import os
import shutil
import subprocess
import sys
from pathlib import Path

import jax
import numpy as np
import pytest
import safetensors.numpy

from jaxrlhf import config
from jaxrlhf.commands.export import export_checkpoint
from jaxrlhf.errors import RunError
from jaxrlhf.runtime.context import Context
from jaxrlhf.storage.checkpoints import Checkpoints
from jaxrlhf.storage.record import make_record
from jaxrlhf.storage.run_folder import RunFolder
from jaxrlhf.training.exports import export_final, write_record
from jaxrlhf.training.loop import make_trainer
from tests.harness import offline_config

pytestmark = pytest.mark.usefixtures("few_devices")

# Exports each run in turn, and prints the most memory that the process has held so far.
MEASURE = """
import re, sys
from jaxrlhf.hf import export
from jaxrlhf.commands.export import export_checkpoint

export.SHARD_BYTES = 8 << 20
for run in sys.argv[1:]:
    export_checkpoint(run, run + "/out")
    print(1024 * int(re.search(r"VmHWM:\\s*(\\d+)", open("/proc/self/status").read())[1]))
"""


def saved_run(zoo, folder, options):
    """A run folder with a checkpoint of step 1, made without the cost of training."""
    folder.mkdir(exist_ok=True)
    settings = offline_config(config.SFT, zoo, folder, model=options, steps=1)
    stage = make_trainer(settings, Context.on_devices())
    run, model = RunFolder(str(folder / "run")), stage.train_states["actor"].model
    write_record(run, make_record(settings, {}), stage)
    model.load()
    for name, shape in model.network.trainable.items():
        if name.endswith(".lora_b"):  # At zero, a lost adapter would go unnoticed.
            values = np.random.default_rng(0).standard_normal(shape.shape, np.float32)
            model.weights[name] = jax.device_put(values, shape.sharding)
    with Checkpoints(run.checkpoints, keep=1) as checkpoints:
        checkpoints.save(1, {"actor": {"weights": {name: model.weights[name] for name in model.network.trainable}}}, {})
    return run, model


@pytest.mark.slow
@pytest.mark.skipif(sys.platform != "linux", reason="reads /proc")
@pytest.mark.exhaustive
def test_memory_grows_by_less_than_a_quarter_of_the_model(zoo, tmp_path):
    large = zoo(hidden_size=256, intermediate_size=2048, num_hidden_layers=32)  # A stacked MLP weight is 30% of it.
    runs = [
        saved_run(zoo, tmp_path / f"{size}-{kind}", config.Model(path, lora=lora))[0].path
        for size, path in (("tiny", zoo()), ("large", large))
        for kind, lora in (("full", None), ("lora", config.LoRA(2)))
    ]
    # Freed blocks go back to the system at once, so that the peak is what was held at one time.
    environment = os.environ | {"MALLOC_MMAP_THRESHOLD_": "65536", "JAX_NUM_CPU_DEVICES": "1"}
    result = subprocess.run([sys.executable, "-c", MEASURE, *runs], env=environment, capture_output=True, text=True)
    assert result.returncode == 0, result.stderr
    _, after_tiny, _, after_large = map(int, result.stdout.split())
    size = (Path(large) / "model.safetensors").stat().st_size
    assert after_large - after_tiny < size / 4
    for run in runs[2:]:
        assert sum(file.stat().length for file in run.glob("out/*.safetensors")) == pytest.approx(size, rel=0.01)


@pytest.mark.parametrize(
    ("name", "options"),
    [("gpt2", {"quantize": "nf4"}), ("llama", {"dtype": "bfloat16", "resize_embeddings": True})],
)
def test_a_base_read_by_layers_merges_as_the_loaded_one_does(zoo, tmp_path, name, options):
    path = zoo(name, tokenizer={"pad": "[PAD]"})
    run, model = saved_run(zoo, tmp_path, config.Model(path, lora=config.LoRA(2), **options))
    export_final(run, model, 1, lambda: None)
    export_checkpoint(str(run.path), str(tmp_path / "out"))
    ours, loaded = (safetensors.numpy.load_file(out / "model.safetensors") for out in (tmp_path / "out", run.export))
    np.testing.assert_equal(ours, loaded)


def test_a_checkpoint_that_has_lost_its_data_is_not_exported(zoo, tmp_path):
    run, _ = saved_run(zoo, tmp_path, config.Model(zoo()))
    shutil.rmtree(run.checkpoints / "1/arrays/ocdbt.process_0")
    with pytest.raises(RunError, match="checkpoint is damaged"):
        export_checkpoint(str(run.path), str(tmp_path / "out"))
    assert not (tmp_path / "out/config.json").exists()
