"""Captured samplers beside eager ones: on a GPU if there is one, and always on the stand-in."""

import dataclasses
import functools
import math
from concurrent.futures import ThreadPoolExecutor

import pytest
import torch
from torch.testing import assert_close

import rfkern as rf
from rfkern.runtime.rehearsal import Rehearsal
from tests.support import SmallNet, each_method

SHAPE = (3, 8)


def labels(*values):
    return {"y": torch.tensor(values)}


def test_replay_with_seeds_1_2_1(graphs, net):
    captured, eager = graphs.pair(rf.Flow(net))
    first, second, third = (captured(SHAPE, seed=seed) for seed in (1, 2, 1))
    assert torch.equal(first, third)
    assert_close((first, second), (eager(SHAPE, seed=1), eager(SHAPE, seed=2)))
    assert graphs.recorded == 1


def test_a_replay_runs_none_of_the_networks_python(graphs):
    calls = []
    captured, _ = graphs.pair(rf.Flow(lambda x, t: calls.append(1) or -x, device=graphs.device))
    captured(SHAPE)
    calls.clear()
    captured(SHAPE)
    assert not calls


@each_method
def test_every_method(graphs, net, method):
    captured, eager = graphs.pair(rf.Flow(net, rf.Spherical()), method=method)
    for seed in (1, 2):
        assert_close(captured(SHAPE, seed=seed), eager(SHAPE, seed=seed))


def test_what_varies_between_calls_needs_no_recapture(graphs, net):
    captured, eager = graphs.pair(rf.Flow(net, time=lambda t: 2 * t).guide(2.0, null=labels(0)))
    for start, arguments in [
        (SHAPE, {"seed": 1, "cond": labels(1, 2, 3)}),
        (SHAPE, {"seed": -5, "cond": labels(2)}),
        (SHAPE, {"seed": 1, "cond": labels(1, 2, 3), "guidance": 4.5}),
        (SHAPE, {"seed": 1, "cond": labels(3), "steps": rf.grids.shifted(4, 3.0)}),
        (torch.randn(SHAPE), {"seed": 1, "cond": labels(3)}),
        (torch.randn(SHAPE).half(), {"seed": 1, "cond": labels(3)}),
    ]:
        assert_close(captured(start, **arguments), eager(start, **arguments))
    assert graphs.recorded == 1


def test_seeds_and_scales_for_each_row_need_no_recapture(graphs, net):
    captured, eager = graphs.pair(rf.Flow(net).guide(2.0, null=labels(0)))
    for k in range(3):
        arguments = {"seed": [k, 7, 9], "guidance": [1.0, k, 3.0], "cond": labels(1)}
        assert_close(captured(SHAPE, **arguments), eager(SHAPE, **arguments))
    assert graphs.recorded == 1


@pytest.mark.parametrize("method", [rf.Ancestral(), rf.Heun(), rf.Multistep()], ids=repr)
@pytest.mark.parametrize("etas", [[0.5, 30, 0, -0.2], [[1, 1, 1], [0, 0, 0], [3, -1, 0.2]]])
def test_a_new_target_or_eta_needs_no_recapture(graphs, net, method, etas):
    captured, eager = graphs.pair(rf.Flow(net), method=method)
    for eta in etas:
        arguments = {"seed": 0, "tilt": (torch.randn(1, 8), eta)}
        assert_close(captured(SHAPE, **arguments), eager(SHAPE, **arguments))
    assert graphs.recorded == 1


def test_a_value_in_cond_that_is_no_tensor_is_followed_too(graphs):
    captured, _ = graphs.pair(
        rf.Flow(lambda x, t, k: 0 * x + k, device=graphs.device), method=rf.Euler()
    )
    for k in (1, 2.5, 1):
        assert (captured(torch.zeros(SHAPE), cond={"k": k}) == k).all()
    assert graphs.recorded == 2


@pytest.mark.parametrize("steps", [6, 80])
def test_an_interval_of_guidance(graphs, net, steps):
    flow = rf.Flow(net).guide(3.0, null=labels(0), interval=(0.3, 0.7))
    captured, eager = graphs.pair(flow, steps=steps)
    for seed in (1, 2):
        arguments = {"seed": seed, "cond": labels(1, 2, seed)}
        assert_close(captured(SHAPE, **arguments), eager(SHAPE, **arguments))
    assert graphs.recorded == (1 if steps == 6 else 2)  # A long run replays one call at a time.


def test_callbacks_trajectories_and_inversion(graphs, net):
    captured, eager = graphs.pair(rf.Flow(net), method=rf.Heun())
    for seed in (1, 2):
        halve = {"seed": seed, "callback": lambda step, t, x: x / 2}
        assert_close(captured(SHAPE, **halve), eager(SHAPE, **halve))
        assert_close(captured.trajectory(SHAPE, seed=seed), eager.trajectory(SHAPE, seed=seed))
        x = rf.noise(SHAPE, seed=seed)
        assert_close(captured.invert(x), eager.invert(x))
    assert graphs.recorded == 2
    with pytest.raises(RuntimeError, match="its own callback"):
        captured(SHAPE, callback=lambda *_: captured(SHAPE))


@pytest.mark.parametrize("method", [rf.Multistep(), rf.Ancestral()], ids=repr)
def test_a_source_and_a_deformation(graphs, net, method):
    source = torch.distributions.Normal(torch.randn(8), 0.5 + torch.rand(8))
    flow = rf.Flow(net, source=source).deform(
        lambda x, t: x.asinh() + t, lambda x, t: (x - t).sinh()
    )
    captured, eager = graphs.pair(flow, method=method)
    for seed in (1, 2):
        assert_close(captured(SHAPE, seed=seed), eager(SHAPE, seed=seed))


def update_in_place(net):
    with torch.no_grad():
        net.head.weight.mul_(2)


CHANGES = {
    "in place": update_in_place,
    "data rebound": lambda net: setattr(net.head.weight, "data", 2 * net.head.weight.data),
    "parameter rebound": lambda net: setattr(
        net.head, "bias", torch.nn.Parameter(net.head.bias + 1)
    ),
    "submodule swapped": lambda net: setattr(
        net, "head", torch.nn.Sequential(net.head, torch.nn.Tanh())
    ),
    "hook added": lambda net: net.head.register_forward_hook(lambda _, __, output: 2 * output),
    "attribute set": lambda net: setattr(net, "gain", 0.5),
}


@pytest.mark.parametrize("change", CHANGES)
@pytest.mark.parametrize("hidden", [False, True], ids=["module", "closure"])
@pytest.mark.parametrize("steps", [4, 70])
def test_changed_weights_give_the_new_result(graphs, net, change, hidden, steps):
    models = {"net": net}
    flow = rf.Flow((lambda x, t: models["net"](x, t)) if hidden else net, device=graphs.device)
    captured, eager = graphs.pair(flow, steps=steps)
    before = captured(SHAPE, seed=0)
    CHANGES[change](net)
    for _ in range(2):
        assert_close(captured(SHAPE, seed=0), eager(SHAPE, seed=0))
    assert not torch.allclose(before, eager(SHAPE, seed=0))
    assert graphs.recorded == (1 if change == "in place" else 2)


class Holder:
    def __init__(self, model):
        self.model = model

    def __call__(self, x, t):
        return self.model.forward(x, t)


WAYS_IN = {
    "object": lambda holder: holder,
    "closure": lambda holder: lambda x, t: holder.model.forward(x, t),
    "partial": lambda holder: functools.partial(Holder.__call__, holder),
    "method": lambda holder: holder.__call__,
}


@pytest.mark.parametrize("way", WAYS_IN)
def test_a_module_behind_plain_objects_is_followed(graphs, net, way):
    holder = Holder(net)
    captured, eager = graphs.pair(rf.Flow(WAYS_IN[way](holder), device=graphs.device))
    for change in (
        lambda: setattr(holder, "requests", 1),
        lambda: CHANGES["submodule swapped"](net),
        lambda: setattr(holder, "model", SmallNet().to(graphs.device)),
    ):
        captured(SHAPE)
        change()
        assert_close(captured(SHAPE, seed=0), eager(SHAPE, seed=0))
    assert graphs.recorded == 3


class Adapter(torch.nn.Module):
    def __init__(self):
        super().__init__()
        self.scaling, self.calls = {"default": 1.0}, 0

    def forward(self, x, t):
        self.calls += 1000
        return self.scaling["default"] * x


def test_a_dict_in_a_module_is_followed_and_its_own_counter_is_not(graphs):
    net = Adapter()
    captured, eager = graphs.pair(rf.Flow(net, device=graphs.device))
    for scale in (1.0, 1.0, 0.5, 0.5):
        net.scaling["default"] = scale
        assert_close(captured(SHAPE, seed=0), eager(SHAPE, seed=0))
    assert graphs.recorded == 2


def test_recapturing_at_every_call_is_reported(graphs, net):
    captured, _ = graphs.pair(rf.Flow(net))
    for net.gain in (1.0, 2.0, 3.0):
        captured(SHAPE)
    net.gain = 4.0
    with pytest.warns(UserWarning, match="'gain' keeps changing"):
        captured(SHAPE)


def test_an_object_in_cond_is_followed_or_refused(graphs):
    flow = rf.Flow(lambda x, t, cache: 0 * x + cache.keys, device=graphs.device)
    captured, _ = graphs.pair(flow, method=rf.Euler())
    for value in (1.0, 2.0):
        cache = dataclasses.make_dataclass("Cache", ["keys"])(torch.full((1, 8), value))
        assert (captured(torch.zeros(SHAPE), cond={"cache": cache}) == value).all()
    assert graphs.recorded == 1
    with pytest.raises(TypeError, match="Holder, whose contents a graph cannot follow"):
        captured(SHAPE, cond={"cache": Holder(None)})


def test_the_rehearsal_lets_through_what_can_be_captured():
    from torch.nn.attention.flex_attention import flex_attention

    x, repeats = torch.randn(1, 1, 16, 16), torch.tensor([2])
    flex_attention(x, x, x)
    rehearsal = Rehearsal(x.device)
    rehearsal.run(lambda: flex_attention(x, x, x).repeat_interleave(repeats, 0, output_size=2))
    assert id(x) in rehearsal.tensors


def test_reset_from_a_callback(graphs, net):
    captured, eager = graphs.pair(rf.Flow(net))
    assert_close(
        captured(SHAPE, seed=0, callback=lambda *_: captured.reset()), eager(SHAPE, seed=0)
    )


def test_reset_covers_what_cannot_be_seen(graphs):
    settings = {"speed": 1.0}
    flow = rf.Flow(lambda x, t: 0 * x + settings["speed"], device=graphs.device)
    captured, _ = graphs.pair(flow, method=rf.Euler())
    captured(torch.zeros(SHAPE))
    settings["speed"] = 2.0
    captured.reset()
    assert (captured(torch.zeros(SHAPE)) == 2).all()


def test_inference_mode_and_autocast_then_an_ordinary_call(graphs, net):
    captured, eager = graphs.pair(rf.Flow(net))

    def check_each_mode():
        with torch.inference_mode():
            assert_close(
                captured(SHAPE, seed=0, cond=labels(1)), eager(SHAPE, seed=0, cond=labels(1))
            )
        with torch.autocast(graphs.device, torch.bfloat16):
            assert_close(
                captured(SHAPE, seed=0, cond=labels(1)), eager(SHAPE, seed=0, cond=labels(1))
            )
        assert_close(captured(SHAPE, seed=0, cond=labels(1)), eager(SHAPE, seed=0, cond=labels(1)))

    check_each_mode()
    update_in_place(net)  # A graph that held autocast's cached cast would miss this.
    check_each_mode()
    assert graphs.recorded == 2


def test_100_shapes_twice_over_stay_within_the_bound(graphs, net):
    captured, eager = graphs.pair(rf.Flow(net), steps=2, max_graphs=10)
    memory = []
    for _ in range(2):
        for rows in range(1, 101):
            assert_close(captured((rows, 8), seed=0), eager((rows, 8), seed=0))
            assert all(len(kept) <= 10 for kept in captured._runner.graphs.values())
        memory.append(torch.cuda.memory_reserved() if graphs.device == "cuda" else 0)
    assert memory[1] <= memory[0] + 2**25


def test_warmup_captures_all_that_traffic_needs(graphs, net):
    captured, eager = graphs.pair(rf.Flow(net))
    captured.warmup([(1, 8), (4, 8), (2, 8)], cond=labels(0), seed=lambda shape: range(shape[0]))
    assert graphs.recorded == 3
    for rows in (1, 2, 4, 1):
        arguments = {"seed": [5] * rows, "cond": labels(*range(rows))}
        assert_close(captured((rows, 8), **arguments), eager((rows, 8), **arguments))
    assert graphs.recorded == 3
    captured.warmup([SHAPE], callback=lambda *_: None)
    captured.trajectory(SHAPE)
    assert graphs.recorded == 4
    with pytest.raises(ValueError, match="max_graphs=40"):
        captured.warmup((rows, 8) for rows in range(1, 41))


def test_threads_each_get_their_own_result(graphs, net):
    captured, eager = graphs.pair(rf.Flow(net))
    with ThreadPoolExecutor(4) as pool:
        results = list(pool.map(lambda seed: captured((1 + seed % 3, 8), seed=seed), range(48)))
    for seed, result in enumerate(results):
        assert_close(result, eager((1 + seed % 3, 8), seed=seed))
    assert graphs.recorded == 3


def test_many_calls_in_flight_keep_their_own_inputs_and_failures(graphs):
    captured, eager = graphs.pair(rf.Flow(lambda x, t, k: k * x, device=graphs.device))

    def arguments(seed):
        k = torch.tensor([[1.0], [math.nan if seed == 4 else seed], [1.0]])
        return {"seed": [seed] * 3, "cond": {"k": k}, "steps": rf.grids.shifted(4, 1 + seed)}

    for handle in [captured.submit(SHAPE, **arguments(0)) for _ in range(10)]:
        handle.result()
    if graphs.device == "cuda":
        torch.cuda._sleep(2_000_000_000)  # So that the host runs far ahead.
    pending = [captured.submit(SHAPE, **arguments(seed)) for seed in range(10)]
    assert graphs.device == "cpu" or not pending[0].done()
    with pytest.raises(rf.NonFiniteError, match="row 1 stopped being finite in step 0"):
        pending[4].result()
    for seed in (0, 1, 2, 3, 5, 9):
        assert_close(pending[seed].result(), eager(SHAPE, **arguments(seed)))


@pytest.mark.parametrize(
    ("net", "message"),
    [
        (
            lambda x, t: x if t[0] > 0.5 else -x,
            r"reads a tensor's value .*test_graphs.py.*torch.where",
        ),
        (lambda x, t: x + x[x > 0].sum(), "a shape in it depends on a tensor's values"),
    ],
)
def test_a_network_that_cannot_be_captured_is_told_why_and_what_to_do(graphs, net, message):
    captured, _ = graphs.pair(rf.Flow(net, device=graphs.device))
    with pytest.raises(rf.CaptureError, match=message):
        captured(SHAPE)
    assert graphs.recorded == 0


def test_the_captured_loop_is_one_launch_a_call_and_nothing_else(stand_in):
    sampler = rf.Sampler(rf.Flow(lambda x, t: x), steps=10, method=rf.Ancestral(), compile="graph")
    sampler(SHAPE)
    (kept,) = sampler._runner.graphs.values()
    (tape,) = kept._recorder.tapes
    assert [arguments[0] for _, arguments, _, _ in tape.entries] == list(range(1, 10))
