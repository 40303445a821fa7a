"""Applies `--config.a.b[0].c=VALUE` arguments to a config."""

import ast
import collections.abc
import dataclasses
import re
import typing
from collections.abc import Sequence
from typing import Any, Literal, TypeVar

from jaxrlhf import config
from jaxrlhf.config.checks import Checked, alternatives, field_types, require_field
from jaxrlhf.errors import UserError, suggest

_PATH = re.compile(r"--config((?:\.\w+|\[\d+\])+)")
_WORDS = {"none": None, "null": None, "true": True, "false": False}

# The new text for a field, or the changes to the fields or items below it.
Changes = dict[str | int, Any]
Config = TypeVar("Config", bound=Checked)


def apply_overrides(stage: Config, arguments: Sequence[str]) -> Config:
    """Applies all arguments at once, so that checks across fields see only the final values."""
    changes: Changes = {}
    remaining = iter(arguments)
    for argument in remaining:
        flag, equals, text = argument.partition("=")
        match = _PATH.fullmatch(flag)
        if not match:
            raise UserError(f"Cannot read the argument {argument!r}. An override looks like --config.steps=10.")
        if not equals:
            text = next(remaining, "--")
            if text.startswith("--"):
                raise UserError(f"{flag} needs a value, as in {flag}=VALUE.")
        keys = [int(index) if index else name for name, index in re.findall(r"\.(\w+)|\[(\d+)\]", match[1])]
        *parents, last = keys
        node: Any = changes
        for key in parents:
            if isinstance(node, dict):
                node = node.setdefault(key, {})
        if not isinstance(node, dict) or isinstance(node.get(last), dict):
            raise UserError(f"{flag} overlaps another override. Give either the whole value or its parts.")
        node[last] = text
    return _changed(stage, type(stage), changes, "--config")


def _changed(value: Any, hint: Any, changes: Changes | str, path: str) -> Any:
    if isinstance(changes, str):
        parsed = _parse(changes, hint, path)
        part = value[0] if isinstance(value, tuple) and len(value) == 1 else value
        has_path = isinstance(part, config.Model | config.Critic | config.Source | config.RewardModel)
        return dataclasses.replace(part, path=parsed) if has_path and isinstance(parsed, str) else parsed
    if isinstance(value, tuple):
        return _changed_items(value, hint, changes, path)
    options = [type(value)] if value is not None else alternatives(hint)
    cls = next((option for option in options if isinstance(option, type) and issubclass(option, Checked)), None)
    if cls is None:
        raise UserError(f"{path} is {value!r}, which has no parts to override.")
    fields = {}
    for key, change in changes.items():
        name = str(key)
        require_field(cls, name)
        fields[name] = _changed(getattr(value, name, None), field_types(cls)[name], change, f"{path}.{name}")
    return _construct(cls, [], fields, path) if value is None else dataclasses.replace(value, **fields)


def _changed_items(items: tuple[Any, ...], hint: Any, changes: Changes, path: str) -> list[Any]:
    list_hint = next(option for option in alternatives(hint) if typing.get_origin(option) is collections.abc.Sequence)
    [item_hint] = typing.get_args(list_hint)
    result = list(items)
    for index, change in changes.items():
        if isinstance(index, str):
            raise UserError(f"{path} is a list. Name an item, as in {path}[0].{index}.")
        if index > len(result):
            raise UserError(f"{path} has {len(result)} item(s), so there is no [{index}]. Items count from 0.")
        if index == len(result):  # The override adds an item.
            result.append(None)
        result[index] = _changed(result[index], item_hint, change, f"{path}[{index}]")
    return result


def _parse(text: str, hint: Any, path: str) -> Any:
    options = alternatives(hint)
    if text == "None" and type(None) in options:
        return None
    takes_text = any(option is str or _is_choice_of_words(option) for option in options)
    takes_number = any(typing.get_args(option)[:1] == (int,) for option in options)
    is_flag = bool in options and text.lower() in _WORDS
    if takes_text and not is_flag and not (takes_number and text.isdecimal()):
        return text
    try:
        return _evaluate(ast.parse(text, mode="eval").body, path)
    except UserError:
        raise
    except (SyntaxError, ValueError, TypeError):
        return text  # The field's own check then says what it takes.


def _is_choice_of_words(hint: Any) -> bool:
    return typing.get_origin(hint) is Literal and isinstance(typing.get_args(hint)[0], str)


def _evaluate(node: ast.expr, path: str) -> Any:
    """Python literals, and calls of config classes such as `LoRA(8, alpha=16)`."""
    if isinstance(node, ast.Name) and node.id.lower() in _WORDS:
        return _WORDS[node.id.lower()]
    if isinstance(node, ast.List | ast.Tuple):
        return [_evaluate(item, path) for item in node.elts]
    if isinstance(node, ast.Call):
        name = ast.unparse(node.func).removeprefix("config.")
        if name not in config.__all__:
            raise UserError(f"{path}: there is no config.{name}. {suggest(name, config.__all__)}")
        keywords = {str(keyword.arg): _evaluate(keyword.value, path) for keyword in node.keywords}
        return _construct(getattr(config, name), [_evaluate(item, path) for item in node.args], keywords, path)
    return ast.literal_eval(node)


def _construct(cls: type, arguments: list[Any], keywords: dict[str, Any], path: str) -> Any:
    try:
        return cls(*arguments, **keywords)
    except TypeError as error:
        raise UserError(f"{path}: {error}.") from None
