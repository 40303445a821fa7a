"""Finds and runs a config file."""

import dataclasses
import glob
import importlib.util
import sys
import traceback
from collections.abc import Sequence
from pathlib import Path

from jaxrlhf import config
from jaxrlhf.config.overrides import apply_overrides
from jaxrlhf.config.rows import Rows
from jaxrlhf.errors import UserError, suggest

_PACKAGE = Path(__file__).parent.parent
# A wheel carries the shipped configs inside the package; a checkout has them beside it.
SHIPPED_CONFIGS = _PACKAGE / "configs" if (_PACKAGE / "configs").is_dir() else _PACKAGE.parent / "configs"


def load_config(name: str, overrides: Sequence[str] = ()) -> config.Stage:
    """The config in a file, or the shipped one of that name, with overrides applied and data paths resolved."""
    path = _find(name)
    stage = apply_overrides(_run_file(path), overrides)

    def located(sources: Sequence[config.Source]) -> list[config.Source]:
        return [dataclasses.replace(source, path=_locate(source.path, path.parent)) for source in sources]

    stage = dataclasses.replace(stage, data=located(stage.data), eval_data=located(stage.eval_data))
    if isinstance(stage, config.Online) and stage.pretrain:
        pretrain = dataclasses.replace(stage.pretrain, data=located(stage.pretrain.data))
        stage = dataclasses.replace(stage, pretrain=pretrain)
    return stage


def _find(name: str) -> Path:
    shipped = {path.stem: path for path in sorted(SHIPPED_CONFIGS.glob("*.py"))}
    if Path(name).is_file():
        return Path(name).resolve()
    if name in shipped:
        return shipped[name]
    hint = suggest(Path(name).stem, shipped)
    raise UserError(f"{name!r} is neither a config file nor the name of a shipped config. {hint}")


def _run_file(path: Path) -> config.Stage:
    spec = importlib.util.spec_from_file_location(f"jaxrlhf_config_{path.stem}".replace(".", "_"), path)
    if spec is None or spec.loader is None:
        raise UserError(f"{path} is not a Python file. A config is a .py file with a get_config() function.")
    module = importlib.util.module_from_spec(spec)
    sys.modules[spec.name] = module
    if str(path.parent) not in sys.path:
        sys.path.append(str(path.parent))  # So that a config can import its reward functions from beside it.
    try:
        spec.loader.exec_module(module)
        if not hasattr(module, "get_config"):
            raise UserError("it has no get_config() function.")
        stage = module.get_config()
    except Exception as error:
        lines = [frame.lineno for frame in traceback.extract_tb(error.__traceback__) if frame.filename == str(path)]
        place = f"{path}, line {lines[-1]}" if lines else str(path)
        raise UserError(f"{place}: {_explain(error)}") from error
    if not isinstance(stage, config.Stage):
        raise UserError(f"{path}: get_config() must return a stage such as config.PPO, not {type(stage).__name__}.")
    return stage


def _explain(error: Exception) -> str:
    if isinstance(error, AttributeError) and error.obj is config:
        return f"there is no config.{error.name}. {suggest(str(error.name), config.__all__)}"
    return str(error) if isinstance(error, UserError) else f"{type(error).__name__}: {error}"


def _locate(path: str | Rows, config_folder: Path) -> str | Rows:
    """A relative path is looked for in the working folder, then beside the config. Anything else stays as it is."""
    if isinstance(path, Rows):
        return path
    path = str(Path(path).expanduser()) if path.startswith("~") else path
    if Path(path).exists() or glob.glob(path, recursive=True):
        return path
    if (config_folder / path).exists() or glob.glob(path, root_dir=config_folder, recursive=True):
        return str(config_folder / path)
    return path
