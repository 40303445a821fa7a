import os

# Set before anything imports JAX or a Hugging Face library.
os.environ.update(
    TPU_SKIP_MDS_QUERY="1",
    JAX_PLATFORMS=os.environ.get("JAXRLHF_TEST_PLATFORM", "cpu"),
    JAX_NUM_CPU_DEVICES="8",
    HF_HUB_DISABLE_TELEMETRY="1",
    DO_NOT_TRACK="1",
    TOKENIZERS_PARALLELISM="false",
    OMP_NUM_THREADS="1",
)

import logging

import pytest


@pytest.fixture(autouse=True, scope="session")
def private_cache(tmp_path_factory):
    os.environ["JAXRLHF_CACHE"] = str(tmp_path_factory.mktemp("cache"))


@pytest.fixture
def log_lines():
    """What the project logs during the test."""
    lines = []
    handler = logging.Handler()
    handler.emit = lambda record: lines.append(record.getMessage())
    logger = logging.getLogger("jaxrlhf")
    logger.setLevel(logging.INFO)
    logger.addHandler(handler)
    yield lines
    logger.removeHandler(handler)
