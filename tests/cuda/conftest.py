import os

import pytest

from tests import tiny


@pytest.fixture(scope="session")
def device():
    return os.environ["SAGUARO_TEST_DEVICE"]


@pytest.fixture(scope="session")
def backend(device):
    pytest.importorskip("triton")
    from saguaro.ops.cuda.backend import CudaBackend
    from tests.cuda import interpreter

    if device == "cpu":
        interpreter.install()
    # The self-check has tests of its own, and a pass here may end in something other than logits.
    return CudaBackend(device, checks=False)


@pytest.fixture(scope="session")
def small(tmp_path_factory):
    """The interpreter runs a kernel's programs one by one, so this has few heads."""
    model = tiny.random_model("qwen3", num_attention_heads=2, num_key_value_heads=1, num_hidden_layers=1)
    return tiny.save(model, tmp_path_factory.mktemp("small"))


@pytest.fixture
def chunk(backend, monkeypatch):
    """The length of attention's chunks. In the interpreter it is cut, so that a short text takes every path."""
    import triton.language as tl

    from saguaro.ops.cuda import attention, online_softmax

    if backend.device.type == "cpu":
        monkeypatch.setattr(online_softmax, "CHUNK", tl.constexpr(32))
        monkeypatch.setattr(attention, "MAX_BLOCK", 16)
        monkeypatch.setattr(attention, "MAX_SPLIT_ROWS", 16)
    return online_softmax.CHUNK.value
