"""Each stage from start to export, against PyTorch's numbers.

With $JAXRLHF_EXPECTED set to a folder that `expected.py` wrote, these tests need no PyTorch.
"""

import json
import os
import pickle
from dataclasses import replace
from pathlib import Path

import numpy as np
import pytest
from safetensors.numpy import load_file

import jaxrlhf
from jaxrlhf import cli, config, export
from tests.core.stages import STAGES


@pytest.fixture(params=STAGES)
def case(request, tmp_path):
    if "JAXRLHF_EXPECTED" in os.environ:
        return Path(os.environ["JAXRLHF_EXPECTED"], request.param)
    from tests.core.expected import write_case

    write_case(request.param, tmp_path / "case")
    return tmp_path / "case"


def largest_gap(*folders):
    one, other = (load_file(Path(folder, "model.safetensors")) for folder in folders)
    assert one.keys() == other.keys()
    return max(np.abs(one[name] - other[name]).max() for name in one)


@pytest.mark.slow
@pytest.mark.charts
@pytest.mark.usefixtures("few_devices")
@pytest.mark.exhaustive
def test_a_step_and_a_resumed_step_on_another_mesh_give_pytorchs_losses_and_weights(case, tmp_path, log_lines):
    settings, losses = pickle.loads((case / "case.pickle").read_bytes())
    run, is_online = tmp_path / "run", isinstance(settings, config.Online)
    jaxrlhf.run(replace(settings, run_dir=run, steps=1))
    final = jaxrlhf.run(replace(settings, run_dir=run, mesh=config.Mesh(fsdp=2, tensor=2)))
    assert "Resuming after step 1." in log_lines
    lines = map(json.loads, (run / "metrics.jsonl").read_text().splitlines())
    assert [line["actor/loss" if is_online else "loss"] for line in lines] == pytest.approx(losses, abs=1e-4)
    start = (settings.actor if is_online else settings.model).path
    assert largest_gap(final, case / "trained") < 0.01 * largest_gap(start, case / "trained")

    assert cli.run_command(export.main, ["--run", str(run), "--out", str(tmp_path / "again")]) == 0
    assert largest_gap(final, tmp_path / "again") == 0
    assert "<svg" in (run / "report.html").read_text(encoding="utf-8")
    assert not [line for line in log_lines if "logging has stopped" in line]
