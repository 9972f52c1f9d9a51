import math
import pickle

import numpy as np
import pytest
import torch

import rfkern as rf


def never(x, t, **cond):
    raise AssertionError("The network must not be called.")


@pytest.mark.parametrize(
    ("arguments", "error", "message"),
    [
        ({"start": torch.ones(2, 2, dtype=torch.int64)}, TypeError, "start must be float32"),
        ({"start": torch.tensor(1.0)}, ValueError, "start needs a first dimension"),
        ({"start": np.ones((2, 2))}, TypeError, "start must be a tensor or a shape"),
        ({"start": 4}, TypeError, "start must be a tensor or a shape"),
        ({"start": [0.5, 1.5]}, TypeError, "start must be a tensor or a shape"),
        ({"start": (2, -1)}, ValueError, "start needs"),
        ({"steps": 0}, ValueError, "steps must be from 1"),
        ({"steps": 10**9}, ValueError, "steps must be from 1 to 1,000,000"),
        ({"steps": 2.5}, TypeError, "steps must be an integer or"),
        ({"steps": "10"}, TypeError, "steps must be an integer or"),
        ({"steps": [0.5]}, ValueError, "steps needs"),
        ({"steps": [1, 0.5, 0]}, ValueError, "steps must increase"),
        ({"steps": [0, 0.5, 0.5, 1]}, ValueError, "steps must increase"),
        ({"steps": [0, 1.5]}, ValueError, "steps holds t=1.5"),
        ({"steps": [0, math.nan, 1]}, ValueError, "steps holds t=nan"),
        ({"seed": 1.5}, TypeError, "seed must be an integer"),
        ({"seed": [1.5, 2]}, TypeError, "seed must be an integer"),
        ({"seed": "12"}, TypeError, "seed must be an integer"),
        ({"seed": torch.Generator()}, TypeError, "initial_seed"),
        ({"seed": 2**64}, ValueError, "seed must fit"),
        ({"seed": [1, 2, 3]}, ValueError, "seed has 3 entries for 2 rows"),
        ({"cond": torch.ones(2)}, TypeError, "cond must be a dict"),
        ({"cond": {"a": {"b": torch.ones(3)}}}, ValueError, r"cond\['a'\]\['b'\] has shape \(3,\)"),
        ({"backend": "gpu"}, ValueError, "backend must be one of"),
        ({"backend": "cuda"}, ValueError, "backend='cuda' cannot run on cpu"),
        ({"backend": "cpu", "grad": True}, ValueError, "grad=True needs"),
        ({"callback": 3}, TypeError, "callback must be a function"),
        ({"flow": never}, TypeError, "flow must be a Flow"),
        ({"flow": rf.Flow(never, time=lambda t: 1 / t)}, ValueError, r"time\(0\) must be finite"),
    ],
)
def test_a_bad_argument_is_named_before_the_network_is_called(arguments, error, message):
    with pytest.raises(error, match=message):
        rf.sample(**{"flow": rf.Flow(never), "start": (2, 2), "steps": 2} | arguments)


def test_bad_noise_levels():
    with pytest.raises(ValueError, match="rate must be at least 0"):
        rf.NaturalSDE(-1)
    with pytest.raises(ValueError, match="eta must be from 0 to 1"):
        rf.Ancestral(1.5)


def test_a_grid_outside_the_span_is_refused_with_a_remedy_that_works(mixture):
    flow = mixture.flow(prediction="noise")
    with pytest.raises(
        ValueError, match=r"says nothing about the data. Start at t=0.0099 or later"
    ):
        rf.sample(flow, (2, 2), steps=[0, 0.5, 1])
    assert rf.sample(flow, (2, 2), steps=[0.0099, 0.5, 1]).isfinite().all()


@pytest.mark.parametrize(
    ("net", "error", "message"),
    [
        (lambda x, t: t, ValueError, r"shape \(4,\) for an input of shape \(4, 1\)"),
        (lambda x, t: (x,), TypeError, "must return a tensor, not tuple"),
        (lambda x, t: x.long(), TypeError, "floating-point"),
    ],
)
def test_a_bad_output_is_described(target, net, error, message):
    with pytest.raises(error, match=message):
        target.sample(target.flow(net), (4, 1), steps=2)


def test_a_nan_names_its_row_and_step_and_the_sampler_goes_on(target):
    def net(x, t, poison):
        return x.where(~(poison & (t >= 0.5))[:, None], math.nan)

    sampler = rf.Sampler(target.flow(net), steps=10, backend=target.backend)
    poison = {"poison": torch.tensor([False, True, True])}
    message = "row 1 stopped being finite in step 5, from t=0.5 to t=0.6"
    with pytest.raises(rf.NonFiniteError, match=message) as caught:
        sampler((3, 7), cond=poison)
    copied = pickle.loads(pickle.dumps(caught.value))
    assert (copied.row, copied.step) == (1, 5)

    failed = sampler.submit((3, 7), cond=poison)
    clean = sampler.submit((3, 7), cond={"poison": torch.tensor([False] * 3)})
    assert clean.result().isfinite().all()
    assert clean.done()
    with pytest.raises(rf.NonFiniteError, match=message):
        failed.result()


def test_other_sources_of_nan_are_told_apart():
    flow = rf.Flow(lambda x, t: x)
    with pytest.raises(rf.NonFiniteError, match="start is not finite in row 1"):
        rf.sample(flow, torch.tensor([[0.0], [math.inf]]), steps=2)
    with pytest.raises(rf.NonFiniteError, match=r"step 0.* The callback returned NaN"):
        rf.sample(flow, (2, 2), steps=2, callback=lambda step, t, x: x / 0)
    with pytest.raises(rf.NonFiniteError, match="outgrew float16"):
        rf.sample(flow, torch.full((1, 1), 60_000, dtype=torch.float16), steps=2)


def test_a_sampler_works_after_its_network_raised():
    def net(x, t, fail):
        if fail and t[0] > 0.6:
            raise KeyError("inside")
        return x * (math.nan if fail else 0)

    sampler = rf.Sampler(rf.Flow(net), steps=4)
    with pytest.raises(KeyError, match="inside"):
        sampler(torch.ones(2, 2), cond={"fail": True})
    assert (sampler(torch.ones(2, 2), cond={"fail": False}) == 1).all()
