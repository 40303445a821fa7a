import dataclasses
import re
from pathlib import Path

import pytest

from jaxrlhf import config
from scripts import config_reference

ROOT = Path(__file__).parent.parent
PAGES = [ROOT / "README.md", *sorted(ROOT.glob("docs/*.md"))]


def test_the_config_reference_is_current_and_has_every_field():
    page = config_reference.PAGE.read_text()
    assert page == config_reference.current_page(), "Run scripts/config_reference.py."
    for name in config.__all__:
        assert f"### {name}\n" in page
        assert all(f"| `{field.name}` |" in page for field in dataclasses.fields(getattr(config, name)))


@pytest.mark.parametrize("page", PAGES, ids=lambda page: page.name)
def test_links_lead_somewhere_and_python_examples_run(page):
    text = page.read_text()
    for target in re.findall(r"\]\((?!http|#)([^)#]+)", text):
        assert (page.parent / target).exists(), target
    for example in re.findall(r"```python\n(.*?)```", text, re.DOTALL):
        exec(example, names := {"config": config})
        assert "get_config" not in names or isinstance(names["get_config"](), config.Stage)
