"""Data that a program hands over in memory."""

from collections.abc import Mapping
from typing import Any

from jaxrlhf.errors import UserError


class Rows:
    """A list of rows, a `datasets.Dataset`, or a dict of those by split. It is not copied."""

    def __init__(self, data: Any) -> None:
        self.data = data

    @classmethod
    def from_bare(cls, value: Any) -> "Rows":
        kinds = {kind.__name__ for kind in type(value).__mro__}  # By name, as neither library need be installed.
        if kinds & {"IterableDataset", "IterableDatasetDict"}:
            raise UserError("Data is read more than once, so it cannot be a stream. Give list(stream.take(N)).")
        if "DataFrame" in kinds:
            raise UserError("Turn the DataFrame into a data set first, as with datasets.Dataset.from_pandas(frame).")
        is_list = isinstance(value, list | tuple) and any(isinstance(row, Mapping | list | tuple) for row in value)
        if not (is_list or (kinds & {"Dataset", "DatasetDict"} and hasattr(value, "with_format"))):
            raise TypeError
        return cls(value)

    def __eq__(self, other: object) -> bool:
        return isinstance(other, Rows) and self.data is other.data

    def __hash__(self) -> int:
        return id(self.data)

    def __repr__(self) -> str:
        return f"<{type(self.data).__name__} in memory>"
