"""An export's README.md: what the model was trained from, how, and with what result."""

import json
import math
import re
import zlib
from pathlib import PurePosixPath
from typing import Any

from etils import epath

from jaxrlhf.redaction import redact
from jaxrlhf.storage.run_folder import RunFolder
from jaxrlhf.tracking.history import History, read_history
from jaxrlhf.tracking.report.settings import settings_table
from jaxrlhf.tracking.report.summary import Estimate, headline

# A card may be published, so it has no address, rubric or whole local path.
_SHOWN = re.compile(
    r"(actor|model)\.(optimizer\.learning_rate|lora\.rank|quantize)|data\[\d+\]\.path|teacher\.path"
    r"|(data\[\d+\]\.)?rewards\[\d+\]\.(name|weight|path|fn)|data\[\d+\]\.(label|max_new_tokens)"
    r"|rollout\.(prompts_per_step|samples_per_prompt|max_new_tokens|temperature|top_k|top_p)"
    r"|kl\.coef|advantage|policy_loss|loss|beta|batch_size|max_tokens|temperature|seed|curriculum\.\w+"
)
_SEAL = "<!-- jaxrlhf replaces this file at the next export, unless it has been edited. {:08x} -->\n"


def write_model_card(out: epath.Path, run: RunFolder, step: int) -> None:
    file = out / "README.md"
    if file.exists() and not _is_as_we_wrote_it(file.read_bytes()):
        return
    body = _card(run, step).encode(errors="backslashreplace")
    file.write_bytes(body + _seal(body))


def _is_as_we_wrote_it(content: bytes) -> bool:
    body = content[: -len(_seal(b""))]
    return content == body + _seal(body)


def _seal(body: bytes) -> bytes:
    return _SEAL.format(zlib.crc32(body)).encode()


def _card(run: RunFolder, step: int) -> str:
    record = redact(run.require_record())
    settings = {name: value for name, [value] in settings_table([record["config"]]).items() if value != "None"}
    base = _public(str(settings.get("actor.path") or settings["model.path"]))
    shown = {name: str(value) for name, value in settings.items() if _SHOWN.fullmatch(name)}
    shown = {name: _public(value) if name.endswith(".path") else value for name, value in shown.items()}
    lines = ["---"]
    if "/" in base:
        lines.append(f"base_model: {json.dumps(base)}")
    lines += ["tags: [jaxrlhf]", "---", ""]
    lines += [f"# {settings['stage']} on {_code(base)}", "", f"Trained with jaxrlhf up to step {step:,}.", ""]
    lines += ["| Setting | Value |", "|---|---|"]
    lines += [f"| `{name}` | {_code(value)} |" for name, value in shown.items()]
    history = read_history(run)
    up_to_step = History({name: values[history.steps <= step] for name, values in history.columns.items()})
    changes = headline(up_to_step)
    if changes:
        lines += ["", "| Result | Before | After | Measured on |", "|---|---|---|---|"]
        lines += [f"| {_cell(x.title)} | {_figure(x.before)} | {_figure(x.after)} | {x.basis} |" for x in changes]
    return "\n".join([*lines, *_usage(record), "", ""])


def template_defaults(record: dict[str, Any]) -> dict[str, Any]:
    """The `chat_template_kwargs` of the source that a run trains on most."""
    return _variables_by_share(record)[0]


def _variables_by_share(record: dict[str, Any]) -> list[dict[str, Any]]:
    """Each source's template variables, the largest source first. Among equals, one that sets any comes first."""
    sources = record["config"].get("data")
    if not sources:  # A `Policy` has none.
        return [{}]
    # Earlier releases recorded only the config.
    prompting = record.get("prompting") or [{"share": source["weight"], "variables": {}} for source in sources]
    found = [
        (rows["share"], json.loads(source.get("chat_template_kwargs") or "{}") | rows["variables"])
        for source, rows in zip(sources, prompting, strict=True)
    ]
    return [variables for _, variables in sorted(found, key=lambda each: (-each[0], not each[1]))]


def _usage(record: dict[str, Any]) -> list[str]:
    """What it takes to prompt the model as it was trained."""
    lines = []
    settings = record["config"]
    sources = settings.get("data", [])
    defaults, *of_others = _variables_by_share(record)
    for prompt in dict.fromkeys(source["system_prompt"] for source in sources if source.get("system_prompt")):
        lines += _block("It was trained with this system prompt, which the caller must give:", prompt)
    if defaults:
        lines += _block("Its chat template has these variables of the run as its defaults:", _json(defaults))
    for others in dict.fromkeys(_json(variables) for variables in of_others if variables != defaults):
        lines += _block("Part of the data had these `chat_template_kwargs`:", others)
    stop = settings.get("rollout", {}).get("stop")
    if stop:
        lines += _block("Its turns ended at these stop strings, which the caller must give:", _json(stop))
    return ["", "## Use", *lines] if lines else []


def _block(title: str, text: str) -> list[str]:
    """The fence is longer than any in the text."""
    fence = "```" + max(re.findall("`+", text), key=len, default="")
    return ["", title, "", fence, text, fence]


def _json(value: Any) -> str:
    return json.dumps(value, ensure_ascii=False)


def _public(path: str) -> str:
    """A Hub name as it is, and of anything else only its last part."""
    is_on_hub = re.fullmatch(r"[\w-][\w.-]*/[\w.-]+", path) and not epath.Path(path).exists()
    return path if is_on_hub else PurePosixPath(path).name


def _code(text: str) -> str:
    """Markdown that shows it as text, in a table too."""
    return "`" + re.sub(r"[`|\s]+", " ", text) + "`"


def _cell(text: str) -> str:
    """Escapes Markdown's special characters, as a title may hold a source's label."""
    return re.sub(r"([^\w ])", r"\\\1", text)


def _figure(estimate: Estimate | None) -> str:
    if estimate is None:
        return ""
    return f"{estimate.value:.3g}" + ("" if math.isnan(estimate.error) else f" ± {estimate.error:.2g}")
