from dataclasses import dataclass

import pytest
import torch

import rfkern as rf
from rfkern.plan import record
from rfkern.plan.planner import plan
from rfkern.plan.trace import Brief
from rfkern.theory.readings import Direct

GRID = (0.0, 0.1, 0.3, 0.6, 0.8, 1.0)


def uses(method, prediction="velocity"):
    made = plan(Brief(Direct(rf.Straight(), prediction), method, GRID))
    return made, made.table[:, record.USES].astype(int).tolist()


def test_euler_keeps_one_plane_and_its_last_stage_writes_only_the_result():
    made, stages = uses(rf.NaturalEuler())
    call = record.SOURCE | record.TIME
    middle = [record.uses(call, reads=1, writes=1)] * 4
    assert stages == [record.uses(call, writes=1), *middle, record.uses(record.SOURCE, reads=1)]
    assert (made.planes, made.calls, made.noisy) == (1, 5, False)
    on_output = made.table[1:, record.OUTPUTS + record.ON_SOURCE]
    assert on_output.tolist() == pytest.approx([0.1, 0.2, 0.3, 0.2, 0.2])


def test_noise_of_no_weight_is_not_made():
    assert not uses(rf.Ancestral(0))[0].noisy
    assert not uses(rf.NaturalSDE(0))[0].noisy
    assert not uses(rf.NaturalSDE(3))[1][-1] & record.NOISE


def test_a_state_that_nothing_reads_is_not_stored():
    assert uses(rf.NaturalSDE(1000), "data")[0].planes == 0


@dataclass(frozen=True)
class Averaging(rf.Method):
    """Euler on the mean of the last few velocities."""

    memory: int

    def step(self, flow, z, now, then):
        recent = [*flow.memory.get("recent", []), flow.velocity(z, now)][-self.memory :]
        flow.memory["recent"] = recent
        return z + (then.t - now.t) * sum(recent) / len(recent)


@pytest.mark.parametrize("memory", [1, 2, 4, 8])
def test_history_is_kept_in_as_many_planes_as_it_needs(mixture, x0, memory, target):
    flow = mixture.flow(rf.Spherical(), device=target.device)
    z, recent = x0.to(target.device), []
    for step in range(16):
        recent = [*recent, flow.velocity(z, step / 16)][-memory:]
        z = z + sum(recent) / len(recent) / 16
    torch.testing.assert_close(target.sample(flow, x0, steps=16, method=Averaging(memory)), z.cpu())
    times = tuple(step / 16 for step in range(17))
    assert plan(Brief(flow.reading, Averaging(memory), times)).planes == memory


def method_of(step):
    return type("Custom", (rf.Method,), {"step": staticmethod(step)})()


@pytest.mark.parametrize(
    ("method", "error", "message"),
    [
        (Averaging(9), ValueError, "reads 9 earlier values"),
        (method_of(lambda flow, z, now, then: z * z), TypeError, "may only add states"),
        (method_of(lambda flow, z, now, then: z + 1), TypeError, "may only add states"),
        (method_of(lambda flow, z, now, then: None), TypeError, "must return a state"),
        (method_of(lambda flow, *_: flow.noise() + flow.noise()), ValueError, "draws noise twice"),
        (method_of(lambda flow, z, *_: float("nan") * z), ValueError, "not finite"),
        (rf.NaturalSDE(lambda t: 0.5 - t), ValueError, r"rate\(0.55\) must be at least 0"),
        (rf.NaturalEuler, TypeError, "must be an instance"),
    ],
)
def test_a_method_that_cannot_be_planned_says_why(method, error, message):
    with pytest.raises(error, match=message):
        rf.Sampler(rf.Flow(print), steps=20, method=method)


def test_times_that_float32_cannot_tell_apart_get_different_noise():
    made = plan(Brief(rf.Flow(print).reading, rf.NaturalSDE(1e9), (0.5, 0.5 + 1e-9, 0.5 + 2e-9)))
    assert made.table[1:, record.DRAW].tolist() == [record.STEP_STREAM, record.STEP_STREAM + 1]
