"""Which Python files belong to a model. Its folder may also hold its owner's scripts, with whatever keys they have."""

import ast
import json
from collections.abc import Iterator


def without_other_code(files: dict[str, bytes]) -> dict[str, bytes]:
    """Of a folder's Python files, keeps those that its configs name and those that these import."""
    waiting = [module for name in files if name.endswith("config.json") for module in _named_modules(files[name])]
    needed = set()
    while waiting:
        name = f"{waiting.pop()}.py"
        if name in files and name not in needed:
            needed.add(name)
            waiting += _imported_modules(files[name])
    return {name: content for name, content in files.items() if name in needed or not name.endswith(".py")}


def _named_modules(config: bytes) -> Iterator[str]:
    """The modules in a config's `auto_map`. A tokenizer's entry is a list of two classes, and either may be None."""
    auto_map = json.loads(config).get("auto_map") or {}
    entries = auto_map.values() if isinstance(auto_map, dict) else auto_map
    for entry in entries:
        classes = entry if isinstance(entry, list) else [entry]
        yield from (name.rpartition(".")[0] for name in classes if name)


def _imported_modules(source: bytes) -> Iterator[str]:
    """Transformers loads a model's code as a package, so its own files are imported relatively."""
    try:
        tree = ast.parse(source)
    except (SyntaxError, ValueError):  # It cannot run, so it imports nothing.
        return
    for node in ast.walk(tree):
        if isinstance(node, ast.ImportFrom) and node.level == 1:
            if node.module:
                yield node.module
            else:
                yield from (alias.name for alias in node.names)
