import gc
import importlib.metadata
import logging
import os

import pytest

# Set before anything imports JAX or a Hugging Face library.
os.environ.update(
    TPU_SKIP_MDS_QUERY="1",
    JAX_PLATFORMS="cpu",
    JAX_NUM_CPU_DEVICES="8",
    HF_HUB_DISABLE_TELEMETRY="1",
    DO_NOT_TRACK="1",
    TOKENIZERS_PARALLELISM="false",
    OMP_NUM_THREADS="1",
    HF_HUB_DISABLE_PROGRESS_BARS="1",
    JAX_DISABLE_MOST_OPTIMIZATIONS="1",  # Tiny models spend their time compiling, not computing.
)
if importlib.metadata.version("jaxlib").startswith("0.10."):  # Later ones lack this emitter, which is 3x as quick.
    os.environ["XLA_FLAGS"] = "--xla_cpu_use_fusion_emitters=false --xla_cpu_parallel_codegen_split_count=1"
gc.set_threshold(20_000)  # As the commands do.

os.environ.pop("PYTHONDONTWRITEBYTECODE", None)  # Or each of the many subprocesses would compile the package anew.


def pytest_configure(config):
    # Many tests compile the same programs, so all workers and subprocesses share one cache.
    os.environ["JAX_COMPILATION_CACHE_DIR"] = str(config.cache.mkdir("programs"))
    os.environ["JAX_PERSISTENT_CACHE_MIN_COMPILE_TIME_SECS"] = "0"


def pytest_collection_finish():
    gc.freeze()  # Or each full collection would scan all that PyTorch and Transformers have imported.


@pytest.hookimpl(wrapper=True)
def pytest_runtest_call(item):
    """A Hub or its mirror may withhold a model. That says nothing of our code, so the test is reported as skipped."""
    try:
        return (yield)
    except Exception as error:
        cause = error
        while cause and item.get_closest_marker("hub"):
            if type(cause).__name__ == "HfHubHTTPError" and cause.response.status_code in (403, 404):
                pytest.skip(f"The Hub refuses {cause.response.url}")
            cause = cause.__cause__
        raise


@pytest.fixture(autouse=True, scope="session")
def private_cache(tmp_path_factory):
    os.environ["JAXRLHF_CACHE"] = str(tmp_path_factory.mktemp("cache"))


@pytest.fixture(autouse=True)
def blank_charts(request, monkeypatch):
    """Each run writes a report. Drawing its charts takes as long as a tiny run's steps, so only marked tests do."""
    if not request.node.get_closest_marker("charts"):
        from jaxrlhf.tracking.report import page

        monkeypatch.setitem(page._environment.filters, "svg", lambda chart: "")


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


@pytest.fixture(scope="session")
def zoo(tmp_path_factory):
    from tests.tiny import Zoo

    return Zoo(tmp_path_factory.mktemp("zoo"))


@pytest.fixture
def few_devices(monkeypatch):
    """Meshes take only as many of the eight virtual devices as they name, and by default one."""
    import jax

    from jaxrlhf.runtime import mesh

    make_mesh = mesh.make_mesh

    def on_first_devices(sizes, devices=None):
        count = sizes.data * (sizes.fsdp or 1) * sizes.expert * sizes.sequence * sizes.tensor
        return make_mesh(sizes, devices or jax.devices()[:count])

    monkeypatch.setattr(mesh, "make_mesh", on_first_devices)
