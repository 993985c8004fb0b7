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

    return CudaBackend(device)


@pytest.fixture(scope="session")
def small(tmp_path_factory):
    """The interpreter runs a kernel's programs one by one, so this has few heads."""
    model = tiny.random_model("qwen3", num_attention_heads=2, num_key_value_heads=1, num_hidden_layers=1)
    return tiny.save(model, tmp_path_factory.mktemp("small"))
