"""Networks that take liberties with their buffers get the right result from every method."""

import pytest
import torch

import rfkern as rf
from tests.support import each_method


def plain(x, t):
    return 0.5 * x + t[:, None]


def reusing():
    buffers = {}
    return lambda x, t: buffers.setdefault(x.shape, torch.empty_like(x)).copy_(plain(x, t))


def editing(x, t):
    x.mul_(0.5).add_(t.unsqueeze_(1))
    t.zero_()
    return x


def differentiating(x, t):
    with torch.enable_grad():
        x.requires_grad_()
        (0.25 * x**2 + x * t[:, None]).sum().backward()
    return x.grad


@each_method
@pytest.mark.parametrize(
    ("net", "same"),
    [
        (lambda x, t: x, lambda x, t: x.clone()),
        (reusing(), plain),
        (editing, plain),
        (differentiating, plain),
    ],
    ids=["returning", "reusing", "editing", "differentiating"],
)
def test_liberties(method, net, same, x0):
    start, options = x0.clone(), {"steps": 4, "method": method, "seed": 0}
    result = rf.sample(rf.Flow(net, rf.Spherical()), start, **options)
    torch.testing.assert_close(result, rf.sample(rf.Flow(same, rf.Spherical()), x0, **options))
    assert torch.equal(start, x0)


def test_editing_on_every_back_end(target, x0):
    expected = rf.sample(rf.Flow(plain), x0, steps=4)
    torch.testing.assert_close(target.sample(target.flow(editing), x0, steps=4), expected)
