"""From a source to a `Dataset`: reads, tokenises, counts and caches."""

import contextlib
import dataclasses
import functools
import hashlib
import importlib.metadata
import itertools
import json
import shutil
import sys
import tempfile
import zlib
from collections.abc import Iterator, Sequence
from pathlib import Path
from typing import Any, Literal

from jaxrlhf.cache import cache_folder
from jaxrlhf.config import Source
from jaxrlhf.config.sources import TASK_FIELDS
from jaxrlhf.data import tokenizing
from jaxrlhf.data.columns import uses_of_columns
from jaxrlhf.data.dataset import Dataset, DatasetWriter, Example, sequences_of
from jaxrlhf.data.examples import Message, ToolsByEnvironment, row_id
from jaxrlhf.data.feedback import require_two_labels
from jaxrlhf.data.layouts import Row, needs_prompt
from jaxrlhf.data.mapped_rows import MappedRows
from jaxrlhf.data.skipping import GIVE_UP_AFTER, BadRow, Skipped, Tally, TooLong
from jaxrlhf.data.sources import Reader
from jaxrlhf.data.tokenizer import MOST_CHARACTERS_PER_TOKEN, TemplateRefusal, Tokenizer
from jaxrlhf.data.tool_calls import require_sound_calls
from jaxrlhf.errors import RunError, UserError
from jaxrlhf.log import logger

Kind = Literal["prompts", "demonstrations", "reward_pairs", "dpo_pairs", "labelled"]
_PARTS = {
    "prompts": ("prompt",),
    "demonstrations": ("prompt", "reply"),
    **dict.fromkeys(("reward_pairs", "dpo_pairs", "labelled"), ("prompt", "reply", "rejected")),
}

_REPORT_EVERY = 100_000


class _NeedsTemplate(Exception):
    """A conversation has met a tokenizer without a chat template."""


@dataclasses.dataclass(frozen=True)
class Recipe:
    source: Source
    tokenizer: Tokenizer
    kind: Kind
    max_tokens: int
    vocab_size: int
    margin_column: str | None = None
    tools: ToolsByEnvironment | None = None  # With these, prompts begin several turns.


def prepare(recipe: Recipe) -> tuple[Dataset, Tally]:
    """The source's rows as examples of one kind, from the cache if they are there, and what was kept and dropped."""
    found = Reader(recipe.source)
    try:
        with _mapped(found, recipe.source) as reader:
            with contextlib.suppress(_NeedsTemplate):
                return _load_or_build(reader, recipe)
            # Start again, so that string rows before the first conversation get the template too.
            tokenizing.ensure_template(recipe.tokenizer)
            return _load_or_build(reader, recipe)
    except OSError as error:
        raise RunError(f"Cannot cache prepared data: {error}. Set JAXRLHF_CACHE to a folder with room.") from error


@contextlib.contextmanager
def _mapped(reader: Reader, source: Source) -> Iterator[Reader | MappedRows]:
    if source.map_fn and isinstance(source.path, str):  # Rows in memory are not cached.
        with tempfile.TemporaryFile(dir=cache_folder("data")) as file:
            yield MappedRows(reader, file, may_give_up=source.max_bad_fraction < 1)
    else:
        yield reader


def _load_or_build(reader: Reader | MappedRows, recipe: Recipe) -> tuple[Dataset, Tally]:
    for_agent = needs_prompt(recipe.source.agent) if recipe.source.agent else None
    options = (recipe.kind, recipe.max_tokens, recipe.vocab_size, recipe.margin_column, recipe.tools, for_agent)
    content_hash = reader.fingerprint()
    key = cache_key(recipe.source, content_hash, recipe.tokenizer, options) if content_hash else None
    entry = cache_folder("data") / key if key else None
    if entry and entry.exists():
        try:
            return _load(entry, recipe.source)
        except UserError:
            raise
        except (OSError, ValueError):
            logger.warning(f"The prepared data in {entry} is damaged, so it is made again.")
            shutil.rmtree(entry, ignore_errors=True)

    draft = Path(tempfile.mkdtemp(prefix="draft-", dir=cache_folder("data")))
    try:
        _build(draft, reader, recipe)
        if entry:
            with contextlib.suppress(OSError):  # Another process has finished the same work first.
                draft.rename(entry)
        return _load(entry if entry and not draft.exists() else draft, recipe.source)
    finally:
        shutil.rmtree(draft, ignore_errors=True)  # A memory map outlives its file.


def cache_key(source: Source, content_hash: str, tokenizer: Tokenizer, options: tuple[Any, ...]) -> str:
    """Names prepared data by all that went into it, so that a stale entry is never found.

    `content_hash` is of the files, or of the rows that `map_fn` has made of them.
    """
    # The path is in the key because the stored counts name files. These others change no example, or are in `options`.
    unset: dict[str, Any] = dict.fromkeys(("map_fn", "label", *TASK_FIELDS))
    settings = dataclasses.replace(source, weight=1.0, max_bad_fraction=0.0, max_long_fraction=0.0, **unset)
    parts = (_code_version(), content_hash, tokenizer.fingerprint(), settings, options)
    return hashlib.sha256(ascii(parts).encode()).hexdigest()[:32]


@functools.cache
def _code_version() -> str:
    code = b"".join(path.read_bytes() for path in sorted(Path(__file__).parent.glob("*.py")))
    libraries = [importlib.metadata.version(name) for name in ("transformers", "tokenizers")]
    return f"{hashlib.sha256(code).hexdigest()} {libraries} {sys.version_info[:2]}"


def _load(folder: Path, source: Source) -> tuple[Dataset, Tally]:
    if (folder / "checksum").read_text() != _checksum(folder):
        raise ValueError("The files do not match their checksum.")
    tally = Tally(**json.loads((folder / "tally.json").read_text()))
    tally.check(source.title, source.max_bad_fraction)
    require_two_labels(tally.notes, source.title)
    return Dataset(folder), tally


def _build(folder: Path, reader: Reader | MappedRows, recipe: Recipe) -> None:
    source = recipe.source
    tally = Tally()
    with contextlib.closing(DatasetWriter(folder)) as writer:
        for count, (location, row) in enumerate(reader.rows(), start=1):
            try:
                if isinstance(row, Skipped):
                    raise row
                if recipe.kind == "prompts" and recipe.tools is not None:
                    row = tokenizing.with_tools(row, source, recipe.tokenizer, recipe.tools)
                examples = _to_examples(row, recipe)
                prompt_key = _prompt_key(row)
                for example in examples:
                    writer.add(example, prompt_key)
                tally.keep(row.notes, uses_of_columns(row, _PARTS[recipe.kind]))
                if not tokenizing.is_raw(row, source):
                    tally.note_variables(tokenizing.template_options(row, source))
            except Skipped as why:
                tally.skip(location, why)
            except TemplateRefusal as error:
                tally.skip(location, BadRow("the chat template refuses it", f"{error.__cause__!s:.200}"))
            except UserError as error:
                raise UserError(f"{location}: {error}") from error
            if count == GIVE_UP_AFTER == sum(tally.bad.values()) and source.max_bad_fraction < 1:
                tally.check(f"The start of {source.title}", source.max_bad_fraction)
            if count % _REPORT_EVERY == 0:
                logger.info(f"{source.title}: {count:,} rows read so far.")
        tally.check(source.title, source.max_bad_fraction)
    (folder / "tally.json").write_text(json.dumps(dataclasses.asdict(tally)))
    (folder / "checksum").write_text(_checksum(folder))


def _checksum(folder: Path) -> str:
    checksum = 0
    for name in ("examples.arrow", "summary.json", "tally.json"):
        with (folder / name).open("rb") as file:
            while block := file.read(1 << 20):
                checksum = zlib.crc32(block, checksum)
    return str(checksum)


def _to_examples(row: Row, recipe: Recipe) -> Sequence[Example]:
    source = recipe.source
    tokenizer = recipe.tokenizer
    limit = recipe.max_tokens
    if not tokenizer.has_template and not tokenizing.is_raw(row, source):
        tokenizer.require_base_model()
    if row.form == "messages" and not tokenizer.has_template:
        raise _NeedsTemplate
    if not tokenizer.has_legacy_rules:
        require_sound_calls(itertools.chain(row.prompt, *_replies_used(row, recipe.kind)))
    if _characters_used(row, recipe.kind) > MOST_CHARACTERS_PER_TOKEN * limit:
        raise TooLong(limit)

    examples: Sequence[Example]
    match recipe.kind:
        case "prompts":
            examples = [tokenizing.to_prompt(row, source, tokenizer)]
        case "demonstrations":
            examples = tokenizing.to_demonstrations(row, source, tokenizer, limit)
        case "reward_pairs":
            examples = [tokenizing.to_reward_pair(row, source, tokenizer, recipe.margin_column)]
        case "dpo_pairs":
            examples = [tokenizing.to_dpo_pair(row, source, tokenizer, recipe.margin_column)]
        case "labelled":
            examples = tokenizing.to_labelled(row, source, tokenizer)

    sequences = [ids for example in examples for ids in sequences_of(example)]
    longest = max(map(len, sequences))
    if longest > limit:
        raise TooLong(limit, f"it has {longest:,}")
    for ids in sequences:
        tokenizer.check_ids(ids, recipe.vocab_size)
    return examples


def _replies_used(row: Row, kind: Kind) -> list[list[Message]]:
    if kind == "prompts":
        return []
    return row.replies[:1] if kind == "demonstrations" else row.replies[:2]


def _characters_used(row: Row, kind: Kind) -> int:
    """The size of the row's longest sequence, or 0 for text that is split to fit."""
    if kind == "demonstrations" and row.form == "text":
        return 0
    replies = _replies_used(row, kind)
    return max(sum(len(turn["content"]) for turn in row.prompt + reply) for reply in replies or [[]])


def _prompt_key(row: Row) -> int:
    """A hash of the prompt, the same in any layout and under any system prompt."""
    contents = [turn["content"].strip() for turn in row.prompt if turn["role"] != "system"]
    if not any(contents):  # Rows without a prompt have nothing in common.
        contents = [turn["content"] for reply in row.replies for turn in reply]
    if not (row.prompt or row.replies):  # An agent makes the prompt of its columns.
        contents = ["columns", row_id([], row.columns)]
    return int.from_bytes(hashlib.blake2b("\0".join(contents).encode(), digest_size=8).digest())
