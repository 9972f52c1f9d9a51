"""Models for servers in other processes."""

import os
import time

import torch

import rfkern as rf


def labelled(x, t, y, goal):
    return torch.sin(x + y[:, None] + goal) - t[:, None] * x


def guided():
    return rf.Flow(labelled).guide(2.0, null={"y": 3}, interval=(0, 0.8))


def double(x):
    return 2 * x


def slow():
    def net(x, t):
        time.sleep(0.002)
        return torch.sin(x) - t[:, None] * x

    return rf.Flow(net)


def signing_engine():
    """Appends its process's id to each sample. A start of 1e6 faults its device."""
    flow = slow()

    def net(x, t):
        if (x == 1e6).any():
            raise torch.AcceleratorError("an illegal memory access was encountered")
        return flow.net(x, t)

    def sign(x):
        return torch.cat([x, torch.full_like(x[:, :1], os.getpid())], dim=1)

    return rf.Engine(rf.Flow(net), (2,), decode=sign)
