import runpy

import pytest
import torch

import rfkern as rf
from tests.support import DDPM, ROOT, run_python

EXAMPLE = ROOT / "examples/bits_per_dim.py"


def test_bits_per_dim_of_a_gaussian_picture_is_its_entropy():
    flow = rf.GaussianMixture([1], torch.zeros(1, 3, 64, 64), 0.25).flow(DDPM, "noise")
    levels = (128 + 32 * torch.randn(1, 3, 64, 64)).floor()
    bits, _ = runpy.run_path(str(EXAMPLE))["bits_per_dim"](flow, levels, 32)
    entropy = torch.distributions.Normal(0.0, 32.0).entropy() / torch.tensor(2.0).log()
    assert bits == pytest.approx(entropy.item(), abs=0.03)


@pytest.mark.download
def test_the_cifar_model_compresses_a_picture():
    printed = run_python(EXAMPLE, ROOT / "docs/images/horse.png", "--steps", 16).stdout
    assert 2.5 < float(printed.split()[0]) < 5
