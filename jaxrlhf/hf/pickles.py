"""Converts PyTorch's pickled weights to safetensors, once. Its weights-only loader runs no code from a file."""

import hashlib
import pickle
import tempfile
from pathlib import Path

from etils import epath

from jaxrlhf.cache import cache_folder
from jaxrlhf.errors import UserError
from jaxrlhf.log import logger


def converted(file: epath.Path) -> epath.Path:
    """One shard's copy in the cache."""
    import safetensors.torch
    import torch

    stat = file.stat()
    key = hashlib.sha256(repr((str(file), stat.length, stat.mtime)).encode()).hexdigest()[:16]
    out = cache_folder("converted") / f"{file.stem}-{key}.safetensors"
    if out.exists():
        return epath.Path(out)
    logger.info(f"Converting {file} to {out}.")
    try:
        with file.open("rb") as stream:
            tensors = torch.load(stream, map_location="cpu", weights_only=True)
    except (pickle.UnpicklingError, RuntimeError, EOFError, OSError, KeyError) as error:
        raise UserError(
            f"{file} is damaged, or holds more than weights, which could run code. It is not read."
        ) from error
    if not isinstance(tensors, dict) or not all(isinstance(tensor, torch.Tensor) for tensor in tensors.values()):
        raise UserError(f"{file} is not a dict of named weights.")
    for name, tensor in tensors.items():  # Tied weights share their memory, which safetensors refuses.
        tensors[name] = tensor.detach().clone(memory_format=torch.contiguous_format)
    with tempfile.TemporaryDirectory(dir=out.parent) as drafts:
        draft = Path(drafts) / out.name
        safetensors.torch.save_file(tensors, draft, {"format": "pt"})
        draft.replace(out)
    return epath.Path(out)
