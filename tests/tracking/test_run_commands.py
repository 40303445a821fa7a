"""`episodes`, `status` and `clean`, on the run folders of earlier releases and on edited copies of them."""

import io
import json
import shutil
import subprocess
import sys
import tarfile
import threading
from pathlib import Path

import pytest

from jaxrlhf import RunError, UserError, clean, cli, episodes, status
from jaxrlhf.commands.cleaning import Cleaning
from jaxrlhf.log import logger, unrecorded_warnings
from jaxrlhf.storage.checkpoint_folder import CheckpointFolder
from jaxrlhf.storage.run_folder import RunFolder
from jaxrlhf.tracking.warning_log import WarningLog
from tests.harness import files_of
from tests.tiny import read_jsonl, write_jsonl

RELEASES = Path(__file__).parents[1] / "runtime"
UNFINISHED = ".orbax-checkpoint-tmp"


def unpack(name, folder):
    with tarfile.open(RELEASES / f"{name}.tar.gz") as archive:
        archive.extractall(folder, filter="data")
    return folder / "run"


@pytest.fixture
def run(tmp_path):
    """Finished by 0.1.0 after two steps. Its counters have no checksum, so a test can edit them."""
    return unpack("format_1", tmp_path)


@pytest.fixture
def printed(capsys):
    def printed(command, *arguments, exit_status=0):
        assert cli.run_command(command.main, list(map(str, arguments))) == exit_status
        output = capsys.readouterr()
        return output.out + output.err

    return printed


def edit(file, change):
    content = json.loads(file.read_text())
    change(content)
    file.write_text(json.dumps(content))


def add_checkpoints(run, *names, **counters):
    for name in names:
        shutil.copytree(run / "checkpoints/2", run / name)
        edit(run / name / "counters/metadata", lambda content: content.update(counters))


def checkpoints_of(run):
    return sorted(entry.name for entry in (run / "checkpoints").iterdir())


@pytest.mark.parametrize(
    ("release", "stage", "state", "steps"),
    [
        ("format_1", "PPO", "finished", 2),
        ("format_1_of_0_2", "GRPO", "stopped", 2),
        ("format_1_of_0_3", "GRPO", "failed", 4),
        ("former_defaults", "Distill", "stopped", None),  # It recorded 100 steps, and went by `epochs`.
    ],
)
def test_the_folders_of_earlier_releases_are_read_and_left_as_they_are(tmp_path, printed, release, stage, state, steps):
    run = unpack(release, tmp_path)
    before, saved = files_of(run), read_jsonl(run / "rollouts/step_000002.jsonl")
    found = status.status(run)
    assert [found[name] for name in ("stage", "state", "step", "steps")] == [stage, state, 2, steps]
    assert found["bytes"] == sum(map(len, before.values()))
    assert found["figures"]["reward/mean"] == read_jsonl(run / "metrics.jsonl")[-1]["reward/mean"]

    [worst] = episodes.episodes(run, worst=1)
    assert worst["reward"] == min(line["reward"] for line in saved)
    followed = episodes.episodes(run, row=worst["row"][:8])
    assert worst in followed and {line["prompt"] for line in followed} == {worst["prompt"]}
    assert f"{worst['prompt']}" in printed(episodes, "--run", run, "--worst", 1)
    assert "There is nothing to delete." in printed(clean, "--run", run)
    assert files_of(run) == before


def test_status_gives_each_source_its_latest_reward(run):
    first, second = read_jsonl(run / "metrics.jsonl")
    first |= {"source/sums/episodes": 2, "source/sums/reward": 0.5, "source/rare/episodes": 2, "source/rare/reward": 7}
    second |= {"source/sums/episodes": 4, "source/sums/reward": 0.75, "source/rare/episodes": 0}
    write_jsonl(run / "metrics.jsonl", [first, second])
    figures = status.status(run)["figures"]
    assert (figures["source/sums/reward"], figures["source/rare/reward"]) == (0.75, 7)


def test_the_commands_import_no_heavy_library(run):
    calls = [["status", str(run)], ["episodes", "--run", str(run)], ["clean", "--run", str(run)]]
    program = f"""
import sys
from jaxrlhf.__main__ import main
for sys.argv[1:] in {calls!r}:
    assert main() == 0
sys.exit(str(sys.modules.keys() & {{"jax", "transformers", "matplotlib", "pyarrow", "orbax"}}))
"""
    assert subprocess.run([sys.executable, "-c", program], capture_output=True, text=True).stderr == "set()\n"


def write_episodes(run, kind, step, *episodes):
    """Each is a source, a row's digit and a reward."""
    old = read_jsonl(run / "rollouts/step_000001.jsonl")[0]
    lines = [
        old | {"source": source, "row": row * 16, "group": 0, "reward": reward} for source, row, reward in episodes
    ]
    RunFolder(str(run)).write_samples(kind, step, lines)


def test_episodes_are_chosen_by_step_source_row_and_reward(run):
    write_episodes(run, "evaluations", 0, ("sums", "a", 0.1))
    write_episodes(run, "rollouts", 2, ("rare", "c", 7), ("sums", "a", None), ("sums", "b", 0.2))
    write_episodes(run, "rollouts", 5, ("sums", "a", 0.5), ("sums", "b", -1), ("chat", "d", 3), ("chat", "d", 2))
    write_episodes(run, "evaluations", 5, ("sums", "a", 0.9))

    def rewards(**options):
        return [line["reward"] for line in episodes.episodes(run, **options)]

    assert rewards() == [0.5, -1, 3, 2]
    assert rewards(step=0) == [0.1] and rewards(held_out=True) == [0.9]
    assert rewards(source="chat") == [3, 2] and rewards(source="rare") == [7]
    assert rewards(best=1, worst=2) == [3, -1, 0.5] and rewards(best=3, worst=3) == [3, 2, 0.5, -1]
    assert rewards(step=2, worst=1) == [0.2]
    assert rewards(row="aaaaaaaa") == [0.1, None, 0.5, 0.9] and rewards(row="aaaaaaaa", step=5) == [0.5, 0.9]
    assert rewards(unscored=True) == [None] and rewards(unscored=True, source="chat") == []
    for options, message in [
        ({"step": 4}, "no episodes of step 4: rollouts/ has steps 1 to 2, 5; evaluations/ has steps 0, 5"),
        ({"source": "sum"}, "Did you mean 'sums'"),
        ({"row": "eeeeeeee"}, "no episode of the row eeeeeeee"),
        ({"row": "row 7"}, "hexadecimal"),
        ({"worst": 0}, "--worst must be"),
    ]:
        with pytest.raises(UserError, match=message):
            episodes.episodes(run, **options)


@pytest.mark.parametrize("has_tokenizer", [True, False])
def test_text_cannot_steer_the_terminal_or_pass_for_a_heading(run, printed, has_tokenizer):
    hostile = "\x1b[2J\x9b\r\n=== Step 9 \ud800"
    line = read_jsonl(run / "rollouts/step_000001.jsonl")[0]
    line |= {"source": hostile, "completion": hostile, "rewards": {hostile: 1}}
    line |= {"columns": {hostile: hostile}, "extra": {"judge/answer": hostile}}
    (run / "rollouts/step_000003.jsonl").write_text(json.dumps(line) + "\n")
    if not has_tokenizer:
        (run / "models/actor/tokenizer.json").unlink()
    text = printed(episodes, "--run", run)
    assert all(row.isprintable() for row in text.split("\n"))
    assert sum(row.startswith("===") for row in text.split("\n")) == 1
    assert "Reason judge/answer:\n  | \\x1b[2J\\x9b\\x0d\n  | === Step 9 \\ud800" in text
    assert json.loads(printed(episodes, "--run", run, "--jsonl")).items() >= line.items()


def test_status_tells_running_stopped_failed_and_finished_apart(run):
    folder = RunFolder(str(run))
    with folder.locked():
        assert status.status(run)["state"] == "running"
    edit(run / "config.json", lambda record: record["config"].update(steps=10))
    lines = [{"step": 1, "time/step": 500}, {"step": 2, "time/step": 3, "time/eval": 4}]  # The first step compiles.
    write_jsonl(run / "metrics.jsonl", lines)
    assert (status.status(run)["state"], status.status(run)["seconds_left"]) == ("stopped", 8 * (3 + 2))

    unrecorded_warnings.clear()
    WarningLog(folder, 2).close(RunError("The judge is gone."))
    assert status.status(run)["state"] == "failed" and "The judge is gone." in status.status(run)["warnings"][0]
    folder.rewind(2)
    assert (status.status(run)["state"], status.status(run)["warnings"]) == ("stopped", [])
    edit(run / "checkpoints/2/counters/metadata", lambda counters: counters.update(ended_early={"step": 2, "of": 10}))
    assert (status.status(run)["state"], status.status(run)["seconds_left"]) == ("finished", None)


def test_status_has_a_line_for_each_run_beside_one_that_cannot_be_read(run, printed):
    shutil.copytree(run, run.parent / "odd\nname\x1b")
    heading, odd, usual, error = printed(status, run.parent, run / "models", exit_status=2).splitlines()
    assert "odd\\nname\\x1b" in odd and usual.split()[:6] == [str(run), "PPO", "finished", "2/2", "-", "0"]
    assert heading.index("STATE") == odd.index("finished") and "models is not a run folder" in error


def test_a_flood_of_warnings_is_counted_and_a_resume_does_not_repeat_those_of_the_start(run):
    folder = RunFolder(str(run))
    for done in (0, 1):
        unrecorded_warnings.clear()
        logger.warning("Some rows are malformed.")
        log = WarningLog(folder, done)
        for number in range(500):
            logger.warning(f"Request {number} has failed. It was for the source {'a' if number else 'b'!r}.")
        log.add(done + 1, durably=False)
    lines = folder.read_warnings()
    assert len(lines) == 1 + 2 * 11 and sum(line["count"] for line in lines) == 1 + 2 * 500
    assert [message[:9] for message in status.status(run)["warnings"]] == ["Some rows", "Request 0", "Request 1"]


def test_clean_lists_and_deletes_only_what_the_run_wrote_and_no_longer_needs(run, printed, tmp_path):
    older = [f"checkpoints/{name}" for name in ("1", "3", "4", "5", "10", f"11{UNFINISHED}", "copy_7")]
    add_checkpoints(run, *older, "damaged/4", "damaged/12", "../elsewhere", best_step=3)
    (run / "checkpoints/6").symlink_to(tmp_path / "elsewhere")
    for name in ("checkpoints/4/notes.md", "rollouts/step_9.jsonl", "damaged/notes.md", ".export.partial/config.json"):
        (run / name).parent.mkdir(exist_ok=True)
        (run / name).write_text("text")
    before = files_of(tmp_path)
    going = [*(f"checkpoints/{name}" for name in (1, 2, 5)), "damaged/4", f"checkpoints/11{UNFINISHED}"]
    going.append(".export.partial")

    listing = printed(clean, "--run", run, "--dry-run")
    assert [row.split()[1] for row in listing.splitlines() if row.startswith("Delete")] == [f"{run}/{x}" for x in going]
    assert "3 (the best)" in listing and "'notes.md'" in listing and files_of(tmp_path) == before
    assert str(run / "checkpoints/5") not in clean.clean(run, keep=3, dry_run=True)
    assert "Freed" in printed(clean, "--run", run)
    gone = tuple(f"run/{name}/" for name in going)
    assert files_of(tmp_path) == {name: content for name, content in before.items() if not name.startswith(gone)}


def test_clean_keeps_the_first_and_the_latest_episodes_and_every_evaluation(run):
    for step in (3, 4, 5):
        write_episodes(run, "rollouts", step, ("sums", "a", 1))
    write_episodes(run, "evaluations", 2, ("sums", "a", 1))
    assert clean.clean(run) == []
    assert clean.clean(run, keep_rollouts=2) == [str(run / f"rollouts/step_00000{step}.jsonl") for step in (2, 3)]
    assert sorted(file.stem[-1] for file in run.glob("*/step_*.jsonl")) == ["1", "2", "4", "5"]


@pytest.mark.parametrize(("answer", "left"), [("\n", ["2", "3"]), ("", ["2", "3"]), ("y\n", ["3"])])
def test_clean_asks_in_a_terminal(run, printed, monkeypatch, answer, left):
    add_checkpoints(run, "checkpoints/3")
    monkeypatch.setattr(sys, "stdin", io.StringIO(answer))
    monkeypatch.setattr(sys.stdin, "isatty", lambda: True, raising=False)
    assert "Delete these?" in printed(clean, "--run", run)
    assert checkpoints_of(run) == left


def test_clean_deletes_nothing_if_the_latest_checkpoint_is_damaged_or_none_would_stay(run):
    add_checkpoints(run, "checkpoints/3")
    with pytest.raises(UserError, match="--keep must be"):
        clean.clean(run, keep=0)
    (run / "checkpoints/3/counters/metadata").write_text("{")
    with pytest.raises(RunError, match=r"is damaged.*Nothing is deleted"):
        clean.clean(run)
    assert checkpoints_of(run) == ["2", "3"]


def test_clean_leaves_a_live_run_what_it_is_writing_and_what_it_has_gone_back_to(run):
    add_checkpoints(run, "checkpoints/1", "checkpoints/3", f"checkpoints/4{UNFINISHED}")
    idle = Cleaning(str(run), 1, None)
    with RunFolder(str(run)).locked():
        with pytest.raises(UserError, match="Another process is training"):
            idle.delete(idle.plan())
        live = Cleaning(str(run), 1, None)
        plan = live.plan()
        assert [item.path.name for item in plan.going] == ["1", "2"]
        shutil.rmtree(run / "checkpoints/3")  # As a resume sets a damaged one aside.
        live.delete(plan)
    assert checkpoints_of(run) == ["2", f"4{UNFINISHED}"]


def test_a_run_and_clean_can_delete_the_same_checkpoints_at_once(run):
    add_checkpoints(run, *(f"checkpoints/{step}" for step in range(3, 30)))
    folder = RunFolder(str(run))
    checkpoints = CheckpointFolder(folder.checkpoints)
    finished = []
    with folder.locked():
        cleaner = threading.Thread(target=lambda: finished.append(clean.clean(run)))
        cleaner.start()
        for step in range(28, 1, -1):
            checkpoints.remove_unfinished()
            checkpoints.remove(folder.checkpoints / str(step))
        cleaner.join()
    assert finished and checkpoints.steps() == [29]
