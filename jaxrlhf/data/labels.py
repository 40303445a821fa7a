"""The names of sources in metrics and saved samples."""

import re
from collections.abc import Sequence
from pathlib import PurePath

from jaxrlhf.config import Source
from jaxrlhf.config.sources import RESERVED_LABELS


def labels_of(sources: Sequence[Source]) -> list[str]:
    """For each source, its `label`, or else the shortest name from its path that tells it from the others."""
    short = [source.label or _default(source, in_full=False) for source in sources]
    labels: list[str] = []
    for source, name in zip(sources, short, strict=True):
        if source.label:
            labels.append(source.label)
            continue
        if short.count(name) > 1:
            name = _default(source, in_full=True)
        taken = {*labels, *(other.label for other in sources), *RESERVED_LABELS}
        label = name
        number = 1
        while label in taken:
            number += 1
            label = f"{name}_{number}"
        labels.append(label)
    return labels


def are_told_apart(sources: Sequence[Source]) -> bool:
    """Whether each has metrics of its own. Those of one source without a label would only repeat the totals."""
    return len(sources) > 1 or bool(sources[0].label)


def _default(source: Source, in_full: bool) -> str:
    """A label from the source's path, such as "test", or in full "gsm8k_test"."""
    parts = PurePath(source.path).parts if isinstance(source.path, str) else ()
    cleaned = (re.sub(r"(\.[a-z][a-z0-9]{1,6})+$|[*?\[\]/]|^\.+$", "", part) for part in parts)
    names = [name for name in cleaned if name]
    details = [detail for detail in (source.name, source.data_dir, source.split) if detail]
    if not in_full:
        chosen = names[-1:]
    elif details:
        chosen = names[-1:] + details
    else:
        chosen = names[-2:]
    return "_".join(chosen).replace("/", "_") or "data"
