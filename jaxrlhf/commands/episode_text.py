"""Episodes as `episodes` prints them. All that a user or a model has written stands behind a margin."""

import functools
import statistics
from collections.abc import Iterator

import tokenizers

from jaxrlhf.commands.episode_search import Found
from jaxrlhf.data.marking import CLOSE, OPEN, Spell, mark_targets
from jaxrlhf.data.messages import with_calls_as_text
from jaxrlhf.log import on_one_line
from jaxrlhf.redaction import redact
from jaxrlhf.storage.run_folder import RunFolder, reading_run
from jaxrlhf.tracking.comparison import Line, ending_of, reasons_of, reference_of


def as_text(found: Found) -> Iterator[str]:
    spell = _speller(found.run)
    earlier: Line = {}
    with reading_run(found.run):
        for line in found.shown:
            parts = [_heading(line), *_scores(line), *_content(line, earlier, spell), *_reasons(line), ""]
            yield redact("\n".join(parts), known_only=True)  # The ids still spell a key that the saved text hides.
            earlier = line
    yield _summary(found)


def _speller(run: RunFolder) -> Spell | None:
    """Decodes ids without Transformers, which takes seconds to import. None if only that can read the tokenizer."""
    file = run.description("actor") / "tokenizer.json"
    if not file.exists():
        return None
    tokenizer = tokenizers.Tokenizer.from_str(file.read_text(encoding="utf-8"))
    return functools.partial(tokenizer.decode, skip_special_tokens=False)


def _heading(line: Line) -> str:
    parts = [f"Evaluation after step {line['step']}" if line["held_out"] else f"Step {line['step']}"]
    if line["source"]:
        parts.append(f"source {line['source']}")
    parts.append(f"row {line['row']}")
    if line.get("group") is not None:
        parts.append(f"group {line['group']}")
    return on_one_line(f"=== {', '.join(parts)}")


def _scores(line: Line) -> Iterator[str]:
    parts = ["No score" if line["reward"] is None else f"Reward {_number(line['reward'])}"]
    if line.get("advantage") is not None:
        parts.append(f"advantage {_number(line['advantage'])}")
    yield ", ".join([*parts, ending_of(line) or "finished"])
    for name, value in line.get("rewards", {}).items():
        yield on_one_line(f"  {name}: {_number(value)}")
    if any(line.get("turn_rewards", ())):
        yield f"  by turn: {', '.join(map(_number, line['turn_rewards']))}"


def _content(line: Line, earlier: Line, spell: Spell | None) -> Iterator[str]:
    if spell is None:
        for message in line.get("messages") or [{"role": "assistant", "content": line["completion"]}]:
            yield _block(message["role"], with_calls_as_text(message))
        return
    for number, branch in enumerate([line, *line.get("branches", ())], 1):
        title = f"Branch {number}, prompt" if line.get("branches") else "Prompt"
        prompt = branch["prompt_ids"]
        completion = branch["completion_ids"]
        mask = branch.get("completion_mask", [1] * len(completion))
        if number == 1 and prompt == earlier.get("prompt_ids"):
            yield f"{title}: as in the episode above."
        else:
            yield _block(f"{title}, {len(prompt):,} tokens", spell(prompt))
        title = f"Then {len(completion):,} tokens, with the {sum(mask):,} sampled ones in {OPEN} {CLOSE}"
        yield _block(title, mark_targets(completion, mask, spell, before=prompt))


def _reasons(line: Line) -> Iterator[str]:
    for name, text in reference_of(line).items():
        yield _block(f"Column {name}", text)
    for name, text in reasons_of(line).items():
        yield _block(f"Reason {name}", text)


def _summary(found: Found) -> str:
    rewards = [line["reward"] for line in found.matching if line["reward"] is not None]
    counts = f"Shown: {len(found.shown):,} of {len(found.matching):,} matching episodes."
    mean = f" Their mean reward is {_number(statistics.fmean(rewards))}." if rewards else ""
    return f"{counts}{mean} Unscored: {len(found.matching) - len(rewards):,}."


def _block(title: str, text: str) -> str:
    return "\n  | ".join([f"{on_one_line(title)}:", *text.split("\n")])


def _number(value: float | None) -> str:
    return "none" if value is None else f"{value:.4g}"
