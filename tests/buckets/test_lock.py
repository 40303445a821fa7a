import time

import pytest

from jaxrlhf.clean import clean
from jaxrlhf.errors import RunError, UserError
from jaxrlhf.status import status
from jaxrlhf.storage import lock
from jaxrlhf.storage.run_folder import RunFolder
from tests.buckets.server import Refusal

RUN, LOCK = "gs://bucket/run", "run/.lock"


@pytest.mark.parametrize("remote", [True, False])
def test_a_second_run_is_refused_until_the_first_has_ended(store, tmp_path, remote):
    path = RUN if remote else str(tmp_path)
    with (first := RunFolder(path)).locked():
        with pytest.raises(UserError, match="Another process is training"), RunFolder(path).locked():
            pass
        first.write_record({"format_version": 1})
    assert LOCK not in store.objects
    with (second := RunFolder(path)).locked():
        assert second.read_record()


def test_a_lease_is_taken_over_only_after_it_has_stood_still(store):
    store.put(LOCK, b"", {"holder": "killed"})
    start = time.monotonic()
    with RunFolder(RUN).locked():
        assert time.monotonic() - start >= lock.ABANDONED_SECONDS
        assert store.objects[LOCK].metadata["holder"] != "killed"


@pytest.mark.parametrize("abandoned", [False, True])
def test_of_two_newcomers_the_slower_is_refused(store, abandoned):
    if abandoned:
        store.put(LOCK, b"", {"holder": "killed"})
    store.before = lambda method, name: method == "PUT" and store.put(LOCK, b"", {"holder": "faster"})
    with pytest.raises(UserError, match="Another process is training"), RunFolder(RUN).locked():
        pass
    assert store.objects[LOCK].metadata["holder"] == "faster"


def test_a_holder_that_was_replaced_writes_nothing_and_leaves_the_new_lease(store):
    with (folder := RunFolder(RUN)).locked():
        store.put(LOCK, b"", {"holder": "newcomer"})
        time.sleep(3 * lock.RENEW_SECONDS)
        with pytest.raises(RunError, match="lost its lock"):
            folder.add_metrics({"step": 1}, durably=True)
    assert store.names("run/") == [".lock"] and store.objects[LOCK].metadata["holder"] == "newcomer"


def test_renewal_outlives_a_failed_request(store):
    def refuse_once(method, name):
        if method == "PUT":
            store.before = lambda method, name: None
            raise Refusal(403)

    with RunFolder(RUN).locked():
        store.before = refuse_once
        with pytest.raises(UserError, match="Another process is training"), RunFolder(RUN).locked():
            pass


def test_a_bucket_that_can_only_be_read_is_refused(store):
    def read_only(method, name):
        if method != "GET":
            raise Refusal(403)

    store.before = read_only
    with pytest.raises(UserError, match=r"Cannot write to the run folder .*Forbidden"), RunFolder(RUN).locked():
        pass


def test_status_and_clean_tell_a_live_run_from_a_lease_that_was_left_behind(store):
    run = RunFolder(RUN)
    run.write_record({"format_version": 1, "config": {"type": "Policy"}})
    for name in ("1/commit_success.txt", "1/counters/metadata", "2/commit_success.txt", "2/counters/metadata"):
        store.put(f"run/checkpoints/{name}", b"{}")
    store.put("run/checkpoints/3/arrays/part", b"{}")
    with run.locked():
        run.add_warnings([{"step": 1, "message": "One."}])
        run.add_warnings([{"step": 2, "message": "Two."}])
        assert status(RUN)["state"] == "running"
        assert clean(RUN) == [f"{RUN}/checkpoints/1"]
    store.put(LOCK, b"", {"holder": "killed"})
    found = status(RUN)
    assert (found["state"], found["step"], found["warnings"]) == ("stopped", 2, ["One.", "Two."])
    assert found["bytes"] == sum(len(each.content) for each in store.objects.values())
    del store.objects[LOCK]
    assert clean(RUN) == [f"{RUN}/checkpoints/3"]
    assert {name.split("/")[2] for name in store.objects if "checkpoints/" in name} == {"2"}
