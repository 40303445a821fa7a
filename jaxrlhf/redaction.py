"""Removes secrets from what a run writes, prints or sends.

A secret is found by its value, where the environment or the config gave it, or else by its name or its form.
"""

import functools
import os
import re
from collections.abc import Callable
from typing import Any, TypeVar, cast

T = TypeVar("T")

REDACTED = "[redacted]"

# How the names of secrets end.
_SECRET_NAME = (
    r"(?i:pass(?:word|wd|phrase)|secret|authorization|credentials?|cookie"
    r"|(?:api|access|account|auth|bearer|private|refresh|secret|session|subscription)[-_]?(?:key|token))"
)
# These also name harmless things, as `eos_token` and `sort_key` do, so the value decides.
_DOUBTFUL_NAME = r"(?i:key|token|(?<![a-z])(?:auth|pass|pat|pwd|sig|signature))"
_NAME = rf"(?<![\w-])(?P<name>[\w-]{{0,64}}(?:{_SECRET_NAME}|{_DOUBTFUL_NAME}))"
_KEY_CHARACTERS = r"[A-Za-z0-9_.~+/=%-]"
_HAS_DIGIT = rf"(?={_KEY_CHARACTERS}{{0,200}}[0-9])"
# Each marks the secret as its last group. Those with a `name` count only if `_is_secret` agrees.
_FORMS = [
    re.compile(pattern)
    for pattern in (
        r"(?s)(-----BEGIN [A-Z ]*PRIVATE KEY-----.*?(?:-----END [A-Z ]*PRIVATE KEY-----|\Z))",
        r"://[^\s/:@]*:(?![0-9]+[?#])([^\s/]+)@",  # A URL's password, or else a key in the place of its user.
        r"https?://([^\s/:@]+)@",
        rf"(?i)\bauthorization\W{{1,6}}(?:basic|bearer|token) ({_KEY_CHARACTERS}+)",
        rf"\bBearer ({_KEY_CHARACTERS}{{12,}})",
        r"(?<![\w-])((?:sk-|xai-|gsk_|gh[opsur]_|github_pat_|glpat-|xox[abpr]-|ya29\.|AIza)[\w-]{20,})",
        r"\b(hf_[A-Za-z0-9]{30,}|(?:AKIA|ASIA)[A-Z0-9]{16})\b",
        r"(?<![\w-])(eyJ[\w-]{8,}\.[\w-]{8,}\.[\w-]+)",  # A JSON Web Token.
        rf"""{_NAME}\\?["']? ?[:=] ?b?\\?(?P<quote>["'])(.+?)\\?(?P=quote)""",
        rf"""{_NAME}=([^\s"'&,;()\[\]{{}}\\]+)""",
        # The quotes are those of a list, in which a failed subprocess shows its command.
        rf"""{_NAME}(?:(?: provided)?: | = |["'], b?["']){_HAS_DIGIT}({_KEY_CHARACTERS}{{6,}})""",
        rf"{_NAME} {_HAS_DIGIT}({_KEY_CHARACTERS}{{20,}})",
        rf"(?=--){_NAME} ([^\s-]\S*)",
    )
]
_remembered: set[str] = set()


def redact(value: T, *, known_only: bool = False) -> T:
    """A text, or a copy of nested dicts, lists and tuples, with each secret replaced by `REDACTED`.

    `known_only` is for users' data and a model's samples, where a text may just look like a secret. It removes only
    the secrets of this process: those in its environment, and those that were remembered.
    """
    known = _remembered | {text for name, text in os.environ.items() if _is_secret_variable(name, text)}
    if known_only and not known:
        return value
    longest_first = sorted(known, key=len, reverse=True)

    def clean(name: str, text: str) -> str:
        for secret in longest_first:
            text = text.replace(secret, REDACTED)
        if known_only:
            return text
        for start, end in reversed(_secret_spans(name, text)):
            text = text[:start] + REDACTED + text[end:]
        return text

    return cast(T, _map_texts(clean, value))


def remember_secrets(value: Any) -> None:
    """Makes `redact` know the secrets in a setting wherever they appear later, as in a service's error."""

    def remember(name: str, text: str) -> str:
        found = (text[start:end].removeprefix("Bearer ") for start, end in _secret_spans(name, text))
        _remembered.update(filter(_is_distinctive, found))
        return text

    _map_texts(remember, value)


def same_but_for_secrets(first: Any, second: Any) -> bool:
    """Whether two values may have been equal before either was redacted, perhaps in another environment."""
    if not (isinstance(first, str) and isinstance(second, str)):
        return bool(first == second)
    return _fits(first, second) or _fits(second, first)


def _fits(redacted: str, text: str) -> bool:
    pattern = ".+".join(map(re.escape, redacted.split(REDACTED)))
    return re.fullmatch(pattern, text, re.DOTALL) is not None


def _map_texts(change: Callable[[str, str], str], value: Any, name: str = "") -> Any:
    """A copy of nested values, with each text replaced by `change(key, text)`. `key` is the dict key above it."""
    if isinstance(value, str):
        return change(name, value)
    if isinstance(value, dict):
        return {key: _map_texts(change, item, str(key)) for key, item in value.items()}
    if isinstance(value, list | tuple) and not set(map(type, value)) <= {int, float}:  # Lists of ids are long.
        items = [_map_texts(change, item, name) for item in value]
        return items if isinstance(value, list) else tuple(items)
    return value


def _secret_spans(name: str, text: str) -> list[tuple[int, int]]:
    """The start and end of each secret in the text, in order and without overlaps."""
    if _is_secret(name, text):
        return [(0, len(text))]
    found: list[tuple[int, int]] = []
    for form in _FORMS:
        for match in form.finditer(text):
            if "name" not in form.groupindex or _is_secret(match["name"], match[form.groups]):
                found.append(match.span(form.groups))
    spans: list[tuple[int, int]] = []
    for start, end in sorted(found):
        if spans and start <= spans[-1][1]:
            start, earlier_end = spans.pop()
            end = max(end, earlier_end)
        spans.append((start, end))
    return spans


def _is_secret(name: str, text: str) -> bool:
    if re.search(f"{_SECRET_NAME}$", name):
        return text not in ("", "None")
    looks_random = re.fullmatch(rf"{_KEY_CHARACTERS}{{12,}}", text) and re.search(r"[0-9]|[a-z][A-Z]", text)
    return bool(looks_random and re.search(f"{_DOUBTFUL_NAME}$", name)) and not text.startswith("/")


@functools.cache
def _is_secret_variable(name: str, text: str) -> bool:
    if not _is_distinctive(text) or os.path.exists(text):  # Some name a key's file.
        return False
    # Not a column's name or a special token, as in ANSWER_KEY and EOS_TOKEN.
    could_be_key = not re.fullmatch(r"[a-z_]+|[<[].*[]>]", text)
    return bool(re.search(f"{_SECRET_NAME}$", name) or (could_be_key and re.search(f"{_DOUBTFUL_NAME}$", name)))


def _is_distinctive(text: str) -> bool:
    """A stand-in such as "EMPTY" or "password" also occurs in innocent text, so it is not searched for."""
    return len(text) >= (12 if text.isalpha() or text.isdigit() else 8)
