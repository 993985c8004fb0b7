import os

import pytest


@pytest.fixture(scope="session")
def device():
    return os.environ["SAGUARO_TEST_DEVICE"]


@pytest.fixture(scope="session")
def backend(device):
    pytest.importorskip("triton")
    from saguaro.ops.cuda.backend import CudaBackend

    return CudaBackend(device)
