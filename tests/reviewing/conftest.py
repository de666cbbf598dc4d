import pytest
from support.reviewing import Client

from mlx_vlmtrain import ReviewServer
from mlx_vlmtrain.reviewing.assistant import Assistant


@pytest.fixture
def serve(monkeypatch):
    """`serve(data, ...)` starts a review in place of any that is running. It loads a model only if one is named."""
    servers, start = [], Assistant.start

    def started(data="photos", *arguments, **options):
        while servers:
            servers.pop().close()
        has_model = options.get("model") or options.get("adapter_path")
        monkeypatch.setattr(Assistant, "start", start if has_model else lambda *_: None)
        servers.append(ReviewServer(data, *arguments, **options))
        return Client(servers[-1])

    yield started
    for server in servers:
        server.close()
