import os

import pytest
import torch

# With no GPU, Triton runs on CPU tensors. This must be set before anything imports it.
if not torch.cuda.is_available():
    os.environ["TRITON_INTERPRET"] = "1"

import rfkern as rf
from tests.support import TARGETS


def pytest_addoption(parser):
    parser.addoption("--download", action="store_true", help="also run tests of pretrained models")


def pytest_collection_modifyitems(config, items):
    for item in items:
        if item.get_closest_marker("gpu") and not torch.cuda.is_available():
            item.add_marker(pytest.mark.skip(reason="no GPU"))
        if item.get_closest_marker("download") and not config.getoption("--download"):
            item.add_marker(pytest.mark.skip(reason="needs --download"))


@pytest.fixture(autouse=True)
def seeded():
    torch.manual_seed(0)


@pytest.fixture(params=TARGETS)
def target(request):
    """Each back end that this machine has, with a device that it runs on."""
    return request.param


@pytest.fixture
def mixture():
    return rf.GaussianMixture([0.3, 0.7], [[-2, 1], [1.5, -0.5]], [0.5, 0.8])


@pytest.fixture
def x0():
    return torch.randn(16, 2, dtype=torch.float64, generator=torch.Generator().manual_seed(0))
