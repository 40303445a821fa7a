"""A pytest plug-in that gives tests the marks `quick` and `waiting`."""

import datetime
import os
import zlib

import pytest

ROTATION_DAYS = {"exhaustive": 28, "slow": 3}  # CI runs a test with such a mark once in so many days.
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


def has_its_turn(item, date):
    days = max((days for mark, days in ROTATION_DAYS.items() if item.get_closest_marker(mark)), default=1)
    return zlib.crc32(item.nodeid.encode()) % days == date.toordinal() % days


@pytest.hookimpl(tryfirst=True)  # Before `-m` selects.
def pytest_collection_modifyitems(items):
    date = datetime.date.fromisoformat(os.environ["ROTATION_DATE"])
    for item in items:
        if not has_its_turn(item, date):
            item.add_marker("waiting")
        is_listed = item.nodeid.startswith(QUICK) and not item.nodeid.startswith(NOT_QUICK)
        if is_listed and not item.get_closest_marker("slow"):
            item.add_marker("quick")
