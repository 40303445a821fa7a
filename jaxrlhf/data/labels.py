"""The names of sources in metrics and saved samples."""

import re
from collections.abc import Sequence
from pathlib import PurePath

from jaxrlhf.config import Source
from jaxrlhf.config.sources import RESERVED_LABELS


def labels_of(sources: Sequence[Source]) -> list[str]:
    """Its `label`, or the shortest name from its path that tells a source from the others."""
    short = [source.label or _default(source, in_full=False) for source in sources]
    labels: list[str] = []
    for source, name in zip(sources, short, strict=True):
        label = name = name if source.label or short.count(name) == 1 else _default(source, in_full=True)
        number = 1
        while not source.label and label in (*labels, *(other.label for other in sources), *RESERVED_LABELS):
            label = f"{name}_{(number := number + 1)}"
        labels.append(label)
    return labels


def are_told_apart(sources: Sequence[Source]) -> bool:
    """Whether each has metrics of its own. Those of one source without a label would only repeat the totals."""
    return len(sources) > 1 or bool(sources[0].label)


def _default(source: Source, in_full: bool) -> str:
    """Such as "test", and in full "gsm8k_test"."""
    parts = PurePath(source.path).parts if isinstance(source.path, str) else ()
    names = [name for part in parts if (name := re.sub(r"(\.[a-z][a-z0-9]{1,6})+$|[*?\[\]/]|^\.+$", "", part))]
    details = [detail for detail in (source.name, source.data_dir, source.split) if detail]
    chosen = [*names[-1 if details else -2 :], *details] if in_full else names[-1:]
    return "_".join(chosen).replace("/", "_") or "data"
