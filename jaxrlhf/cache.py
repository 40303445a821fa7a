"""Where work that can be redone is kept between runs."""

import os
from pathlib import Path

from jaxrlhf.errors import UserError


def cache_folder(purpose: str) -> Path:
    """A folder under `$JAXRLHF_CACHE`, or else under the user's cache folder. It is safe to delete."""
    user_cache = Path(os.environ.get("XDG_CACHE_HOME") or Path.home() / ".cache")
    folder = Path(os.environ.get("JAXRLHF_CACHE") or user_cache / "jaxrlhf").expanduser() / purpose
    try:
        folder.mkdir(parents=True, exist_ok=True)
    except OSError as error:
        raise UserError(
            f"Cannot make the cache folder {folder}: {error.strerror}. Set JAXRLHF_CACHE to a folder with room."
        ) from error
    return folder
