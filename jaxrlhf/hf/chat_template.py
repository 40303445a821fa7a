"""Writes a run's template variables into its chat template, the one place where every server finds them."""

import re
from typing import Any


def with_template_defaults(files: dict[str, bytes], variables: dict[str, Any]) -> dict[str, bytes]:
    """A model folder's files, in which each chat template has these defaults. A caller's own values still win."""
    templates = {name: content.decode() for name, content in files.items() if name.endswith(".jinja")}
    return files | {name: _with_defaults(template, variables).encode() for name, template in templates.items()}


def _with_defaults(template: str, variables: dict[str, Any]) -> str:
    # Jinja reads Python's literals. Transformers has it drop the line break after a tag, so these lines print nothing.
    lines = [
        f"{{% if {name} is not defined or {name} is none %}}{{% set {name} = {value!r} %}}{{% endif %}}\n"
        for name, value in variables.items()
        if name.isidentifier() and re.search(rf"\b{name}\b", template)
    ]
    return "".join(lines) + template
