"""Likelihoods: error at equal time, the exact trace, and the probe kernel alone."""

import math
from collections.abc import Callable
from functools import partial
from typing import NamedTuple, TypeAlias

import torch
from torch import Tensor

import rfkern as rf
from rfkern import ops

from . import likelihood_peers
from .likelihood_cases import CASES, Case
from .likelihood_peers import Peer
from .report import Settings, print_table, save, shape_name
from .timing import Run, interleaved

Row: TypeAlias = dict[str, object]

# Everyone gets the time that the quicker peer takes for this many midpoint steps.
STEPS = 32
PEER_METHODS = {"midpoint": 2, "rk4": 4}
OUR_METHODS = {rf.Midpoint(): (8, 16, 32), rf.Multistep(): (16, 24, 32, 48)}
PROBE_SHAPES = [(1, 1, 1600), (4, 64, 64), (2, 16, 3072), (1, 16, 262_144), (1, 100_000, 2)]
PAST_GPU_CACHE = (1, 256, 262_144)


class Setting(NamedTuple):
    label: str
    run: Callable[[], Tensor]


def _error(setting: Setting, case: Case, repeats: int) -> float:
    errors = torch.stack([setting.run() - case.truth for _ in range(repeats)])
    return float(errors.square().mean().sqrt())


def _peer_settings(peer: Peer, case: Case) -> list[Setting]:
    """The same calls as one long run, or as the mean of shorter ones with a probe each."""

    def averaged(method: str, steps: int, runs: int) -> Tensor:
        return sum(peer(case.net, case.x, method, steps, False) for _ in range(runs)) / runs  # type: ignore[return-value]

    return [
        Setting(f"{runs} × {steps} {method} steps", partial(averaged, method, steps, runs))
        for method, calls in PEER_METHODS.items()
        for runs in (1, 2, 4, 8, 16, 32)
        if (steps := 2 * STEPS // (calls * runs))
    ]


def _our_settings(case: Case, rivals: dict[str, Setting], settings: Settings) -> list[Setting]:
    """For each method and grid, the most probes that fit in the quicker rival's time."""

    def ours(method: rf.Method, steps: int, probes: int) -> Tensor:
        return rf.log_prob(flow, case.x, steps=steps, method=method, probes=probes).value

    flow, found = rf.Flow(case.net), []
    for method, counts in OUR_METHODS.items():
        runs = {str(probes): partial(ours, method, 16, probes) for probes in (2, 6)}
        times = interleaved(runs | {n: s.run for n, s in rivals.items()}, case.x.device, 0)
        each, budget = (times["6"] - times["2"]) / 4, min(times[name] for name in rivals)
        for steps in counts:
            probes = min(64, math.floor(2 + (budget * 16 / steps - times["2"]) / max(each, 1)))
            if probes >= 1:
                label = f"{steps} steps of {type(method).__name__}, {probes} probes"
                found.append(Setting(label, partial(ours, method, steps, probes)))
    return found


def _equal_time(case: Case, settings: Settings) -> list[Row]:
    def best(candidates: list[Setting]) -> Setting:
        return min(candidates, key=lambda setting: _error(setting, case, 2))

    theirs = {
        name: _peer_settings(peer, case) for name, peer in likelihood_peers.available().items()
    }
    chosen = {name: candidates[0] for name, candidates in theirs.items()}
    chosen = {"rfkern": best(_our_settings(case, chosen, settings))} | chosen
    chosen |= {f"{name}, averaged": best(candidates) for name, candidates in theirs.items()}
    times = interleaved(
        {name: s.run for name, s in chosen.items()}, case.x.device, settings.seconds
    )
    errors = {name: _error(setting, case, 8) for name, setting in chosen.items()}
    return [
        {
            "": name,
            "setting": setting.label,
            "ms": times[name] / 1000,
            "RMS error, nats": errors[name],
            "over ours": errors[name] / errors["rfkern"],
        }
        for name, setting in chosen.items()
    ]


def _exact(case: Case, rows: int, settings: Settings) -> Row:
    x, sampler = (
        case.x[:rows],
        partial(rf.Sampler, rf.Flow(case.net), steps=8, method=rf.Midpoint()),
    )
    samplers = {"rfkern": sampler()} | (
        {"rfkern graph": sampler(compile="graph")} if x.is_cuda else {}
    )
    runs: dict[str, Run] = {
        name: partial(made.log_prob, x, probes="exact") for name, made in samplers.items()
    }
    for name, peer in likelihood_peers.available().items():
        runs[name] = partial(peer, case.net, x, "midpoint", 8, True)
    times = interleaved(runs, x.device, settings.seconds)
    return {"shape": shape_name(x.shape), **_relative({n: t / 1000 for n, t in times.items()})}


def _probes(shape: tuple[int, ...], settings: Settings) -> Row:
    values, copy = torch.randn(2, *shape, device=settings.device)

    def ours(backend: str | None) -> Tensor:
        ops.probes(shape, seed=0, device=values.device, backend=backend)
        return ops.probe_dot(values, seed=0, backend=backend)

    def eager() -> Tensor:
        signs = torch.empty_like(values).random_(2).mul_(2).sub_(1)
        return torch.linalg.vecdot(signs, values)

    runs: dict[str, Run] = {
        "rfkern": partial(ours, None),
        "eager torch": eager,
        "copy": partial(copy.copy_, values),
    }
    if values.is_cuda:
        runs["rfkern triton"] = partial(ours, "triton")
    return {
        "shape": shape_name(shape),
        **_relative(interleaved(runs, values.device, settings.seconds)),
    }


def _relative(times: dict[str, float]) -> Row:
    return {
        name: time
        if name == "rfkern"
        else f"{time:,.{0 if time >= 100 else 1}f} ({time / times['rfkern']:.2f}×)"
        for name, time in times.items()
    }


def run(settings: Settings) -> None:
    tables: dict[str, list[Row]] = {}

    def show(title: str, rows: list[Row]) -> None:
        tables[title] = rows
        print_table(title, rows)

    cases = {name: make(settings) for name, make in CASES.items() if settings.only in name}
    for name, case in cases.items():
        torch.manual_seed(0)
        show(f"{name}: error at equal time, for {len(case.x)} rows", _equal_time(case, settings))
    small = [case for case in cases.values() if case.x.ndim == 2]
    exact = [_exact(case, rows, settings) for case in small for rows in (1, 4, 32)]
    show("The exact trace: ms for 8 midpoint steps", exact)
    if settings.only in "probes":
        shapes = PROBE_SHAPES + [PAST_GPU_CACHE] * (settings.device.type == "cuda")
        title = "Making and reducing Rademacher probes, which moves the bytes of a copy: µs"
        show(title, [_probes(shape, settings) for shape in shapes])
    save(settings, tables)
