"""Secrets are removed, and nothing else is."""

import json
import sys
import time

import pytest

from jaxrlhf import RunError, cli, redaction
from jaxrlhf.log import logger
from jaxrlhf.redaction import redact, remember_secrets, same_but_for_secrets

KEY = "Zq7planted4Key9xW2mB8vN3cL5dF1gH6"


@pytest.fixture(autouse=True)
def forget_secrets(monkeypatch):
    monkeypatch.setattr(redaction, "_remembered", set())


@pytest.mark.parametrize(
    "text",
    [
        "cannot reach postgres://me:{}@db:5432/x",
        "https://{}@example.org/repo.git",
        "GET https://example.org/v1?key={}&page=2 gave 403",
        "https://example.org/blob?sv=2020&sig={}",
        "{{'Authorization': '{}', 'Accept': 'text/plain'}}",
        "Illegal header value b'Bearer {}'",
        "Authorization: Basic {}",
        'status 401: {{"error": {{"api_key": "{}", "code": 7}}}}',
        '"{{\\"x-api-key\\": \\"{}\\"}}"',
        "Client(password='{}', retries=2)",
        "--config.url=http://host/?token={}",
        "server --api-key {} --port 80",
        "invalid token: {}",
        "Invalid token {}",
        "Incorrect API key provided: {}",
        "Command '['search', '--api-key', '{}']' returned non-zero exit status 1.",
        "headers=[(b'x-api-key', b'{}')]",
        "password = {}",
    ],
)
def test_a_secret_is_found_by_its_place(text):
    assert redact(text.format(KEY)) == text.format("[redacted]")


def test_words_beside_a_secret_s_name_and_a_port_before_an_address_stay():
    text = "Of ['secret', 'answer', 'q1'], the secret 123456 is at http://host:8000?mail=a@b.org"
    assert redact(text) == text


def test_a_secret_is_found_by_its_form_or_its_key():
    for secret in (f"sk-proj-{KEY}", f"hf_{KEY}", f"ghp_{KEY}", "AKIA" + "A7" * 8, f"eyJ{KEY}.{KEY}.{KEY}"):
        assert redact(f"Incorrect: {secret}.") == "Incorrect: [redacted]."
    assert redact("http://me:p@ss@host/a@b") == "http://me:[redacted]@host/a@b"
    options = {"extra": [{"api_key": "abc", "max_tokens": 5}], "eos_token": "<|im_end|>", "token_env": "MY_KEY_2"}
    before = json.dumps(options)
    assert redact(options) == options | {"extra": [{"api_key": "[redacted]", "max_tokens": 5}]}
    assert json.dumps(options) == before
    assert redact(before) == json.dumps(redact(options)) == redact(redact(before))


def test_a_secret_is_found_by_its_value(monkeypatch):
    monkeypatch.setenv("SEARCH_TOKEN", KEY)
    remember_secrets({"url": "http://me:hunter2-hunter2@host", "api_key": "EMPTY", "model": "judge-model-7b"})
    remember_secrets({"Authorization": "Bearer a"})
    text = f"{KEY} and hunter2-hunter2 are EMPTY for judge-model-7b, password='abc'"
    kept = "[redacted] and [redacted] are EMPTY for judge-model-7b, password='abc'"
    assert redact({"a": (text, 1), "ids": [1, 2]}, known_only=True) == {"a": (kept, 1), "ids": [1, 2]}


def test_innocent_text_stays(monkeypatch, tmp_path):
    monkeypatch.setenv("TOKENIZERS_PARALLELISM", "false")
    monkeypatch.setenv("DB_PASSWORD", "password")
    monkeypatch.setenv("GOOGLE_APPLICATION_CREDENTIALS", str(tmp_path))
    monkeypatch.setenv("ANSWER_KEY", "ground_truth")
    monkeypatch.setenv("EOS_TOKEN", "<|im_end|>")
    for text in (
        f"false: no password or ground_truth in {tmp_path}",
        "KeyError: 'answer'; unexpected token: foo; Invalid password: too short",
        "sorted(rows, key=len), max_tokens=1024, eos_token='<|im_end|>', pad_token_id=151643, api_key=None",
        "pass@1: 0.5, http://127.0.0.1:8000/v1?api-version=2024-10-21, me@example.org, task-specific-tuning-of-it",
        "Set VLLM_API_KEY to its key. It takes its token from $JUDGE_KEY. Basic arithmetic.",
    ):
        assert redact(text) == text


def test_hostile_text_takes_linear_time():
    start = time.process_time()
    for piece in ("a", "a-", "://a:", "key=", "key: ", "key='", "--key ", "eyJ-", "sk-"):
        redact(piece * (30_000 // len(piece)))
    assert time.process_time() - start < 3


def test_values_compare_across_environments():
    assert same_but_for_secrets("a [redacted] b", f"a {KEY} b") and same_but_for_secrets(KEY, "[redacted]")
    assert not same_but_for_secrets("a [redacted] b", f"a {KEY} c")
    assert not same_but_for_secrets("a", "b") and not same_but_for_secrets(1, "[redacted]")


def test_logs_errors_and_tracebacks_are_redacted(monkeypatch, capsys, log_lines):
    text = f"cannot reach http://me:{KEY}@host"
    logger.warning("%s", text)
    assert log_lines == [str(RunError(text))] == ["cannot reach http://me:[redacted]@host"]
    monkeypatch.setattr(sys, "excepthook", sys.excepthook)
    with pytest.raises(ValueError) as crash:
        cli.run_command(lambda _: float(text), [])
    sys.excepthook(crash.type, crash.value, crash.tb)
    printed = capsys.readouterr().err
    assert "Traceback" in printed and "me:[redacted]@host" in printed and KEY not in printed
