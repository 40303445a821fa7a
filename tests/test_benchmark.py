import dataclasses
import importlib.util

import pytest

from benchmarks import __main__ as command
from benchmarks import page, records
from benchmarks.common import ROOT
from benchmarks.comparison.figures import Result, compared
from benchmarks.comparison.flops import Work, offline_work, online_work
from benchmarks.comparison.job import Job
from benchmarks.comparison.recorder import Recorder
from tests import toy_benchmark

JOB = Job(
    workload="grpo",
    kind="grpo",
    model="model",
    source={"path": "data"},
    batch_size=1,
    group_size=2,
    max_tokens=8,
    new_tokens=4,
    sizes={"layers": 100, "head": 10, "cache": 2},
    batches=[[{"input_ids": [5, 6, 7]}]] * 9,
)
SAMPLES = [([5, 6, 7], 4), ([5, 6, 7], 2)]


def result(seconds, tokens, gibibytes, *, compilations=0, **job):
    step = {"tokens": tokens, "flops": 5e11, "update_flops": 3e11, "decode_values": 1e9, "compilations": compilations}
    step["phases"] = {"generate": 2, "actor": 6}
    steps = [step | {"seconds": time, "ended": 5 + sum(seconds[: index + 1])} for index, time in enumerate(seconds)]
    found = {"steps": steps, "peak_bytes": gibibytes * 2**30, "matrix_rate": 1e11, "versions": {"tool": "1.2"}}
    found |= {"at_target": True, "process_seconds": sum(seconds) + 10}
    return Result(dataclasses.replace(JOB, **job), found)


def test_the_page_and_the_readme_have_the_stored_figures():
    for file, text in page.current_files().items():
        assert file.read_text() == text, "Run `python -m benchmarks page`."


def test_every_listed_benchmark_exists_and_every_stored_result_has_one():
    for module, _ in (command.BENCHMARKS | command.COMMANDS).values():
        assert importlib.util.find_spec(f"benchmarks.{module}")
    assert {file.stem for file in records.FOLDER.iterdir()} <= command.BENCHMARKS.keys()


def test_a_run_replaces_only_its_own_cases_and_a_trial_or_a_failure_none(tmp_path, monkeypatch):
    monkeypatch.setattr(records, "FOLDER", tmp_path)
    monkeypatch.syspath_prepend(ROOT)
    earlier = {"note": "It was busy.", "date": "1999-01-01", "processor": "one", "versions": {"jax": "1"}}
    for case in toy_benchmark.CASES:
        records.store("toy", case, earlier)
    assert command.run("toy", toy_benchmark, ["first", "--size", "1"]) == 0
    assert command.run("toy", toy_benchmark, ["first", "--no-store"]) == 0
    assert list(records.load("toy").values()) == [earlier] * 3

    assert command.run("toy", toy_benchmark, ["broken", "first", f"--data={tmp_path}/rows.jsonl"]) == 1
    stored = records.load("toy")
    assert stored["second"] == stored["broken"] == earlier
    assert stored["first"]["figures"] == {"size": 10} and "note" not in stored["first"]
    assert stored["first"]["command"] == "python -m benchmarks toy broken first --data=rows.jsonl"
    caption = page.measured("toy")
    assert caption.startswith(f"*Measured from 1999-01-01 to {stored['first']['date']}")
    assert caption.count("It was busy.") == 1 and "busy" not in page.measured("toy first")


def test_a_step_needs_its_prompt_once():
    # 3 + 3 + 1 inputs and 6 targets: 1520 FLOPs a pass, or 1400 with a scalar head.
    # Decoding reads 110 weights 4 times, and 2 values for each of 3 + 4 + 5 + 6 and 3 + 4 tokens.
    assert online_work(JOB, SAMPLES) == Work(12, 5 * 1520, 3 * 1520, 440 + 50)
    ppo = dataclasses.replace(JOB, kind="ppo", reward_model="judge")
    assert online_work(ppo, SAMPLES).flops == 5 * 1520 + 4 * 1400


def test_offline_steps_count_only_real_tokens():
    examples = [{"input_ids": [1, 2, 3], "labels": [-100, 2, 3]}]
    assert offline_work(dataclasses.replace(JOB, kind="sft"), examples) == Work(3, 3 * 640, 3 * 640)
    pairs = [{"chosen_ids": [1, 2, 3, 9], "rejected_ids": [1, 2, 4, 9, 9]}]
    assert offline_work(dataclasses.replace(JOB, kind="reward"), pairs) == Work(9, 3 * 1400, 3 * 1400)


def test_the_figures_leave_out_the_warm_up_and_give_nothing_for_shorter_replies():
    trl = result([30, 20, 20], 500, 4, tool="trl", compilations=1)
    found = compared({"jaxrlhf": result([60, 9, 11], 1000, 3), "trl": trl})
    names = ("step_seconds", "tokens_per_second", "peak_gib", "first_step_seconds", "mfu", "compilations")
    assert [found["tools"]["jaxrlhf"][name] for name in names] == [10, 100, 3, 65, 0.5, 0]
    assert [found["tools"]["trl"][name] for name in names] == [20, 25, 4, 35, 0.25, 2]
    assert found["speed_ratio"] == 4
    assert found["tools"]["jaxrlhf"]["phases"] == {"generate": 2, "actor": 6, "rest": 2}


def test_a_target_that_is_not_reached_has_no_time():
    run = result([35, 40], 1, 1, workload="quickstart", target=0.9)
    assert run.summary()["seconds_to_target"] == 80
    run.found["at_target"] = False
    assert run.summary()["seconds_to_target"] is None


def test_shares_of_a_device():
    found = result([60, 9, 11], 1000, 3, dtype="bfloat16")
    assert found.update_share_of(2e11) == 0.25
    assert found.decode_share_of(2e9) == 0.5


def test_the_target_is_a_mean_of_three_steps():
    recorder, reached = Recorder(dataclasses.replace(JOB, target=0.9), started=0), []
    for reward in (0.95, 0.95, 0.7, 1, 0.95, 0.9):
        recorder.samples = list(SAMPLES)
        recorder.end_step(reward=reward)
        reached.append(recorder.at_target)
    assert reached == [False] * 5 + [True]


def test_a_tool_that_gets_other_prompts_is_refused():
    recorder = Recorder(JOB, started=0)
    recorder.samples = [([5, 6, 7], 4), ([5, 6], 2)]
    with pytest.raises(RuntimeError, match="planned prompts"):
        recorder.end_step()
