import http.server
import threading

import pytest

from jaxrlhf.rewards import scores


@pytest.fixture
def short_pauses(monkeypatch):
    monkeypatch.setattr(scores, "_FIRST_PAUSE", 0.001)


@pytest.fixture
def serve(monkeypatch):
    """Starts a server on loopback, with these attributes for its handler to use."""
    monkeypatch.setattr(scores, "_FIRST_PAUSE", 0.01)
    servers = []

    def start(handler, **attributes):
        servers.append(server := http.server.ThreadingHTTPServer(("127.0.0.1", 0), handler))
        vars(server).update(attributes)
        threading.Thread(target=server.serve_forever, args=(0.02,), daemon=True).start()
        return server

    yield start
    for server in servers:
        server.shutdown()
        server.server_close()
