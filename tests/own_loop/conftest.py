import pytest

from jaxrlhf.training.own_loop import policy


@pytest.fixture(autouse=True)
def closing_policies():
    yield
    for path in list(policy._open):
        policy._close(path)
