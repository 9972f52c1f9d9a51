"""What the GPU compilers make of the kernels, which needs no GPU to read."""

import importlib.util
import os
import re
import shutil
import subprocess
from pathlib import Path

import pytest

from tests.support import HAS_TRITON, ROOT, run_python

pytestmark = pytest.mark.skipif(not HAS_TRITON, reason="the disassembler comes with Triton")
each_architecture = pytest.mark.parametrize("architecture", [80, 90])


def cuobjdump(option, cubin):
    tools = Path(importlib.util.find_spec("triton").origin).parent / "backends/nvidia/bin"
    environment = os.environ | {"PATH": f"{os.environ['PATH']}{os.pathsep}{tools}"}
    return subprocess.check_output(["cuobjdump", option, cubin], text=True, env=environment)


def kernels_in(cubin):
    """The SASS of each kernel, by name."""
    parts = re.split(r"Function : (\S+)", cuobjdump("-sass", cubin))
    return dict(zip(parts[1::2], parts[2::2], strict=True))


def compile_cuda(name, architecture, folder):
    options = ["-std=c++17", "-O3", "-cubin", f"-arch=sm_{architecture}"]
    subprocess.run(
        ["nvcc", *options, ROOT / f"csrc/cuda/{name}.cu", "-o", folder / name], check=True
    )
    return folder / name


def assert_lean(cubin):
    assert set(re.findall(r"STACK:(\d+)", cuobjdump("-res-usage", cubin))) == {"0"}
    for name, sass in kernels_in(cubin).items():
        assert not re.search(r"\b(LDL|STL)\b", sass), name
        # The variants for rows that are not whole quads.
        if "ELb1ELb0EEE" in name or cubin.name.startswith("odd_rows"):
            continue
        assert "LDG.E.128" in sass, name
        assert "STG.E.128" in sass, name


@pytest.mark.skipif(not shutil.which("nvcc"), reason="no nvcc")
@each_architecture
def test_cuda_kernels_do_not_spill_and_access_128_bits(architecture, tmp_path):
    cubin = compile_cuda("step", architecture, tmp_path)
    assert_lean(cubin)
    # In the plain Euler variant, both loads and both stores of a quad are wide.
    (euler,) = (
        sass for name, sass in kernels_in(cubin).items() if "IfLi1ELb0ELb0ELb0ELb1E" in name
    )
    assert min(euler.count("LDG.E.128"), euler.count("STG.E.128")) >= 2


@pytest.fixture(scope="module")
def triton_cubins(tmp_path_factory):
    folder = tmp_path_factory.mktemp("cubins")
    run_python(Path(__file__).with_name("compile_triton.py"), folder)
    return folder


@each_architecture
def test_triton_kernels_do_not_spill_and_access_128_bits(architecture, triton_cubins):
    cubins = list(triton_cubins.glob(f"*-{architecture}.cubin"))
    assert len(cubins) == 8
    for cubin in cubins:
        assert_lean(cubin)


@each_architecture
def test_triton_runs_philox_once_a_quad_and_in_registers(architecture, triton_cubins):
    (sass,) = kernels_in(triton_cubins / f"noise-{architecture}.cubin").values()
    multiplies = re.findall(r"IMAD\.(?:HI|WIDE)\.U32 .*-0x(?:2daee0ad|326172a9)", sass)
    assert 16 <= len(multiplies) <= 20  # Products of constants are folded.
    assert not re.search(r"\b(LDS|STS)\b", sass)


def test_triton_probe_kernels_do_not_spill_and_access_whole_quads(triton_cubins):
    wide = {"signs": "STG.E.128", "dot": "LDG.E.64", "short": "LDG.E.128", "odd": "LDG.E.U16"}
    for name, access in wide.items():
        (sass,) = kernels_in(triton_cubins / f"probe-{name}.cubin").values()
        assert not re.search(r"\b(LDL|STL)\b", sass), name
        assert access in sass, name


@pytest.mark.skipif(not shutil.which("nvcc"), reason="no nvcc")
def test_cuda_probe_kernels_do_not_spill_and_access_whole_quads(tmp_path):
    kernels = kernels_in(compile_cuda("probe", 90, tmp_path))
    assert len(kernels) == 16
    for name, sass in kernels.items():
        assert not re.search(r"\b(LDL|STL)\b", sass), name
        assert "ELb1EEE" not in name or re.search(r"(LD|ST)G\.E\.128", sass), name
