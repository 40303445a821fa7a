"""Finds a model's files: in a folder, a run or a bucket, or on the Hub. Weights are downloaded when asked for."""

import errno
import functools
import hashlib
import importlib.util
import json
import os
import tempfile
from collections.abc import Sequence
from pathlib import Path
from typing import Any

import huggingface_hub
from etils import epath
from huggingface_hub import constants, errors
from huggingface_hub.utils import tqdm

from jaxrlhf.cache import cache_folder
from jaxrlhf.errors import RunError, UserError
from jaxrlhf.hf.pickles import converted
from jaxrlhf.hf.run_models import run_model
from jaxrlhf.storage.run_folder import open_folder

_SMALL_FILES = ("*.json", "*.txt", "*.jinja", "*.model", "*.tiktoken")
_ON_PICKLES = (
    " Pickled weights (.bin) are read only where PyTorch is installed. Install it, or convert them elsewhere: load the "
    "model with its Transformers class, as in AutoModelForCausalLM.from_pretrained(NAME), and call "
    "save_pretrained(FOLDER) on it and on its tokenizer."
)


class _NoProgressBar(tqdm):
    def __init__(self, *arguments: Any, **options: Any) -> None:
        super().__init__(*arguments, **options | {"disable": True})


class ModelFiles:
    """`local` is a folder on this machine with at least the config and the tokenizer.

    `address` is a name for the model that holds from any working folder.
    """

    def __init__(self, path: str, revision: str | None = None, *, with_code: bool = False) -> None:
        self.name = path
        self.commit: str | None = None
        patterns = (*_SMALL_FILES, "*.py") if with_code else _SMALL_FILES
        of_run = run_model(path, with_code=with_code)
        self.run = of_run.run if of_run else None
        path = of_run.folder if of_run else path
        if "://" in path:
            self.local = _copy_small_files(open_folder(path), patterns)
        elif Path(path).expanduser().is_dir():
            self.local = Path(path).expanduser().resolve()
            path = str(self.local)
        else:
            self.local = self._download(patterns, revision)
            self.commit = self.local.name
        self.address = of_run.address if of_run else path
        self._folder = epath.Path(self.local if self.commit else path)

    def read_json(self, file: str) -> dict[str, Any] | None:
        if not (self.local / file).is_file():
            return None
        try:
            return json.loads((self.local / file).read_text(encoding="utf-8"))
        except ValueError as error:
            raise UserError(f"{self.name}: {file} is not valid JSON: {error}") from error

    @functools.cached_property
    def weight_files(self) -> list[epath.Path]:
        is_adapter = (self.local / "adapter_config.json").is_file()
        names = ["adapter_model.safetensors"] if is_adapter else self._shards("model.safetensors")
        missing = self._fetch(names)
        if not missing:
            return [self._folder / name for name in names]
        if len(names) > 1:
            raise UserError(f"{self.name} has no {missing}.")
        if importlib.util.find_spec("torch") is None:
            raise UserError(f"{self.name} has no {missing}.{_ON_PICKLES}")
        pickles = ["adapter_model.bin"] if is_adapter else self._shards("pytorch_model.bin")
        missing_pickle = self._fetch(pickles)
        if missing_pickle:
            raise UserError(f"{self.name} has neither {missing} nor {missing_pickle}.")
        return [converted(self._folder / name) for name in pickles]

    def _fetch(self, names: list[str]) -> str | None:
        """Downloads these files if needed. Returns the first name that the model lacks, or None."""
        if self.commit and not all((self.local / name).exists() for name in names):
            self._download(names, self.commit, show_progress=True)
        return next((name for name in names if not (self._folder / name).exists()), None)

    def _shards(self, whole: str) -> list[str]:
        index = self.read_json(f"{whole}.index.json")
        return sorted(set(index["weight_map"].values())) if index else [whole]

    def _download(self, patterns: Sequence[str], revision: str | None, *, show_progress: bool = False) -> Path:
        if self.name.startswith((".", "/", "~")) or self.name.count("/") > 1 or Path(self.name).exists():
            raise UserError(f"There is no model folder {self.name}.")
        bar = None if show_progress else _NoProgressBar
        try:
            folder = huggingface_hub.snapshot_download(
                self.name, revision=revision, allow_patterns=list(patterns), ignore_patterns="*/*", tqdm_class=bar
            )
        except Exception as error:  # Those of the HTTP clients and of the Xet downloader share no base class.
            raise _download_failure(self.name, error) from error
        return Path(folder)


def _download_failure(name: str, error: BaseException) -> Exception:
    """Names the cause, which the Hub's client often wraps in an error about its own cache."""
    chain = [error]
    cause = error.__cause__
    while cause:
        chain.append(cause)
        cause = cause.__cause__
    answered = next((link for link in chain if isinstance(link, errors.HfHubHTTPError)), None)
    status = answered.response.status_code if answered else None
    lines = str(answered or error).strip().splitlines()
    reason = lines[0] if lines else type(error).__name__
    if any(os.strerror(code) in str(link) for link in chain for code in (errno.ENOSPC, errno.EDQUOT)):
        return RunError(
            f"{name} does not fit on the disk that holds {constants.HF_HUB_CACHE}. Free some space, set HF_HOME to a "
            "folder on a larger disk, or copy the model to a bucket, from which each host reads only its own part."
        )
    if status == 429:
        return RunError(
            f"The Hub's rate limit stopped the download of {name}. Run the same command again in five minutes. The "
            "limit is higher with a token (`hf auth login`, or HF_TOKEN), and a folder or a bucket has none."
        )
    if isinstance(answered, errors.GatedRepoError):
        return UserError(f"{name} is gated. Accept its terms on the Hub, then run `hf auth login`.")
    if isinstance(answered, errors.RevisionNotFoundError):
        return UserError(f"The Hub has {name}, but not that `revision` of it.")
    if status in (401, 403, 404) or isinstance(error, errors.HFValidationError):
        return UserError(f"{name!r} is not a folder, and the Hub gave no such model ({reason}).")
    return UserError(f"{name!r} is not a folder, and downloading it from the Hub failed ({reason}).")


def _copy_small_files(remote: epath.Path, patterns: tuple[str, ...]) -> Path:
    """The copy is named after its content, so it is never stale, and never changes under a process that reads it."""
    if not remote.is_dir():
        raise UserError(f"There is no model folder {remote}.")
    wanted = [file for file in sorted(remote.iterdir()) if any(Path(file.name).match(one) for one in patterns)]
    contents = {file.name: file.read_bytes() for file in wanted}
    digests = [(name, hashlib.sha256(content).hexdigest()) for name, content in contents.items()]
    local = cache_folder("models") / hashlib.sha256(repr(digests).encode()).hexdigest()[:16]
    local.mkdir(exist_ok=True)
    with tempfile.TemporaryDirectory(dir=local.parent) as drafts:
        for name, content in contents.items():
            (Path(drafts) / name).write_bytes(content)
            (Path(drafts) / name).replace(local / name)
    return local
