import dataclasses

import pytest

from benchmarks.speed.figures import Result, slot_use_without_refills
from benchmarks.speed.flops import Work, offline_work, online_work
from benchmarks.speed.job import Job
from benchmarks.speed.recorder import Recorder
from benchmarks.speed.tables import render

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
    found |= {"cold": True, "host": "host", "date": "today", "at_target": True, "process_seconds": sum(seconds) + 10}
    return Result(dataclasses.replace(JOB, **job), found)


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


def test_the_table_leaves_out_the_warm_up_and_gives_nothing_for_shorter_replies():
    table = render([result([60, 9, 11], 1000, 3), result([30, 20, 20], 500, 4, tool="trl", compilations=1)])
    assert "| grpo | jaxrlhf | 10.00 s | 100.0 |  | 3.00 GiB |  | 65 s | 50% of 100 GFLOP/s |" in table
    assert "| trl 1.2, microbatch 4 | 20.00 s (2 compilations) | 25.0 | 4.00x | 4.00 GiB | 0.75 | 35 s | 25%" in table
    assert "| grpo | jaxrlhf | generate 2.00, actor 6.00, rest 2.00 |" in table


def test_results_on_different_models_are_not_compared():
    assert "1.00x" not in render([result([9, 9], 9, 1), result([9, 9], 9, 1, tool="trl", model="another")])


def test_quick_start_and_scaling_ratios():
    quick = {"workload": "quickstart", "target": 0.9}
    ours, theirs = result([25, 10], 1, 1, **quick), result([35, 40], 1, 1, tool="trl", **quick)
    assert "| 80 s to 0.9 | 2.00x | 85 s | 1.89x |" in render([ours, theirs])
    theirs.found["at_target"] = False
    assert "| 0.9 not reached |  | 85 s |  |" in render([ours, theirs])
    many = result([99, 19], 1, 1, workload="scaling_10x", batch_size=10)
    assert "| 10 | 19.00 s | 9.5x | 1.00 GiB |" in render([many, result([50, 2], 1, 1, workload="scaling_1x")])


def test_shares_of_a_device():
    found = result([60, 9, 11], 1000, 3, dtype="bfloat16")
    assert found.update_share_of(2e11) == 0.25
    assert found.decode_share_of(2e9) == 0.5
    assert slot_use_without_refills([1, 3, 2, 2], slots=2) == 0.8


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
