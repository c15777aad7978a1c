import importlib.util

import pytest


@pytest.fixture(scope="session")
def extension():
    if importlib.util.find_spec("paddle_bridge._gpu") is None:
        pytest.skip("the GPU extension is not built: run scripts/install-gpu")


@pytest.fixture(scope="session")
def gpu(extension):
    from support import host_gpu

    return host_gpu.install()


@pytest.fixture
def cudnn(gpu):
    if not gpu.has_cudnn:
        pytest.skip("cuDNN needs NVIDIA's stub driver: run scripts/install-gpu --stub-driver")
