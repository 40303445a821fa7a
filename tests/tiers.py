"""A pytest plug-in that gives tests the marks `quick` and `waiting`."""

import datetime
import os
import zlib

import pytest

ROTATION_DAYS = 14
QUICK = (
    "tests/agents/test_calls.py",
    "tests/agents/test_history.py",
    "tests/agents/test_turns.py",
    "tests/data/",
    "tests/endpoint/test_routes.py",
    "tests/mix/test_settings.py",
    "tests/models/test_import.py",
    "tests/rewards/test_verifiers.py",
    "tests/stages/test_online_step.py::test_a_whole_ppo_step[llama]",
    "tests/test_config.py",
    "tests/test_constraints.py",
    "tests/test_objectives.py",
    "tests/test_redaction.py",
)
NOT_QUICK = "tests/data/test_stock_templates.py"


def pytest_configure():
    # Workers inherit it, so that all agree even at midnight.
    os.environ.setdefault("ROTATION_DATE", datetime.datetime.now(datetime.UTC).date().isoformat())


def has_its_turn(test_id, date):
    return zlib.crc32(test_id.encode()) % ROTATION_DAYS == date.toordinal() % ROTATION_DAYS


@pytest.hookimpl(tryfirst=True)  # Before `-m` selects.
def pytest_collection_modifyitems(items):
    date = datetime.date.fromisoformat(os.environ["ROTATION_DATE"])
    for item in items:
        if item.get_closest_marker("exhaustive") and not has_its_turn(item.nodeid, date):
            item.add_marker("waiting")
        is_listed = item.nodeid.startswith(QUICK) and not item.nodeid.startswith(NOT_QUICK)
        if is_listed and not item.get_closest_marker("slow"):
            item.add_marker("quick")
