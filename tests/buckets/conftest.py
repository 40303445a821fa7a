import json
import os
import threading

import fsspec
import pytest

from jaxrlhf.storage import lock
from tests.buckets.server import Store


@pytest.fixture(scope="session")
def running_store(tmp_path_factory):
    """Points every Google client at a store on loopback. It is never undone, as the clients keep what they read."""
    server, empty = Store(), tmp_path_factory.mktemp("no_credentials")
    os.environ.update(
        # gcsfs and google-cloud-storage. gcsfs's extensions use gRPC, and its telemetry asks the metadata server.
        STORAGE_EMULATOR_HOST=f"http://{server.address}",
        FSSPEC_GCS=json.dumps({"token": "anon"}),
        GCSFS_EXPERIMENTAL_ZB_HNS_SUPPORT="false",
        GCSFS_NO_TELEMETRY="1",
        EPATH_USE_TF="0",
        # TensorStore.
        TENSORSTORE_GCS_BACKEND="gcs",
        TENSORSTORE_GCS_HTTP_URL=f"http://{server.address}",
        GOOGLE_AUTH_TOKEN_FOR_TESTING="none",
        # Orbax's gRPC client knows no emulator. A missing key file ends its search for credentials before any request.
        GOOGLE_APPLICATION_CREDENTIALS=str(empty / "missing.json"),
        CLOUDSDK_CONFIG=str(empty),
        NO_GCE_CHECK="true",
        GCE_METADATA_HOST=server.address,
        GCE_METADATA_ROOT=server.address,
        GCE_METADATA_IP=server.address,
        no_proxy=",".join(filter(None, ["127.0.0.1", os.environ.get("no_proxy") or os.environ.get("NO_PROXY")])),
    )
    from gcsfs.core import GCSFileSystem

    # This process may have imported fsspec and gcsfs before the settings above were made.
    fsspec.config.conf["gcs"] = {"token": "anon"}
    for protocol in ("gs", "gcs"):
        fsspec.register_implementation(protocol, GCSFileSystem, clobber=True)
    threading.Thread(target=server.serve_forever, daemon=True).start()
    yield server
    server.shutdown()
    server.server_close()


@pytest.fixture(autouse=True)
def store(running_store, monkeypatch):
    """The empty bucket gs://bucket, with short leases. No test may ask it to append, rename or give credentials."""
    monkeypatch.setattr(lock, "RENEW_SECONDS", 0.2)
    monkeypatch.setattr(lock, "ABANDONED_SECONDS", 2.0)
    running_store.reset()
    yield running_store
    assert not running_store.unsupported
