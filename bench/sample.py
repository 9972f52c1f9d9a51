"""Whole trajectories of real networks: ours, the peers, and the network alone as the floor."""

from collections.abc import Callable
from functools import partial

import torch
from torch import Tensor, nn

import rfkern as rf

from . import formulas, networks, peers
from .peers import Loop, Net
from .report import Settings, print_table, save, shape_name
from .timing import interleaved

STEPS = 10
MODELS: dict[str, tuple[Callable[[], nn.Module], tuple[int, ...]]] = {
    "action head": (networks.action_head, (1, 50, 32)),
    "MLP": (networks.MLP, (100_000, 2)),
    "DiT": (networks.DiT, (2, 4, 32, 32)),
}


def _alone(net: Net, like: Tensor) -> Loop:
    t = torch.full((len(like),), 0.5, device=like.device)

    def loop(x: Tensor) -> Tensor:
        for _ in range(STEPS):
            output = net(x, t)
        return output

    return loop


def _by_hand(net: Net, like: Tensor) -> Loop:
    times = [torch.full((len(like),), k / STEPS, device=like.device) for k in range(STEPS)]

    def loop(x: Tensor) -> Tensor:
        for t in times:
            x = torch.add(x, net(x, t), alpha=1 / STEPS)
        return x

    return loop


def _peers(net: Net, x: Tensor, suffix: str) -> dict[str, Loop]:
    found = {
        "diffusers": peers.diffusers_euler(net, STEPS, x.device),
        "rectified-flow": peers.rectified_flow(
            "euler_sampler.EulerSampler", net, STEPS, x, "straight"
        ),
        "flow_matching": peers.flow_matching(net, STEPS, x.device),
    }
    return {
        (name if loop else f"eager torch for {name}") + suffix: loop or _by_hand(net, x)
        for name, loop in found.items()
    }


def _contenders(net: nn.Module, x: Tensor) -> dict[str, Loop]:
    sampler = partial(rf.Sampler, rf.Flow(net), steps=STEPS)
    torch.compiler.reset()
    compiled = torch.compile(net, dynamic=False)
    # On a CPU, "reduce-overhead" is the default mode.
    graphed = torch.compile(net, dynamic=False, mode="reduce-overhead") if x.is_cuda else compiled
    loops: dict[str, Loop] = {
        "rfkern, compile=True": sampler(compile=True),
        "rfkern": sampler(),
        "compiled network alone": _alone(compiled, x),
        "network alone": _alone(net, x),
    }
    if x.is_cuda:
        loops["rfkern, compile='graph'"] = sampler(compile="graph")
        loops["captured compiled network alone"] = formulas.captured(_alone(compiled, x), x)
        loops["captured network alone"] = formulas.captured(_alone(net, x), x)
        loops["eager loop, captured by hand"] = formulas.captured(_by_hand(net, x), x)
    return loops | _peers(net, x, "") | _peers(graphed, x, ", compiled network")


def run(settings: Settings) -> None:
    dtype = torch.bfloat16 if settings.device.type == "cuda" else torch.float32
    results: dict[str, dict[str, float]] = {}
    for name, (make, shape) in MODELS.items():
        if settings.only in name:
            torch.manual_seed(0)
            net = make().to(settings.device, dtype).eval()
            x = torch.randn(shape, device=settings.device, dtype=dtype)
            runs = {label: partial(loop, x) for label, loop in _contenders(net, x).items()}
            results[f"{name} on {shape_name(shape)}"] = interleaved(
                runs, x.device, settings.seconds
            )

    def cell(times: dict[str, float], label: str) -> str:
        return f"{times[label] / 1000:,.3f} ({times[label] / times['rfkern, compile=True']:.2f}×)"

    labels = sorted(next(iter(results.values()), ()), key=lambda label: "rfkern" not in label)
    print_table(
        f"ms for {STEPS} Euler steps in {dtype} (and as a multiple of the first row)",
        ({"": label} | {m: cell(times, label) for m, times in results.items()} for label in labels),
    )
    save(settings, {"dtype": str(dtype), "steps": STEPS, "µs": results})
