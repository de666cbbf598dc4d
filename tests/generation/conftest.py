import mlx.core as mx
import pytest

from mlx_vlmtrain.kernels import device


@pytest.fixture(params=[False, True], ids=["cpu", "gpu-branches"], autouse=True)
def branches(request, monkeypatch):
    monkeypatch.setattr(device, "on_gpu", lambda: request.param)
    mx.disable_compile()  # which on a CPU runs a C++ compiler
    yield
    mx.enable_compile()
