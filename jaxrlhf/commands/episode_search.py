"""Finds the episodes that `episodes` is asked for. It needs no JAX."""

import dataclasses
import json
import re
from typing import NamedTuple

from jaxrlhf.config.checks import Count, Natural, checked
from jaxrlhf.data.examples import row_id
from jaxrlhf.errors import UserError, suggest
from jaxrlhf.storage.run_folder import RunFolder, reading_run
from jaxrlhf.tracking.comparison import Line
from jaxrlhf.tracking.history import is_own_loop, read_history

_ROW_IN_A_LINE = re.compile(rb'"row": "[0-9a-f]{16}", "group": ')


class Found(NamedTuple):
    run: RunFolder
    matching: list[Line]
    shown: list[Line]  # Those of them that `worst` and `best` leave.


@dataclasses.dataclass(frozen=True)
class Search:
    step: int | None
    source: str | None
    row: str | None
    worst: int | None
    best: int | None
    unscored: bool
    held_out: bool

    def __post_init__(self) -> None:
        checked(self.step, Natural | None, "--step")
        checked(self.worst, Count | None, "--worst")
        checked(self.best, Count | None, "--best")
        if self.unscored and (self.worst or self.best):
            raise UserError("--worst and --best rank episodes by their rewards, so they cannot go with --unscored.")
        if self.row is not None and not re.fullmatch(r"[0-9a-f]{1,16}", self.row):
            raise UserError(f"--row is {self.row!r}. Give a row's id of 16 hexadecimal digits, or its beginning.")

    def find(self, run_dir: str) -> Found:
        run = RunFolder(run_dir)
        matching: list[Line] = []
        sources: set[str] = set()
        for step, kind in self._files(run):
            if sources and not self._may_match(run.samples_as_bytes(kind, step)):
                continue
            with reading_run(run):
                lines = self._read(run, kind, step)
                matching += filter(self._matches, lines)
            sources |= {line["source"] for line in lines}
            if matching and not self.row:
                break
        if not matching:
            self._explain_absence(run, sources)
        rows = sorted({line["row"] for line in matching})
        if self.row and len(rows) > 1:
            raise UserError(f"Several rows begin with {self.row}, such as {rows[0]} and {rows[1]}. Give more of it.")
        return Found(run, matching, self._ranked(matching))

    def _files(self, run: RunFolder) -> list[tuple[int, str]]:
        """The step and kind of each file to read: oldest first if a row is followed, and otherwise newest first."""
        kinds = ["evaluations"] if self.held_out else ["rollouts", "evaluations"]
        by_kind = {kind: list(run.sample_files(kind)) for kind in kinds}
        record = run.require_record()
        if not any(by_kind.values()):
            missing = "evaluated episodes" if self.held_out else "episodes"
            raise UserError(f"{run.path} has no {missing}. {self._why_none(record)}")
        files = [(step, kind) for kind, steps in by_kind.items() for step in steps if self.step in (None, step)]
        if self.row:
            files.sort(key=lambda file: file[0])
        else:  # Evaluations stand in only where training has none, as at step 0.
            files = [file for file in reversed(files) if file[1] == files[0][1]]
        if not files:
            kept = "; ".join(f"{kind}/ has steps {_spans(steps)}" for kind, steps in by_kind.items() if steps)
            raise UserError(f"{run.path} has no episodes of step {self.step}: {kept}.")
        return files

    def _why_none(self, record: Line) -> str:
        if is_own_loop(record):
            return "Your own loop keeps those that it gives to `policy.log(metrics, episodes)`."
        if "rollout" not in record["config"]:
            return f"{record['config']['type']} samples none. `jaxrlhf preview` shows its examples with their masks."
        return "That takes eval_data or eval_fraction." if self.held_out else "No step has finished yet."

    def _may_match(self, content: bytes) -> bool:
        """A quick test of a file's bytes, since parsing every step of a long run would take minutes."""
        wanted = []
        if self.row and _ROW_IN_A_LINE.search(content):  # Earlier releases wrote no ids.
            wanted.append(f'"row": "{self.row}')
        if self.source:
            wanted.append(f'"source": {json.dumps(self.source, ensure_ascii=False)}')
        if self.unscored:
            wanted.append('"reward": null')
        return all(text.encode(errors="backslashreplace") in content for text in wanted)

    def _read(self, run: RunFolder, kind: str, step: int) -> list[Line]:
        """A file's lines, each with its step and kind, and with the keys that earlier releases did not write."""
        lines = run.read_samples(kind, step)
        for line in lines:
            line.setdefault("source", "")
            line["row"] = line.get("row") or row_id(line["prompt"], line.get("columns", {}))
            line["step"] = step
            line["held_out"] = kind == "evaluations"
        return lines

    def _matches(self, line: Line) -> bool:
        if self.unscored and line["reward"] is not None:
            return False
        return self.source in (None, line["source"]) and line["row"].startswith(self.row or "")

    def _explain_absence(self, run: RunFolder, sources: set[str]) -> None:
        """Raises if the source or the row is unknown. Finding no unscored episode is an answer, and raises nothing."""
        where = str(run.path) if self.step is None else f"Step {self.step} of {run.path}"
        if self.source is not None and self.source not in sources and not self._has_source(run):
            hint = suggest(self.source, sorted(sources)) if any(sources) else "Its episodes name no source."
            raise UserError(f"{where} has no episode of the source {self.source!r}. {hint}")
        if self.row and not self.unscored:
            raise UserError(f"{where} has no episode of the row {self.row} that matches the other options.")

    def _has_source(self, run: RunFolder) -> bool:
        """Whether the source is in a step that was skipped. That can happen only with `row` or `unscored`."""
        return bool(self.row or self.unscored) and self.source in read_history(run).sources

    def _ranked(self, lines: list[Line]) -> list[Line]:
        """The best from the highest down, and then the worst from the lowest up. None is given twice."""
        if not (self.worst or self.best):
            return lines
        ranked = sorted((line for line in lines if line["reward"] is not None), key=lambda line: -line["reward"])
        best = ranked[: self.best or 0]
        others = ranked[len(best) :]
        worst = others[::-1][: self.worst or 0]
        return best + worst


def _spans(steps: list[int]) -> str:
    """The steps as ranges, such as "1, 40 to 50"."""
    known = set(steps)
    firsts = [step for step in steps if step - 1 not in known]
    lasts = [step for step in steps if step + 1 not in known]
    spans = zip(firsts, lasts, strict=True)
    return ", ".join(str(first) if first == last else f"{first} to {last}" for first, last in spans)
