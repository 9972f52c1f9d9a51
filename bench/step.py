"""Time per step with a network that costs nothing: ours, the peers, and the memory's own limit."""

import itertools
import subprocess
import sys
from functools import partial

import torch
from torch import Tensor

import rfkern as rf
from rfkern.plan import record
from rfkern.plan.planner import make_plan, plan
from rfkern.plan.trace import Brief
from rfkern.theory.readings import Direct

from . import formulas, peers
from .peers import Loop, Net
from .report import Settings, print_table, save, shape_name
from .timing import Run, interleaved

STEPS = 32
SHAPES = [(1, 50, 32), (1, 4096, 64), (16, 262_144), (100_000, 2)]
PAST_GPU_CACHE = [(256, 262_144), (32 * 2**20, 2)]
KINDS: dict[str, tuple[str, rf.Interpolation, rf.Method]] = {
    "euler": ("Euler on a straight path", rf.Straight(), rf.NaturalEuler()),
    "natural": ("Natural Euler on a spherical path", rf.Spherical(), rf.NaturalEuler()),
    "stochastic": ("A stochastic step", rf.Straight(), rf.NaturalSDE(2.0)),
    "multistep": ("A multistep step", rf.Straight(), rf.Multistep()),
    "tilted": ("A tilted Euler step", rf.Straight(), rf.NaturalEuler()),
}
DTYPES = torch.float32, torch.bfloat16
# "edited" is Euler with the latents replaced after each step, and includes the cost of replacing.
SCHEDULED: dict[str, rf.Method] = {
    "euler": rf.NaturalEuler(),
    "stochastic": rf.Renoise(),
    "multistep": rf.Multistep(),
    "edited": rf.NaturalEuler(),
}


def _ours(kind: str, net: Net, aim: Tensor, small: bool) -> dict[str, Loop]:
    _, interpolation, method = KINDS[kind]
    flow = rf.Flow(net, interpolation)
    sampler = partial(
        rf.Sampler, flow.tilt(aim, 0.5) if kind == "tilted" else flow, steps=STEPS, method=method
    )
    samplers = {"rfkern": sampler()}
    if kind == "tilted":
        samplers["rfkern untilted"] = rf.Sampler(flow, steps=STEPS)
    if aim.is_cuda:
        samplers["rfkern triton"] = sampler(backend="triton")
        if small:
            samplers["rfkern graph"] = sampler(compile="graph")
            samplers["rfkern triton graph"] = sampler(backend="triton", compile="graph")
    return {name: partial(made, seed=0) for name, made in samplers.items()}


def _peers(kind: str, net: Net, x: Tensor) -> dict[str, Loop | None]:
    theirs = partial(peers.rectified_flow, net=net, steps=STEPS, like=x)
    if kind == "euler":
        return {
            "diffusers": peers.diffusers_euler(net, STEPS, x.device),
            "rectified-flow": theirs("euler_sampler.EulerSampler", path="straight"),
            "flow_matching": peers.flow_matching(net, STEPS, x.device),
        }
    if kind == "tilted":
        return {}
    if kind == "multistep":
        return {"diffusers UniPC": peers.diffusers_unipc(net, STEPS, x.device)}
    if kind == "natural":
        return {
            "rectified-flow": theirs("curved_euler_sampler.CurvedEulerSampler", path="spherical")
        }
    curved = "stochastic_curved_euler_sampler.StochasticCurvedEulerSampler"
    return {
        "diffusers": peers.diffusers_euler(net, STEPS, x.device, stochastic=True),
        "rectified-flow": theirs(curved, path="straight"),
    }


def _limits(x: Tensor, output: Tensor) -> dict[str, Run]:
    third = torch.empty_like(x)
    # A copy in float32, since the state is.
    source, copy = x.float(), torch.empty_like(x, dtype=torch.float32)

    def repeated(operation: Run) -> None:
        for _ in range(STEPS):
            operation()

    return {
        "torch.add": partial(repeated, partial(torch.add, x, output, out=third)),
        "copy": partial(repeated, partial(copy.copy_, source)),
    }


def _measure(
    kind: str, shape: tuple[int, ...], dtype: torch.dtype, settings: Settings
) -> dict[str, float]:
    x, output = (torch.randn(shape, device=settings.device).to(dtype) for _ in range(2))

    def net(x: Tensor, t: Tensor) -> Tensor:
        return output

    aim = torch.randn_like(x[:1])
    small = shape not in PAST_GPU_CACHE
    loops, eager = _ours(kind, net, aim, small), formulas.eager(kind, net, STEPS, aim)
    for name, loop in _peers(kind, net, x).items():
        loops[name if loop else f"eager torch for {name}"] = loop or eager
    loops["eager torch"] = eager
    if kind in ("euler", "stochastic", "tilted"):
        loops["torch.compile"] = formulas.compiled(kind, net, STEPS, aim)
        if x.is_cuda and small:
            loops["torch.compile graph"] = formulas.captured(loops["torch.compile"], x)
    runs = {name: partial(loop, x) for name, loop in loops.items()} | _limits(x, output)
    times = interleaved(runs, x.device, settings.seconds)
    return {name: time / STEPS for name, time in times.items()}


def _row(
    kind: str, shape: tuple[int, ...], dtype: torch.dtype, times: dict[str, float]
) -> dict[str, object]:
    row: dict[str, object] = {
        "shape": shape_name(shape),
        "dtype": str(dtype).removeprefix("torch."),
    }
    for name, time in times.items():
        shown = f"{time:,.0f}" if time >= 100 else f"{time:.3g}"
        row[name] = (
            shown if name.startswith("rfkern") else f"{shown} ({time / times['rfkern']:.2f}×)"
        )
    if shape in PAST_GPU_CACHE:
        # Beside its planes, a step reads the output, and writes the input and a time a row.
        _, path, method = KINDS[kind]
        stages = plan(Brief(Direct(path, "velocity"), method, rf.grids.uniform(STEPS))).table
        uses = int(stages[STEPS // 2, record.USES])
        moved = (
            4 * (record.reads_of(uses) + record.writes_of(uses)) + 2 * dtype.itemsize + 4 / shape[1]
        )
        rates = (moved / times[name] * times["copy"] / 8 for name in ("rfkern", "rfkern triton"))
        row["of copy bandwidth"] = ", ".join(f"{rate:.0%}" for rate in rates)
    return row


def _captured_step(kind: str, shape: tuple[int, ...], settings: Settings) -> dict[str, object]:
    """What one more step adds to a graph, apart from the fixed cost of a call."""
    x, output = torch.randn(2, *shape, device=settings.device)
    flow = rf.Flow(lambda x, t: output)
    runs: dict[str, Run] = {}
    for steps in (8, 64):
        sampler = partial(rf.Sampler, flow, steps=steps, method=KINDS[kind][2], compile="graph")
        loops: dict[str, Loop] = {
            "rfkern": partial(sampler(), seed=0),
            "rfkern triton": partial(sampler(backend="triton"), seed=0),
            "torch.compile": formulas.captured(formulas.compiled(kind, flow.net, steps, x[:1]), x),
        }
        runs |= {f"{name} {steps}": partial(loop, x) for name, loop in loops.items()}
    times = interleaved(runs, x.device, settings.seconds)
    added = {name: (times[f"{name} 64"] - times[f"{name} 8"]) / 56 for name in loops}
    return {"step": kind, "shape": shape_name(shape), **added}


def _scheduler_step(
    kind: str, shape: tuple[int, ...], dtype: torch.dtype, settings: Settings
) -> dict[str, float]:
    """`scheduler.step` in a pipeline's loop: ours, and that of the class which it replaces."""
    x, output = (torch.randn(shape, device=settings.device).to(dtype) for _ in range(2))

    def net(x: Tensor, t: Tensor) -> Tensor:
        return output

    blended = output if kind == "edited" else None
    ours = rf.diffusers.FlowScheduler(method=SCHEDULED[kind])
    ours.set_timesteps(STEPS, device=x.device)
    stock = (
        peers.diffusers_unipc(net, STEPS, x.device)
        if kind == "multistep"
        else peers.diffusers_euler(net, STEPS, x.device, kind == "stochastic", blended)
    )
    assert stock is not None
    runs = {
        "rfkern": partial(peers.diffusers_loop(ours, net, blended), x),
        "stock": partial(stock, x),
    }
    times = interleaved(runs, x.device, settings.seconds)
    return {name: time / STEPS for name, time in times.items()}


def _scheduler_steps(settings: Settings) -> list[dict[str, object]]:
    results: list[dict[str, object]] = []
    rows = []
    for kind, shape, dtype in itertools.product(SCHEDULED, SHAPES[:3], DTYPES):
        if settings.only in _case(f"scheduler {kind}", shape, dtype):
            times = _scheduler_step(kind, shape, dtype, settings)
            name = f"scheduler {kind}"
            results.append({"step": name, "shape": shape, "dtype": str(dtype), "µs": times})
            rows.append({"step": kind} | _row(kind, shape, dtype, times))
    print_table("FlowScheduler.step against diffusers' Euler, or UniPC for multistep: µs", rows)
    return results


def _case(kind: str, shape: tuple[int, ...], dtype: torch.dtype) -> str:
    return f"{kind} {'x'.join(map(str, shape))} {dtype}"


def _overheads(settings: Settings) -> dict[str, object]:
    x = torch.randn(SHAPES[0], device=settings.device)
    flow = rf.Flow(lambda x, t: x)
    sampler = rf.Sampler(flow, steps=STEPS)
    runs = {"sample": partial(rf.sample, flow, x, steps=STEPS), "Sampler": partial(sampler, x)}
    times = interleaved(runs, settings.device, settings.seconds)
    script = (
        "import time, torch; t = time.perf_counter(); import rfkern; print(time.perf_counter() - t)"
    )
    importing = float(subprocess.check_output([sys.executable, "-c", script]))
    grid = rf.grids.uniform(50)
    briefs = {method: Brief(flow.reading, method, grid) for method in (rf.Multistep(), rf.RK4())}
    plans = {repr(method): partial(make_plan, brief) for method, brief in briefs.items()}
    planning = interleaved(plans, torch.device("cpu"), settings.seconds)
    return {
        **{f"planning 50 steps of {name}, ms": time / 1000 for name, time in planning.items()},
        "rf.sample over a Sampler, µs a call": times["sample"] - times["Sampler"],
        "import rfkern after torch, s": importing,
    }


def run(settings: Settings) -> None:
    shapes = SHAPES + (PAST_GPU_CACHE if settings.device.type == "cuda" else [])
    results: list[dict[str, object]] = []
    for kind, (title, _, _) in KINDS.items():
        rows = []
        for shape, dtype in itertools.product(shapes, DTYPES):
            if settings.only in _case(kind, shape, dtype):
                times = _measure(kind, shape, dtype, settings)
                results.append({"step": kind, "shape": shape, "dtype": str(dtype), "µs": times})
                rows.append(_row(kind, shape, dtype, times))
        print_table(f"{title}: µs a step over {STEPS} steps (and as a multiple of ours)", rows)
    if peers.installed("diffusers"):
        results += _scheduler_steps(settings)
    if settings.device.type == "cuda" and settings.only in "captured":
        small = itertools.product(("euler", "stochastic"), (SHAPES[0], SHAPES[1], SHAPES[3]))
        rows = [_captured_step(kind, shape, settings) for kind, shape in small]
        results += rows
        print_table("Captured, in float32: µs for each further step, from 8 steps to 64", rows)
    if not settings.only:
        results.append(_overheads(settings))
        print_table("Fixed costs", results[-1:])
    save(settings, results)
