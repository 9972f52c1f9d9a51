import shutil

import psutil
import pytest
import torch

import rfkern as rf
from rfkern.kernels.extension import extension
from rfkern.kernels.philox import normal
from tests.support import ROOT, run_python

SHOW = "from rfkern.kernels.backends import instruction_set; print(instruction_set())"


def test_the_instruction_set_is_the_fastest_unless_one_is_named():
    best = {"AVX512": "avx512", "AVX2": "avx2"}.get(torch.backends.cpu.get_cpu_capability())
    assert next(iter(extension.cpu_kernels())) == (best or "baseline")
    assert run_python("-c", SHOW, env={"RFKERN_CPU": "baseline"}).stdout == "baseline\n"


def test_importing_rfkern_loads_nothing_heavy():
    script = "import sys, rfkern; print({'triton', 'torch._dynamo', 'PIL'} & set(sys.modules))"
    assert run_python("-c", script).stdout == "set()\n"


def test_triton_on_the_cpu_is_an_error_outside_its_interpreter():
    failed = run_python("-c", "import rfkern; rfkern.noise((1,), backend='triton')", check=False)
    assert "backend='triton' cannot run on cpu" in failed.stderr


def test_a_stale_build_is_noticed(tmp_path):
    for folder in ("rfkern", "csrc", "triton_kernels"):
        shutil.copytree(ROOT / folder, tmp_path / folder)
    (tmp_path / "csrc/new.h").write_text("")
    assert "make build" in run_python("-c", "import rfkern", cwd=tmp_path, check=False).stderr


@pytest.mark.skipif(psutil.virtual_memory().available < 8 * 2**30, reason="needs 8 GiB")
def test_more_than_2_to_the_31_elements_on_the_cpu():
    rows, width = 2**16 + 3, 2**15
    last = rf.noise((rows, width), seed=5, dtype=torch.bfloat16)[-1].clone()
    place, zero = torch.tensor([[(rows - 1) * width]]), torch.tensor([[0]])
    expected = normal(torch.tensor([[5]]), place, width, zero, zero, torch.float32)[0]
    torch.testing.assert_close(last, expected.bfloat16())
