"""Rewrites the tables of fields in docs/configs.md from the config classes. A test checks that they are current."""

import ast
import dataclasses
import inspect
import itertools
from pathlib import Path

from jaxrlhf import config

PAGE = Path(__file__).parent.parent / "docs" / "configs.md"
MARKER = "<!-- scripts/config_reference.py writes everything below. -->\n"
CLASSES = """Stage Online PPO GRPO Offline SFT RewardTraining DPO Model Critic Optimizer LoRA Source Rollout JaxSampler
    KL Pretrain Reward RewardModel RewardFunction SimilarityReward RemoteReward Mesh Checkpoint"""


def own_fields(cls: type) -> dict[str, tuple[str, str]]:
    """The default and the docstring of each field that a class, or a base without a table of its own, declares."""
    base = cls.__mro__[1]
    found = own_fields(base) if base.__name__.startswith("_") and cls is not config.Critic else {}
    [definition] = ast.parse(inspect.getsource(cls)).body
    for line, following in itertools.pairwise(definition.body):
        if isinstance(line, ast.AnnAssign) and isinstance(following, ast.Expr):
            default = "required" if line.value is None else f"`{ast.unparse(line.value)}`"
            found[ast.unparse(line.target)] = (default, following.value.value)
    return found


def section(name: str) -> str:
    cls = getattr(config, name)
    base = "Model" if cls is config.Critic else cls.__mro__[1].__name__
    text = f"\n### {name}\n\n{cls.__doc__}" + (f" It has the fields of [{base}](#{base.lower()})." * (base in CLASSES))
    first = next((field.name for field in dataclasses.fields(cls) if not field.kw_only), None)
    fields = sorted(own_fields(cls).items(), key=lambda item: item[0] != first)
    rows = "".join(f"| `{field}` | {default} | {meaning} |\n" for field, (default, meaning) in fields)
    return text + (f"\n\n| Field | Default | Meaning |\n|---|---|---|\n{rows}" if rows else "\n")


def current_page() -> str:
    return PAGE.read_text().partition(MARKER)[0] + MARKER + "".join(map(section, CLASSES.split()))


if __name__ == "__main__":
    PAGE.write_text(current_page())
