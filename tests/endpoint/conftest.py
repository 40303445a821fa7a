import pytest

from jaxrlhf.rollout.endpoint.server import Endpoint
from jaxrlhf.runtime import runner
from tests.endpoint.helpers import KEY, MODEL, Script


@pytest.fixture
def script():
    """An endpoint on the runner's loop, which gives the replies that the test lists."""
    script = Script()
    endpoint = Endpoint(MODEL, {KEY: script}.get)
    script.url = runner.start(endpoint.start()).result()
    yield script
    runner.start(endpoint.close()).result()
