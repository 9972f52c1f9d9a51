"""What the sweep times: each feature, as its users call it."""

from collections.abc import Callable
from contextlib import ExitStack
from dataclasses import dataclass
from functools import partial
from typing import Any, TypeAlias

import torch
from torch import Tensor

import rfkern as rf
from rfkern import diagnostics, ops
from rfkern.runtime.seeds import Seed

from .networks import MLP
from .timing import Run

STEPS = 12


@dataclass
class Rig:
    """A state, and networks that cost next to nothing and count their calls."""

    x: Tensor
    output: Tensor
    closing: ExitStack
    calls: int = 0

    def __post_init__(self) -> None:
        self._doubled = torch.cat([self.output, self.output])
        self.flow = rf.Flow(self.net, dtype=self.x.dtype, device=self.x.device)
        self.smooth = rf.Flow(self.halved, dtype=self.x.dtype, device=self.x.device)
        self.each = torch.linspace(0.1, 0.8, len(self.x), device=self.x.device)
        self.later = self.each + 0.1
        self.cond = {"y": self.each}

    def net(self, x: Tensor, t: Tensor, **cond: Any) -> Tensor:
        self.calls += 1
        return self.output if len(x) == len(self.output) else self._doubled

    def halved(self, x: Tensor, t: Tensor) -> Tensor:
        self.calls += 1
        return 0.5 * x

    def sampled(
        self, flow: rf.Flow, method: rf.Method | None = None, seed: Seed = 0, **options: Any
    ) -> Run:
        sampler = rf.Sampler(flow, steps=STEPS, method=method or rf.NaturalEuler())
        return partial(sampler, self.x, seed=seed, **options)

    def guided(self, scale: float | Tensor) -> Run:
        return self.sampled(self.flow.guide(scale, null={"y": 0}), cond=self.cond)

    def tilted(self, eta: Tensor) -> Run:
        return self.sampled(self.flow.tilt(self.output[:1], eta))

    def source(self, std: Tensor) -> rf.Flow:
        normal = torch.distributions.Normal(self.output[0].float(), std)
        return rf.Flow(self.net, source=normal, dtype=self.x.dtype, device=self.x.device)


Feature: TypeAlias = Callable[[Rig], Run]

_METHODS = [
    *(rf.NaturalEuler(), rf.Euler(), rf.Multistep(), rf.Heun(), rf.Midpoint(), rf.RK4()),
    *(rf.NaturalSDE(), rf.Ancestral(), rf.SDE(), rf.Renoise(), rf.Overshoot(), rf.Langevin()),
]


def _method(method: rf.Method, r: Rig) -> Run:
    return r.sampled(r.flow, method)


def _estimator(estimator: str, r: Rig) -> Run:
    return partial(rf.log_prob, r.smooth, r.x, steps=STEPS, estimator=estimator, probes=2, seed=0)


def _diagnostic(name: str, r: Rig) -> Run:
    flows = [r.smooth] * (2 if name == "kl_divergence" else 1)
    return partial(getattr(diagnostics, name), *flows, r.x, nodes=3, seed=0)


def _tuned(r: Rig) -> Run:
    weights = [(1.0, *[0.01] * min(step + 1, 6)) for step in range(STEPS)]
    return r.sampled(r.flow, rf.Tuned(rf.Straight(), rf.grids.uniform(STEPS), weights))  # type: ignore[arg-type]


def _scheduler(r: Rig) -> Run:
    scheduler = rf.diffusers.FlowScheduler(method=rf.Multistep())

    def pipeline() -> None:
        scheduler.set_timesteps(STEPS, device=r.x.device)
        x = r.x
        for t in scheduler.timesteps:
            x = scheduler.step(r.net(x, t), t, x, return_dict=False)[0]

    return pipeline


def _engine(r: Rig) -> rf.Engine:
    """One sample is the whole of x."""
    flow = rf.Flow(lambda x, t: r.net(x[0], t)[None], dtype=r.x.dtype, device=r.x.device)
    return r.closing.enter_context(rf.Engine(flow, r.x.shape, 1, steps=STEPS, check=False))


def _request(r: Rig) -> Run:
    engine = _engine(r)
    return lambda: engine.submit(start=r.x).result()


def _http(format: str, r: Rig) -> Run:
    """In one process, with no socket."""
    from fastapi.testclient import TestClient

    from rfkern.serving import Api, create_app

    client = r.closing.enter_context(TestClient(create_app(_engine(r), Api(anonymous=True))))
    return lambda: client.post("/sample", json={"seed": 0, "format": format}).raise_for_status()


def _reward(x: Tensor) -> Tensor:
    return x.flatten(1)[:, 0]


def _same(x: Tensor, t: Tensor) -> Tensor:
    return x


def _eager_step(r: Rig, rate: float) -> Tensor:
    """The straight step with a time for each row, as it is written by hand."""
    now, then = (t.view(-1, *[1] * (r.x.ndim - 1)) for t in (r.each, r.later))
    if not rate:
        return torch.addcmul(r.x, then - now, r.output).to(r.x.dtype)
    data, kept = torch.addcmul(r.x, 1 - now, r.output), (1 - rate * (then - now)).clamp(min=0)
    noise = kept * (data - r.output) + (1 - kept**2).sqrt() * torch.randn_like(r.x)
    return torch.addcmul(noise, then, data - noise).to(r.x.dtype)


def _eager_loss(r: Rig) -> Tensor:
    t = torch.rand(len(r.x), *[1] * (r.x.ndim - 1), device=r.x.device)
    noise = torch.randn(r.x.shape, dtype=torch.result_type(r.x, t), device=r.x.device)
    output = r.net(t * r.x + (1 - t) * noise, t.flatten())
    return (r.x - noise - output).square().mean()


def _eager_reward(r: Rig) -> Tensor:
    """Euler steps on a straight path with the reward's gradient, as they are written by hand."""
    x = r.x.to(torch.promote_types(r.x.dtype, torch.float32))
    for t in (step / STEPS for step in range(STEPS)):
        with torch.enable_grad():
            x = x.detach().requires_grad_()
            velocity = r.halved(x.to(r.x.dtype), x.new_full((len(x),), t))
            (gradient,) = torch.autograd.grad(_reward(x + (1 - t) * velocity).sum(), x)
        x = x + (velocity + (1 - t) / max(t, 0.2) * gradient) / STEPS
    return x


def _network(r: Rig) -> Run:
    """In at least float32, which a CPU runs quicker than halves."""
    x = r.x.flatten(1).to(torch.promote_types(r.x.dtype, torch.float32))
    return partial(MLP(x.shape[1]).to(x), x, r.each)


FEATURES: dict[str, Feature] = {
    "one call of an MLP": _network,
    **{type(method).__name__: partial(_method, method) for method in _METHODS},
    "Tuned": _tuned,
    "FlowScheduler, Multistep": _scheduler,
    "Engine": _request,
    **{f"HTTP, {format}": partial(_http, format) for format in ("safetensors", "json")},
    "rf.sample": lambda r: partial(rf.sample, r.flow, r.x.shape, steps=STEPS, seed=0),
    "trajectory": lambda r: partial(rf.trajectory, r.flow, r.x, steps=STEPS),
    "invert": lambda r: partial(rf.invert, r.flow, r.x, steps=STEPS),
    "callback": lambda r: r.sampled(r.flow, callback=lambda step, t, x: None),
    "a seed a row": lambda r: r.sampled(r.flow, rf.NaturalSDE(), seed=range(len(r.x))),
    "convert": lambda r: r.sampled(r.flow.convert(rf.Spherical())),
    "guide": lambda r: r.guided(2.0),
    "guide, a scale a row": lambda r: r.guided(r.each),
    "tilt": lambda r: r.sampled(r.flow.tilt(r.output[:1], 0.5)),
    "tilt, a target a row": lambda r: r.sampled(r.flow.tilt(r.output, 0.5)),
    "tilt, an eta a row": lambda r: r.tilted((4 * r.each).round()),
    "tilt, an eta a row, shuffled": lambda r: r.tilted(torch.randint(4, r.each.shape)),
    "tilt_by": lambda r: r.sampled(r.smooth.tilt_by(_reward)),
    "eager reward guidance": lambda r: partial(_eager_reward, r),
    "deform": lambda r: r.sampled(r.flow.deform(_same, _same)),
    "source": lambda r: r.sampled(r.source(1 + r.output[0].abs().float()), rf.NaturalSDE()),
    "steer": lambda r: partial(
        rf.steer, r.smooth, (1, *r.x.shape[1:]), _reward, particles=len(r.x), steps=STEPS, seed=0
    ),
    "flow.velocity": lambda r: partial(r.flow.velocity, r.x, 0.3),
    "flow.velocity, a time a row": lambda r: partial(r.flow.velocity, r.x, r.each),
    "ops.noise": lambda r: partial(
        ops.noise, r.x.shape, seed=0, dtype=r.x.dtype, device=r.x.device
    ),
    "ops.natural_euler_step": lambda r: partial(ops.natural_euler_step, r.x, r.output, 0.3, 0.4),
    "ops.natural_euler_step, a time a row": lambda r: partial(
        ops.natural_euler_step, r.x, r.output, r.each, r.later
    ),
    "ops.sde_step": lambda r: partial(ops.sde_step, r.x, r.output, 0.3, 0.4, seed=0),
    "ops.sde_step, a time a row": lambda r: partial(
        ops.sde_step, r.x, r.output, r.each, r.later, seed=0
    ),
    "eager Euler step, a time a row": lambda r: partial(_eager_step, r, 0.0),
    "eager stochastic step, a time a row": lambda r: partial(_eager_step, r, 1.0),
    "ops.tilt_input": lambda r: partial(ops.tilt_input, r.x, 0.3, r.output[:1], 0.5),
    "ops.tilt_output": lambda r: partial(ops.tilt_output, r.x, r.output, 0.3, r.output[:1], 0.5),
    "ops.probes": lambda r: partial(
        ops.probes, (1, *r.x.shape), seed=0, dtype=r.x.dtype, device=r.x.device
    ),
    "ops.probe_dot": lambda r: partial(ops.probe_dot, r.x[None], seed=0),
    "flow_loss": lambda r: partial(rf.training.flow_loss, r.flow, r.x),
    "eager flow loss": lambda r: partial(_eager_loss, r),
    **{f"log_prob, {name}": partial(_estimator, name) for name in ("vjp", "jvp", "stein")},
    **{
        name: partial(_diagnostic, name)
        for name in (
            *("straightness", "mean_curvature", "entropy", "transport_bound"),
            *("least_loss", "kl_divergence", "wasserstein_bound"),
        )
    },
}
