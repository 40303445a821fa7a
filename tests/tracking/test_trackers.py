"""TensorBoard and Weights & Biases, each read back from the files that it wrote."""

import contextlib
import http.server
import json
import struct
import sys
import threading
import time
from dataclasses import replace

import pytest
import wandb
from tensorboard.backend.event_processing.plugin_event_accumulator import EventAccumulator
from wandb.proto.wandb_internal_pb2 import Record

import jaxrlhf
from jaxrlhf import config
from jaxrlhf.hf.pretrained import Pretrained
from jaxrlhf.storage.record import make_record
from jaxrlhf.storage.run_folder import RunFolder
from jaxrlhf.tracking.tracker import Tracker
from tests.harness import offline_config, online_config
from tests.tiny import make_tokenizer, read_jsonl

OFFLINE = config.WandB("tests", entity="team", mode="offline")


@pytest.fixture(autouse=True)
def wandb_without_network(monkeypatch, tmp_path):
    """Offline alone would leave its error reports, and its system monitor's look for a cloud's metadata server."""
    switches = {"MODE": "offline", "ERROR_REPORTING": "false"}
    switches |= dict.fromkeys(["X_DISABLE_STATS", "X_DISABLE_META", "X_DISABLE_MACHINE_INFO"], "true")
    switches |= dict.fromkeys(["DIR", "CACHE_DIR", "CONFIG_DIR", "DATA_DIR"], str(tmp_path))
    for name, value in switches.items():
        monkeypatch.setenv(f"WANDB_{name}", value)
    yield
    with contextlib.suppress(Exception):  # Some tests have killed its service.
        wandb.teardown()


def records(file):
    """wandb ships no reader. Its file is a LevelDB log: after a header, pieces of records in blocks of 32 KiB."""
    content, place, record = file.read_bytes(), 7, b""
    assert content.startswith(b":W&B")
    while place + 7 <= len(content):
        _, length, kind = struct.unpack_from("<IHB", content, place)
        record, place = record + content[place + 7 : place + 7 + length], place + 7 + length
        place += -place % 32768 if -place % 32768 < 7 else 0
        if kind in (1, 4):  # A whole record, or its last piece.
            yield Record.FromString(record)
            record = b""


def sessions(folder):
    """For each start of a run: its description, its steps and its exit code."""

    def values(items):
        return {item.key or item.nested_key[0]: json.loads(item.value_json) for item in items}

    found = []
    for file in folder.glob("wandb/offline-run-*/*.wandb"):
        read = list(records(file))
        run = next(record.run for record in read if record.HasField("run"))
        steps = [values(record.history.item) for record in read if record.HasField("history")]
        [code] = [record.exit.exit_code for record in read if record.HasField("exit")]
        found.append({"run": run, "config": values(run.config.update), "steps": steps, "exit": code})
    return sorted(found, key=lambda session: session["run"].start_time.ToNanoseconds())


def tracker_in(path, done=0, options=OFFLINE):
    settings = config.SFT(path, model=config.Model("model"), data=[config.Source("rows.jsonl")], wandb=options)
    folder = RunFolder(str(path))
    folder.write_record(make_record(settings, {}))
    return Tracker(folder, done, 3, writes=True, wandb=options)


def add(tracker, *steps):
    for step in steps:
        tracker.add_step({"step": step, "loss": step / 2, "time/step": 1.0, "grad_norm": float("nan")}, durably=False)


@pytest.mark.usefixtures("few_devices")
@pytest.mark.slow
def test_both_get_every_metric_and_a_resume_continues_the_same_run(zoo, tmp_path):
    settings, run = offline_config(config.SFT, zoo, tmp_path, steps=2, wandb=OFFLINE), tmp_path / "run"
    jaxrlhf.run(settings)
    jaxrlhf.run(replace(settings, steps=3))
    first, second = sessions(run)
    assert first["run"].run_id == second["run"].run_id
    assert (first["run"].project, first["run"].entity, first["run"].display_name) == ("tests", "team", "run")
    assert (first["config"]["type"], first["config"]["steps"], second["config"]["steps"]) == ("SFT", 2, 3)
    assert (first["exit"], second["exit"]) == (0, 0)
    board = EventAccumulator(str(run / "tensorboard")).Reload()
    for line, sent in zip(read_jsonl(run / "metrics.jsonl"), first["steps"] + second["steps"], strict=True):
        step = line.pop("step")
        assert sent["_step"] == step and {name: sent[name] for name in line} == line
        shown = {name: board.Tensors(name)[step - 1].tensor_proto.float_val[0] for name in line}
        assert shown == pytest.approx(line)


class Echo(http.server.BaseHTTPRequestHandler):
    """Refuses the second judge, and quotes all that it was sent."""

    def do_POST(self):
        body = json.loads(self.rfile.read(int(self.headers["Content-Length"])))
        said = f"{self.path} {self.headers['Authorization']} {body.get('api_key')}"
        self.send_response(401 if "api_key" in body else 200)
        self.end_headers()
        reply = said if "api_key" in body else json.dumps({"choices": [{"message": {"content": f"{said}\nScore: 5"}}]})
        self.wfile.write(reply.encode())

    def log_message(self, *_):
        pass


@pytest.fixture
def echoing_service():
    with http.server.ThreadingHTTPServer(("127.0.0.1", 0), Echo) as server:
        threading.Thread(target=server.serve_forever, args=(0.02,), daemon=True).start()
        yield server
        server.shutdown()


@pytest.mark.slow
@pytest.mark.usefixtures("few_devices")
def test_no_planted_key_is_written_or_printed_and_no_prompt_is_sent(
    zoo, tmp_path, monkeypatch, echoing_service, capfd, log_lines
):
    host = f"127.0.0.1:{echoing_service.server_port}"
    monkeypatch.setenv("JUDGE_LOGIN", "planted-1-login")
    monkeypatch.setenv("SEARCH_API_KEY", "planted-2-variable")
    monkeypatch.setattr(sys, "argv", ["train", f"--config.rewards[0].url=http://me:planted-3-password@{host}"])
    monkeypatch.delenv("WANDB_X_DISABLE_META")
    started, init = [], wandb.init
    monkeypatch.setattr(wandb, "init", lambda **options: started.append(init(**options)) or started[-1])
    judges = [
        config.JudgeReward(f"http://me:planted-3-password@{host}/v1?key=planted-4-query", rubric="Private rubric."),
        config.JudgeReward(
            f"http://{host}",
            token_env="JUDGE_LOGIN",
            request_options={"api_key": "planted-5-option"},
            weight=0,
            on_error="skip",
        ),
    ]
    rows = [{"prompt": "good cat", "note": "planted-2-variable", "code": "password = 'abc'"}]
    source = config.Source(rows, system_prompt="Private prompt. planted-2-variable")
    sizes = {"prompts_per_step": 1, "max_prompt_tokens": 80}
    settings = online_config(
        config.GRPO, zoo, tmp_path, data=source, rewards=judges, steps=1, wandb=OFFLINE, rollout=sizes
    )
    jaxrlhf.run(settings)

    files = {file: file.read_bytes() for file in (tmp_path / "run").rglob("*") if file.is_file()}
    assert [file.name for file, content in files.items() if b"planted-" in content] == []
    assert [file.name for file, content in files.items() if b"Private" in content and "wandb" in file.parts] == []
    assert sessions(tmp_path / "run")[0]["config"]["rewards"][1]["weight"] == 0
    # Without this, wandb sends the command line, which the fixture's other switches would hide here.
    assert started[0].settings.x_disable_meta
    printed = capfd.readouterr().err + "".join(log_lines)
    assert "status 401" in printed and "planted-" not in printed
    line = read_jsonl(tmp_path / "run/rollouts/step_000001.jsonl")[0]
    assert line["columns"] == {"note": "[redacted]", "code": "password = 'abc'"}
    assert "planted-2-variable" in make_tokenizer().decode(line["prompt_ids"])  # The model was given the data as it is.

    monkeypatch.delenv("SEARCH_API_KEY")  # Neither that nor a new key keeps the run from going on.
    rotated = replace(judges[1], request_options={"api_key": "planted-6-option"})
    jaxrlhf.run(replace(settings, steps=2, rewards=[judges[0], rotated], wandb=None))
    assert json.loads((tmp_path / "run/config.json").read_text())["changes"] == []


def test_a_crash_is_marked_and_a_start_from_step_1_is_a_new_run(tmp_path):
    with pytest.raises(ZeroDivisionError), tracker_in(tmp_path) as tracker:
        add(tracker, 1)
        raise ZeroDivisionError
    with tracker_in(tmp_path) as tracker:
        add(tracker, 1)
    crashed, fresh = sessions(tmp_path)
    assert (crashed["exit"], fresh["exit"]) == (1, 0) and crashed["run"].run_id != fresh["run"].run_id
    assert [(line["loss"], "grad_norm" in line) for line in crashed["steps"]] == [(0.5, False)]


def test_a_missing_package_is_told_before_any_weights_load(zoo, tmp_path, monkeypatch):
    settings = offline_config(config.SFT, zoo, tmp_path, wandb=OFFLINE)
    (tmp_path / "wandb").mkdir()  # As an earlier run may have left it in the working folder.
    with monkeypatch.context() as patch, pytest.raises(jaxrlhf.UserError, match=r"jaxrlhf\[wandb\]"):
        patch.setattr(Pretrained, "load", lambda *_: pytest.fail("Weights were loaded."))
        patch.setattr(sys, "path", [str(tmp_path)])
        patch.delitem(sys.modules, "wandb")
        jaxrlhf.run(settings)
    assert not (tmp_path / "run").exists()


def assert_one_warning_and_all_steps(name, folder, log_lines):
    [warning] = [line for line in log_lines if "logging has stopped" in line]
    assert warning.startswith(name)
    assert [line["step"] for line in read_jsonl(folder / "metrics.jsonl")] == [1, 2, 3]
    assert (folder / "report.html").exists()


@pytest.mark.parametrize("when", ["start", "step", "close"])
def test_a_failure_of_wandb_warns_once_and_the_run_goes_on(tmp_path, log_lines, when):
    def kill_its_service():
        process = wandb.setup()._connection._proc._process  # The child of this process that writes for wandb.
        process.kill()
        process.wait()
        time.sleep(0.2)  # For wandb's thread to see the connection close.

    with tracker_in(
        tmp_path, options=replace(OFFLINE, project="no/slashes" if when == "start" else "tests")
    ) as tracker:
        add(tracker, 1)
        if when == "step":
            kill_its_service()
        add(tracker, 2, 3)
        if when == "close":
            kill_its_service()
        assert any("logging has stopped" in line for line in log_lines) == (when != "close")
    assert_one_warning_and_all_steps("Weights & Biases", tmp_path, log_lines)


@pytest.mark.parametrize("when", ["start", "step", "close"])
def test_a_failure_of_tensorboard_warns_once_and_the_run_goes_on(tmp_path, log_lines, when):
    def block_its_folder():
        if (tmp_path / "tensorboard").exists():
            (tmp_path / "tensorboard").rename(tmp_path / "moved")
        (tmp_path / "tensorboard").write_text("a file")

    if when == "start":
        block_its_folder()
    with tracker_in(tmp_path, options=None) as tracker:
        add(tracker, 1)
        if when == "step":
            block_its_folder()
        add(tracker, 2, 3)
        if when == "close":
            tracker._board._records.close = (tmp_path / "absent").read_bytes  # Raises, as a full disk would.
    assert_one_warning_and_all_steps("TensorBoard", tmp_path, log_lines)
