"""What TensorBoard's own reader makes of our event files."""

import pytest
from tensorboard.backend.event_processing.plugin_event_accumulator import EventAccumulator

from jaxrlhf.storage.run_folder import RunFolder
from jaxrlhf.tracking import board
from jaxrlhf.tracking.board import Board
from tests.buckets.server import Refusal


def points(folder, tag):
    return [(one.step, one.tensor_proto.float_val[0]) for one in EventAccumulator(str(folder)).Reload().Tensors(tag)]


@pytest.mark.parametrize("remote", [True, False])
@pytest.mark.parametrize("file_bytes", [1 << 20, 100])
def test_steps_that_a_resume_runs_again_are_shown_once(store, tmp_path, monkeypatch, remote, file_bytes):
    monkeypatch.setattr(board, "_FILE_BYTES", file_bytes)
    folder = RunFolder("gs://bucket/run" if remote else str(tmp_path))
    killed = Board(folder, 1)
    for step in range(1, 7):
        killed.add(step, {"reward/mean": step / 2, "tokens": 7}, durably=step % 2 == 0)
    resumed = Board(folder, 4)
    resumed.add(4, {"reward/mean": -1.0})
    resumed.close()
    files = store.download("run", tmp_path) / "tensorboard"
    assert points(files, "reward/mean") == [(1, 0.5), (2, 1.0), (3, 1.5), (4, -1.0)]
    assert points(files, "tokens") == [(1, 7), (2, 7), (3, 7)]
    assert (len(list(files.iterdir())) > 2) == (file_bytes == 100)


def test_a_bucket_that_stops_taking_files_costs_one_warning(store, log_lines):
    def refuse(method, name):
        raise Refusal(403)

    writer = Board(RunFolder("gs://bucket/run"), 1)
    assert not log_lines
    store.before = refuse
    for step in (1, 2):
        writer.add(step, {"loss": 1.0}, durably=True)
    writer.close()
    assert len(log_lines) == 1 and "TensorBoard logging has stopped" in log_lines[0]


def test_a_board_that_cannot_start_costs_one_warning(tmp_path, log_lines):
    (tmp_path / "tensorboard").write_text("a file")
    writer = Board(RunFolder(str(tmp_path)), 1)
    writer.add(1, {"loss": 1.0})
    writer.close()
    assert len(log_lines) == 1
