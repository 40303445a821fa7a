"""Rewrites the manual's tables of config fields from the config classes. A test checks that they are current."""

import inspect
from pathlib import Path

from jaxrlhf import config
from jaxrlhf.config.describing import all_fields

PAGE = Path(__file__).parent.parent / "docs/reference/configs.md"
MARKER = "<!-- scripts/config_reference.py writes everything below. -->\n"
FIRST_MODULES = ("stages", "online", "offline", "sources", "parts")


def classes() -> list[type]:
    """The stages and then their parts, each module in the order of its source."""

    def place(cls: type) -> tuple[int, str, int]:
        module = cls.__module__.rpartition(".")[2]
        return (*FIRST_MODULES, module).index(module), module, inspect.getsourcelines(cls)[1]

    return sorted((getattr(config, name) for name in config.__all__), key=place)


def section(cls: type) -> str:
    """A class's table leaves out the fields that it has just as its base has them."""
    base = config.Model if cls is config.Critic else cls.__mro__[1]
    text, inherited = f"\n### {cls.__name__}\n\n{inspect.getdoc(cls)}", {}
    if base.__name__ in config.__all__:
        text, inherited = f"{text} It has the fields of [{base.__name__}](#{base.__name__.lower()}).", all_fields(base)
    rows = ""
    for name, field in all_fields(cls).items():
        if inherited.get(name) != field:
            default = "required" if field.default is None else f"`{field.default}`"
            meaning = field.meaning.replace("||", "‖")  # A bar would end the table's cell.
            rows += f"| `{name}` | {default} | {meaning} |\n"
    return text + (f"\n\n| Field | Default | Meaning |\n|---|---|---|\n{rows}" if rows else "\n")


def current_page() -> str:
    return PAGE.read_text().partition(MARKER)[0] + MARKER + "".join(map(section, classes()))


if __name__ == "__main__":
    PAGE.write_text(current_page())
