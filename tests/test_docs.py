import argparse
import dataclasses
import re
import shlex
import shutil
from pathlib import Path

import pytest

import jaxrlhf
from jaxrlhf import cli, config
from jaxrlhf.batching.packing import pack
from jaxrlhf.batching.sequences import TokenSequence
from jaxrlhf.batching.shapes import BatchShape
from jaxrlhf.config.describing import settings_of
from jaxrlhf.config.loading import SHIPPED_CONFIGS, load_config
from scripts import config_reference
from tests.commands import run_here, shrunk
from tests.harness import online_config, pair_rows
from tests.tiny import write_jsonl

ROOT = Path(__file__).parent.parent
PAGES = [ROOT / "README.md", ROOT / "CHANGELOG.md", *sorted(ROOT.glob("docs/**/*.md"))]


def test_the_config_reference_is_current_and_has_every_field():
    page = config_reference.PAGE.read_text()
    assert page == config_reference.current_page(), "Run scripts/config_reference.py."
    for name in config.__all__:
        assert f"### {name}\n" in page
        assert all(f"| `{field.name}` |" in page for field in dataclasses.fields(getattr(config, name)))


@pytest.mark.parametrize("page", PAGES, ids=lambda page: page.name)
def test_python_examples_run(page):
    """As in a notebook, a block may use what an earlier one on its page has defined."""
    names = {"config": config}
    for example in re.findall(r"```python\n(.*?)```", page.read_text(), re.DOTALL):
        exec(example, names)
        assert "get_config" not in names or isinstance(names.pop("get_config")(), config.Stage)


def shell_commands():
    """The words of each command of ours in a `sh` block, from the command's name on."""
    for page in PAGES:
        for block in re.findall(r"```sh\n(.*?)```", page.read_text(), re.DOTALL):
            for line in block.replace("\\\n", " ").splitlines():
                if found := re.match(r"(?:\w+=\S+ )*(?:jaxrlhf |python -m jaxrlhf[. ])(.*)", line.strip()):
                    words = shlex.split(found[1], comments=True)
                    yield pytest.param(words, id=f"{page.stem}: {' '.join(words)}")


COMMANDS = list(shell_commands())
SAVED_FILE = re.compile(r"[Ss]ave (?:this|it)\s+as\s+`([\w.]+)`:\n\n```\w+\n(.*?)```", re.DOTALL)
READERS_FILES = {name: text for page in PAGES for name, text in SAVED_FILE.findall(page.read_text())}


def values_of(flag, words):
    return [words[index + 1] for index, word in enumerate(words) if word == flag]


@pytest.fixture
def readers_folder(words, tmp_path, monkeypatch):
    """A working folder with the files that the manual says to save. Any other config is a copy of the quick start."""
    monkeypatch.chdir(tmp_path)
    shutil.copytree(SHIPPED_CONFIGS, "configs")
    for name in values_of("--config", words):
        if name.endswith(".py") and not name.startswith(("configs/", "/", "~")):
            Path(name).parent.mkdir(parents=True, exist_ok=True)
            shutil.copy("configs/ppo.py", name)
    for name, text in READERS_FILES.items():
        Path(name).write_text(text)


@pytest.mark.parametrize("words", COMMANDS)
@pytest.mark.usefixtures("readers_folder")
def test_shell_commands_parse_and_their_configs_load(words, monkeypatch, capsys):
    def then_exit(parse):
        def parse_and_exit(*arguments):
            parse(*arguments)
            raise SystemExit(0)

        return parse_and_exit

    monkeypatch.setattr(cli, "parse_with_config", then_exit(cli.parse_with_config))
    monkeypatch.setattr(argparse.ArgumentParser, "parse_args", then_exit(argparse.ArgumentParser.parse_args))
    with pytest.raises(SystemExit, match="0"):
        run_here(*words)
        pytest.fail(capsys.readouterr().err)


def runs_anywhere(words):
    """Those that need other hosts, a bucket, a service, an earlier run or the TPU compiler are only parsed.

    So are those that only train an example, which test_examples.py does.
    """
    if re.fullmatch(r"train --config examples/\w+\.py( --config.steps=\d+)?", " ".join(words)):
        return False
    elsewhere = re.search(r"--coordinator|--help|://|vllm|engine|wandb|mesh|run_dir=[/~]", " ".join(words), re.I)
    elsewhere = elsewhere or {"--fork", "--model", "--row"} & set(words)
    return words[0] in ("train", "evaluate", "preview", "export", "report", "episodes", "clean") and not elsewhere


@pytest.fixture(scope="module")
def finished_run(zoo, tmp_path_factory):
    folder = tmp_path_factory.mktemp("finished")
    return jaxrlhf.run(online_config(config.PPO, zoo, folder, steps=1)).parent


@pytest.mark.slow
@pytest.mark.parametrize("words", [command for command in COMMANDS if runs_anywhere(*command.values)])
@pytest.mark.usefixtures("readers_folder", "few_devices")
def test_shell_commands_run_on_tiny_models(words, zoo, tmp_path, monkeypatch, capsys, request):
    def load_tiny(name, overrides):
        settings = shrunk(load_config(name, overrides), zoo, rows)
        if isinstance(settings, config.Online) and not isinstance(settings.rollout.engine, config.JaxSampler):
            pytest.skip("It needs a vLLM server.")
        return dataclasses.replace(settings, steps=2)

    rows = write_jsonl(tmp_path / "rows.jsonl", [row | {"answer": "#### 4"} for row in pair_rows(20)])
    monkeypatch.setattr(cli, "load_config", load_tiny)
    for run in values_of("--run", words):
        shutil.copytree(request.getfixturevalue("finished_run"), run)
    assert run_here(*words) == 0
    assert capsys.readouterr().out and all(map(Path.exists, map(Path, values_of("--out", words))))


def test_our_settings_in_the_migration_tables_exist():
    stages = [load_config(name) for name in ("ppo_chat", "grpo", "reward", "dpo")]
    known = {setting.path[1:] for stage in stages for setting in settings_of(stage)}
    known |= {field.name for name in config.__all__ for field in dataclasses.fields(getattr(config, name))}
    first_cells = re.findall(r"^\| (`.*?) \|", (ROOT / "docs/reference/migrating.md").read_text(), re.MULTILINE)
    named = set(re.findall("`(.*?)`", " ".join(first_cells)))
    assert len(named) > 40 and not named - known


def test_the_manuals_picture_is_what_pack_makes():
    page = (ROOT / "docs/design.md").read_text()
    rows = {
        name: values.split() for name, values in re.findall(r"^  (\w+_\w+|positions|parents) +(.*)", page, re.MULTILINE)
    }
    texts = [("abc", "xy."), ("abc", "z."), ("de", "w.")]
    sequences = [TokenSequence.completing(*([*map(ord, part)] for part in text)) for text in texts]
    [placed] = pack(sequences, [[0, 1], [2]], BatchShape(1, 9)).microbatches
    assert len(rows) == 7
    for name, drawn in rows.items():
        spell = chr if name in ("token_ids", "target_labels") else str
        assert [*map(spell, getattr(placed.batch, name).ravel()[: len(drawn)])] == drawn, name
