import pytest
import torch

import rfkern as rf
from rfkern.kernels.backends import backend_for
from rfkern.runtime.recorder import RECORDERS
from tests.capture.stand_in import StandIn, recorded, taped
from tests.support import FUSED_ON_GPU, SmallNet, Target


@pytest.fixture
def stand_in(monkeypatch):
    backend = backend_for("cpu", torch.device("cpu"))
    monkeypatch.setitem(RECORDERS, "cpu", StandIn)
    monkeypatch.setattr(backend, "capturable", True)
    monkeypatch.setattr(backend, "bind", recorded(backend.bind))
    monkeypatch.setattr(backend, "probe", taped(backend.probe))


class Rig:
    """Makes captured samplers on one target, and counts the graphs that are recorded."""

    def __init__(self, target, monkeypatch):
        self.backend, self.device = target
        self.recorded = 0
        kind = RECORDERS[self.device]
        record = kind.record

        def counting(recorder, work):
            self.recorded += 1
            return record(recorder, work)

        monkeypatch.setattr(kind, "record", counting)

    def pair(self, flow, **options):
        """A captured sampler and its eager twin."""
        options = {"steps": 4, "method": rf.NaturalSDE(2.0), "backend": self.backend} | options
        return rf.Sampler(flow, compile="graph", **options), rf.Sampler(flow, **options)


@pytest.fixture(
    params=["stand-in", *(pytest.param(name, marks=pytest.mark.gpu) for name in FUSED_ON_GPU)]
)
def graphs(request, monkeypatch):
    if request.param != "stand-in":
        return Rig(Target(request.param, "cuda"), monkeypatch)
    request.getfixturevalue("stand_in")
    return Rig(Target("cpu", "cpu"), monkeypatch)


@pytest.fixture
def net(graphs):
    return SmallNet().to(graphs.device)
