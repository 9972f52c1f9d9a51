import ctypes
import subprocess
from pathlib import Path

import pytest
import torch

from rfkern.kernels.backends import backend_for
from rfkern.kernels.extension import extension
from rfkern.kernels.native import NativeBackend
from tests.support import ROOT, TARGETS


@pytest.fixture(scope="session")
def emulated_grid(tmp_path_factory):
    library = tmp_path_factory.mktemp("emulated") / "grid.so"
    source = Path(__file__).with_name("emulated_grid.cpp")
    options = "-std=c++17 -O0 -shared -fPIC -fsanitize=alignment -fsanitize-undefined-trap-on-error"
    subprocess.run(
        ["c++", *options.split(), f"-I{ROOT / 'csrc'}", source, "-o", library], check=True
    )
    return ctypes.CDLL(str(library))


@pytest.fixture(
    scope="session",
    params=[
        *extension.cpu_kernels(),
        "emulated-cuda",
        *(param for param in TARGETS if param.values[0].backend != "cpu"),
    ],
)
def kernel(request):
    """Every kernel that can run here, as (back end, device)."""
    cpu = torch.device("cpu")
    if request.param == "emulated-cuda":
        entry = ctypes.c_void_p.in_dll(request.getfixturevalue("emulated_grid"), "kernels")
        return NativeBackend("cpu", ctypes.addressof(entry)), cpu
    if isinstance(request.param, str):
        return NativeBackend("cpu", extension.cpu_kernels()[request.param]), cpu
    device = torch.empty(0, device=request.param.device).device
    return backend_for(request.param.backend, device), device
