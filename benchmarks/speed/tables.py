"""The saved results as Markdown."""

import json
from collections.abc import Sequence
from pathlib import Path

from benchmarks.speed.figures import Result, slot_use_without_refills
from benchmarks.speed.job import OURS, Job

_STEP_WORKLOADS = ("ppo", "ppo_function", "grpo", "long_tail", "agent", "sft", "reward", "gpu_0.5b", "gpu_1.5b")
_STEP_WORKLOADS += ("experts", "hybrid", "length_1200", "length_12000")
_UNKNOWN = "-"


def load_results(folder: Path) -> list[Result]:
    saved = [json.loads(file.read_text()) for file in sorted(folder.glob("*.json"))]
    return [Result(Job(**found.pop("job")), found) for found in saved]


def render(results: list[Result]) -> str:
    parts = [part(results) for part in (_steps, _phases, _quickstart, _scaling, _sharing, _slots, _gpu, _set_up)]
    return "\n\n".join(filter(None, parts)) or "There are no results yet."


def _steps(results: list[Result]) -> str:
    rows = []
    for result in _of(results, *_STEP_WORKLOADS):
        ours, rate = _rival(results, result), _matrix_rate(results, result)
        notes = f" ({result.compilations} compilations)" if result.compilations else ""
        rows.append(
            [
                result.job.workload,
                _tool(result),
                f"{result.median_seconds:.2f} s{notes}",
                f"{result.tokens_per_second:,.1f}",
                f"{ours.tokens_per_second / result.tokens_per_second:.2f}x" if ours else "",
                _memory(result),
                f"{ours.found['peak_bytes'] / result.found['peak_bytes']:.2f}" if ours else "",
                f"{result.first_step_seconds:.0f} s" + ("" if result.found["cold"] else " (cache kept)"),
                f"{result.share_of(rate):.0%} of {rate / 1e9:,.0f} GFLOP/s" if rate else _UNKNOWN,
            ]
        )
    titles = "Work|Tool|Median step|Real tokens/s|Our speed|Peak memory|Our memory|To first step|MFU"
    return _table(titles, rows)


def _phases(results: list[Result]) -> str:
    rows = [
        [result.job.workload, _tool(result), ", ".join(f"{name} {time:.2f}" for name, time in result.phases.items())]
        for result in _of(results, *_STEP_WORKLOADS, "quickstart")
    ]
    return _table("Work|Tool|Seconds a step", rows)


def _quickstart(results: list[Result]) -> str:
    rows = []
    for result in _of(results, "quickstart"):
        ours, reached, whole = _rival(results, result), result.seconds_to_target, result.found["process_seconds"]
        comparable = ours and ours.seconds_to_target and reached
        rows.append(
            [
                _tool(result),
                len(result.found["steps"]),
                f"{result.first_step_seconds:.0f} s",
                f"{result.median_seconds:.2f} s",
                f"{reached:.0f} s to {result.job.target}" if reached else f"{result.job.target} not reached",
                f"{reached / ours.seconds_to_target:.2f}x" if comparable else "",
                f"{whole:.0f} s",
                f"{whole / ours.found['process_seconds']:.2f}x" if comparable else "",
                _memory(result),
            ]
        )
    titles = "Quick start|Steps|To first step|Median step|To the reward|Our speed|Saved and ended|Our speed|Peak memory"
    return _table(titles, rows)


def _scaling(results: list[Result]) -> str:
    runs = _of(results, "scaling_1x", "scaling_10x")
    rows = [
        [
            run.job.batch_size,
            f"{run.median_seconds:.2f} s",
            f"{run.median_seconds / runs[0].median_seconds:.1f}x",
            _memory(run),
        ]
        for run in runs
    ]
    return _table("Prompts a step|Median step|Ratio|Peak memory", rows)


def _sharing(results: list[Result]) -> str:
    rows = []
    for result in _of(results, "sharing_grpo", "sharing_pairs"):
        job, apart, shared = result.job, result.found["apart"], result.found["shared"]
        batch = f"{job.batch_size} pairs" if job.kind == "reward" else f"{job.batch_size} prompts x {job.group_size}"
        counts = [f"{found['tokens']:,} tokens, {found['flops'] / 1e9:,.0f} GFLOP" for found in (apart, shared)]
        rows.append([batch, *counts, f"{apart['flops'] / shared['flops']:.2f}x"])
    return _table("A forward pass over|Prompts apart|Prompts shared|Saving", rows)


def _slots(results: list[Result]) -> str:
    rows = []
    for result in _of(results, "sharing_slots"):
        lengths, slots = result.timed[0]["lengths"], result.job.slots
        replies = f"{len(lengths)}, mean {sum(lengths) / len(lengths):.0f} tokens, longest {max(lengths)}"
        uses = (result.timed[0]["slot_use"], slot_use_without_refills(lengths, slots))
        rows.append([replies, slots, *(f"{use:.0%}" for use in uses)])
    return _table("Completions|Slots|Slot use|Without refills", rows)


def _gpu(results: list[Result]) -> str:
    if not (checks := _of(results, "gpu_check")):
        return ""
    check = checks[0].found
    rows = [
        [
            result.job.workload,
            f"{result.update_share_of(check['rated']):.0%} of {check['rated'] / 1e12:,.1f} TFLOP/s",
            f"{result.update_share_of(check['device_rate']):.0%} of {check['device_rate'] / 1e12:,.1f} TFLOP/s",
            f"{result.decode_share_of(check['bandwidth']):.0%} of {check['bandwidth'] / 1e9:,.0f} GB/s",
        ]
        for result in _of(results, "gpu_0.5b", "gpu_1.5b")
        if result.job.tool == OURS
    ]
    fused, plain = check["compared"]["actor/grad_norm"]
    summary = (
        f"On {check['device']}, {check['kernel']} attention is within {check['kernel_error']:.1%} of plain attention. "
        f"A PPO step's gradient norm is {fused:.4g} with it and {plain:.4g} without."
    )
    table = _table("Work|Update MFU|Update, of the measured rate|Decode with prefill, of measured bandwidth", rows)
    return f"{summary}\n\n{table}".strip()


def _set_up(results: list[Result]) -> str:
    rows: dict[tuple[str, ...], list[str]] = {}
    for result in results:
        if versions := result.found.get("versions"):
            listed = ", ".join(f"{name} {version}" for name, version in versions.items())
            rows.setdefault((listed, result.found["host"], result.found["date"]), []).append(result.job.workload)
    return _table("Versions|Host|Date|Work", [[*key, ", ".join(dict.fromkeys(names))] for key, names in rows.items()])


def _of(results: list[Result], *workloads: str) -> list[Result]:
    return [result for workload in workloads for result in results if result.job.workload == workload]


def _rival(results: list[Result], peer: Result) -> Result | None:
    """Our result on a peer's work. One that is left from another model or other data does not count."""

    def work(job: Job) -> tuple[object, ...]:
        return job.workload, job.model, job.source, job.batch_size, job.target, job.on_gpu

    same = (result for result in results if result.job.tool == OURS and work(result.job) == work(peer.job))
    return None if peer.job.tool == OURS else next(same, None)


def _matrix_rate(results: list[Result], result: Result) -> float | None:
    if not result.job.workload.startswith("gpu"):
        return result.found["matrix_rate"]
    return next((check.found["device_rate"] for check in _of(results, "gpu_check")), None)


def _tool(result: Result) -> str:
    job, version = result.job, next(iter(result.found["versions"].values()))
    batching = ", continuous batching" * job.continuous_batching
    return OURS if job.tool == OURS else f"{job.tool} {version}, microbatch {job.microbatch}{batching}"


def _memory(result: Result) -> str:
    return f"{result.found['peak_bytes'] / 2**30:.2f} GiB"


def _table(titles: str, rows: Sequence[Sequence[object]]) -> str:
    lines = [titles.split("|"), ["---"] * (titles.count("|") + 1), *rows]
    return "\n".join(f"| {' | '.join(map(str, line))} |" for line in lines) if rows else ""
