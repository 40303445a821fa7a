"""Packs all that a worker needs into one archive, so that no argument or token passes through a command line."""

import dataclasses
import hashlib
import io
import os
import tarfile
from collections.abc import Iterable, Iterator, Mapping, Sequence
from pathlib import Path

from tpu_scripts.messages import UsageError

_CHECKOUT = Path(__file__).resolve().parent.parent
_PROJECT = ("jaxrlhf", "configs", "tpu_scripts", "setup.cfg", "constraints", "pyproject.toml", "README.md", "LICENSE")
_TOKENS = ("HF_TOKEN", "WANDB_API_KEY")
_MAX_BYTES = 2**30


@dataclasses.dataclass(frozen=True)
class Job:
    folder: Path  # The config's folder. Its copy is the working folder on the workers.
    arguments: Sequence[str]  # For `jaxrlhf.train`.
    environment: Mapping[str, str] = dataclasses.field(repr=False)

    @property
    def id(self) -> str:
        """The same for the same command, which is how a launcher knows its own run."""
        return hashlib.sha256(_nul_terminated(self.arguments)).hexdigest()[:12]


def describe_job(config: str, run_dir: str, arguments: Sequence[str], variables: Sequence[str]) -> Job:
    """Refuses here what would otherwise fail only after the slice is paid for."""
    path = Path(config) if Path(config).is_file() else _CHECKOUT / "configs" / f"{config}.py"
    if not path.is_file():
        raise UsageError(f"{config!r} is neither a config file nor the name of a shipped config.")
    if not run_dir.startswith("gs://"):
        raise UsageError(f"--run-dir must be on gs://, since a slice's disks go with it. Got {run_dir!r}.")
    folder = path.resolve().parent
    for argument in arguments:
        field, _, value = argument.partition("=")
        if field == "--config.run_dir":
            raise UsageError("Give the run folder as --run-dir only.")
        if field.endswith(".path") and _stays_behind(value, folder):
            raise UsageError(f"The workers would not have {value}. Put it in {folder} and give its path from there.")
    for name in variables:
        if name == "TPU_SKIP_MDS_QUERY":
            raise UsageError("TPU_SKIP_MDS_QUERY would stop the hosts from finding each other.")
        if not (name.isidentifier() and name in os.environ):
            # The argument is not repeated, since it may be NAME=SECRET.
            raise UsageError("--env takes only the name of a variable that is set in this shell.")
    environment = _tokens() | {name: os.environ[name] for name in variables}
    return Job(folder, [f"--config={path.resolve().name}", f"--config.run_dir={run_dir}", *arguments], environment)


def pack(job: Job, archive: Path) -> None:
    files = {f"code/{file.relative_to(_CHECKOUT)}": file for name in _PROJECT for file in _files(_CHECKOUT / name)}
    size = 0
    for file in _files(job.folder):
        files[f"inputs/{file.relative_to(job.folder)}"] = file
        size += file.stat().st_size
        if size > _MAX_BYTES:
            raise UsageError(
                f"{job.folder} holds over 1 GiB, and the config's folder goes to every worker. "
                "Give the config a folder of its own, and keep large data on gs:// or the Hub."
            )
    notes = {
        "id": job.id.encode(),
        "arguments": _nul_terminated(job.arguments),
        "environment": _nul_terminated(f"{name}={value}" for name, value in job.environment.items()),
    }
    archive.touch(mode=0o600)  # scp gives the workers' copies the same mode.
    with tarfile.open(archive, "w:gz", compresslevel=1, dereference=True) as tar:
        for name, file in files.items():
            tar.add(file, name)
        for name, content in notes.items():
            entry = tarfile.TarInfo(name)
            entry.size = len(content)
            entry.mode = 0o600
            tar.addfile(entry, io.BytesIO(content))


def hide_tokens(text: str, job: Job | None = None) -> str:
    """Replaces each variable's value with its name, since a reward function or a library may print its environment."""
    variables = job.environment if job else _tokens()
    for name, value in variables.items():
        if len(value) >= 8:  # Shorter values are switches, and would match all over a log.
            text = text.replace(value, f"${name}")
    return text


def _tokens() -> dict[str, str]:
    """The tokens in the shell, and the one that `hf auth login` has stored if the Hub's own client would use it."""
    tokens = {name: os.environ[name] for name in _TOKENS if os.environ.get(name)}
    home = os.environ.get("HF_HOME") or Path(os.environ.get("XDG_CACHE_HOME") or "~/.cache", "huggingface")
    stored = Path(os.environ.get("HF_TOKEN_PATH") or Path(home, "token")).expanduser()
    is_withheld = os.environ.get("HF_HUB_DISABLE_IMPLICIT_TOKEN", "").upper() in ("1", "ON", "YES", "TRUE")
    if "HF_TOKEN" not in tokens and not is_withheld and stored.is_file():
        tokens["HF_TOKEN"] = stored.read_text().strip()
    return tokens


def _stays_behind(value: str, folder: Path) -> bool:
    """Whether a path means something on this machine that it will not mean on a worker."""
    if os.path.isabs(value) or value.startswith(".."):
        return os.path.exists(value) or os.path.exists(folder / value)
    return os.path.exists(value) and not os.path.exists(folder / value)


def _files(path: Path) -> Iterator[Path]:
    if path.is_file():
        yield path
    elif path.is_dir():
        for child in sorted(path.iterdir()):
            unwanted = child.name.startswith(".") or child.name in ("runs", "__pycache__")
            if not unwanted and not (child / "pyvenv.cfg").exists():
                yield from _files(child)


def _nul_terminated(items: Iterable[str]) -> bytes:
    return b"".join(os.fsencode(item) + b"\0" for item in items)
