"""The JSON Lines file that a command writes."""

from collections.abc import Iterable, Sequence
from pathlib import Path
from typing import Any

from jaxrlhf import config
from jaxrlhf.errors import UserError
from jaxrlhf.storage.run_folder import to_line


class OutputFile:
    """A file whose path is checked before the work starts, and which appears only once it is whole."""

    def __init__(self, path: str, inputs: Sequence[config.Source]) -> None:
        self.path = Path(path).expanduser()
        if self.path.is_dir() or not self.path.parent.is_dir():
            raise UserError(f"--out must name a file in a folder that exists, not {path}.")
        for source in inputs:
            if isinstance(source.path, str) and self.path.resolve() == Path(source.path).resolve():
                raise UserError("--out is the same file as the data, which would be lost.")

    def write(self, lines: Iterable[dict[str, Any]]) -> int:
        """Writes the lines, and gives their number."""
        draft = self.path.with_name(f".{self.path.name}.partial")
        count = 0
        try:
            with draft.open("w", encoding="utf-8", errors="backslashreplace") as file:
                for line in lines:
                    file.write(to_line(line))
                    count += 1
            draft.replace(self.path)
        finally:
            draft.unlink(missing_ok=True)
        return count
