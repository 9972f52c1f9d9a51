"""Requests a second under Poisson arrivals, with p99 latency at most twice the longest one's alone.

Each contender is tuned on a model: its policy, run on paper against measured step times, with no
other cost. It is then run live, in turns with the others, to find the rate that it really holds.
"""

import contextlib
import dataclasses
import gc
import itertools
import statistics
import timeit
from collections.abc import Callable
from functools import partial
from typing import Any, NamedTuple

import numpy as np
import torch
from torch import nn

import rfkern as rf

from . import networks, serve_http, serve_threads
from .report import Settings, print_table, save, shape_name
from .serve_live import Class, Submit, Workload, network_alone, offer, saturated
from .serve_policies import DYNAMIC, ENGINE, ONE, Bracket, Model, Policy, Trace, p99
from .serve_soak import Soak
from .timing import interleaved

MIXED = list(itertools.product((4, 8, 20, 50), (rf.NaturalEuler(), rf.NaturalSDE(2.0))))
EQUAL: list[Class] = [(8, rf.NaturalEuler())]

_TUNING_REQUESTS, _MODEL_REQUESTS, _SOAK_REQUESTS = 2_000, 20_000, 100_000
_FEWEST_LIVE, _MOST_LIVE = 64, 20_000


class Case(NamedTuple):
    make: Callable[[], nn.Module]
    shape: tuple[int, ...]
    classes: list[Class]
    max_batch: int = 32


def _cases(device: torch.device) -> dict[str, Case]:
    on_gpu = device.type == "cuda"
    # One row keeps either device busy.
    tokens, width, layers = (4096, 1024, 4) if on_gpu else (256, 64, 1)
    narrow = partial(networks.Transformer, tokens=8, channels=8, width=64, layers=4)
    heavy = partial(networks.Transformer, tokens, 32, width, layers)
    return {
        "action head": Case(networks.action_head, (50, 32), MIXED, 64 if on_gpu else 16),
        "narrow head": Case(narrow, (8, 8), MIXED),
        "narrow head, equal requests": Case(narrow, (8, 8), EQUAL),
        "MLP": Case(networks.MLP, (2,), MIXED),
        "compute-bound": Case(heavy, (tokens, 32), MIXED, max_batch=8),
    }


def _model(workload: Workload, seconds: float) -> Model:
    steps = [count for count, _ in workload.classes]
    longest = workload.longest
    runs = {str(n): partial(workload.whole, 0, [*range(n)]) for n in workload.sizes}
    runs["longest"] = partial(workload.whole, longest, [0])
    measured = interleaved(runs, workload.device, seconds / 3)
    bound = 2e-6 * measured.pop("longest")
    # A short trajectory's fixed cost would overstate a step's, so the longest sets the scale.
    fixed = max(0.0, 1e-6 * measured["1"] / steps[0] - bound / 2 / steps[longest])
    each = [1e-6 * time / steps[0] - fixed for time in measured.values()]
    padded = [workload.padded(n) for n in range(workload.max_batch + 1)]
    return Model(np.interp(padded, workload.sizes, each).tolist(), steps, bound)


def _live(
    workload: Workload, guesses: dict[Policy, float], model: Model, seconds: float
) -> dict[Policy, dict[str, Any]]:
    """The best trial of each contender. A slow network gets fewer trials, of fewer requests."""
    brackets = {policy: Bracket(0.9 * guess, 1.2) for policy, guess in guesses.items()}
    alone = statistics.mean(model.steps) * model.seconds[1]
    trials, tries = (3, 1) if _FEWEST_LIVE * alone > 6 * seconds else (6, 2)
    best: dict[Policy, dict[str, Any]] = {policy: {} for policy in guesses}
    passed_at: dict[Policy, int] = {}
    with contextlib.ExitStack() as stack:
        servers = {policy: stack.enter_context(workload.server(policy)) for policy in guesses}
        gc.freeze()  # As a server does. A full collection takes longer than most bounds.
        stack.callback(gc.unfreeze)
        for turn, (policy, bracket) in itertools.product(range(3 * trials), brackets.items()):
            # After a guess far too high, the search goes on past the first trial that passes.
            if turn >= trials and turn - passed_at.get(policy, turn) > trials // 2:
                continue
            rate = bracket.next
            each = min(1 / rate, alone + 1e-3)  # About the time that a request keeps it busy.
            count = int(np.clip(3 * seconds / each, _FEWEST_LIVE, _MOST_LIVE))
            trace = Trace.draw(count, len(workload.classes))
            # One stall of the machine would otherwise cap the whole search.
            shares = (_trial(workload, servers[policy], trace, rate) for _ in range(tries))
            share = next((share for share in shares if share <= 1), None)
            bracket.record(share is not None)
            if share is not None:
                passed_at.setdefault(policy, turn)
                best[policy] = {"live, 1/s": rate, "p99 ÷ bound": share, "requests": count}
    return best


def _trial(workload: Workload, submit: Submit, trace: Trace, rate: float) -> float:
    """p99 as a share of the bound, which is measured anew: a shared machine's speed drifts."""
    longest = partial(workload.whole, workload.longest, [0])
    bound = 2 * statistics.median(timeit.repeat(longest, number=1, repeat=3))
    return p99(offer(submit, trace, rate, bound)) / bound


def _throughput(workload: Workload, model: Model, seconds: float) -> list[dict[str, Any]]:
    short, long = (Trace.draw(n, len(model.steps)) for n in (_TUNING_REQUESTS, _MODEL_REQUESTS))
    policies = [model.tuned(name, workload.sizes, short) for name in (ONE, DYNAMIC, ENGINE)]
    modelled = {policy: model.best_rate(policy, long) for policy in policies}
    live = _live(workload, modelled, model, seconds)
    return [
        {"": policy.name, "max batch": policy.max_batch, "wait, ms": 1e3 * policy.wait}
        | {
            "first": "least slack" if policy.head_start else "oldest",
            "model, 1/s": modelled[policy],
        }
        | live[policy]
        for policy in policies
    ]


def _saturation(workload: Workload, seconds: float) -> float:
    alone = network_alone(workload)
    with workload.engine(workload.max_batch) as engine:
        shares = [saturated(workload, engine, seconds) / alone(seconds) for _ in range(5)]
    return statistics.median(shares)


def _gain(rows: list[dict[str, Any]], column: str) -> float | None:
    *others, ours = (row.get(column, 0.0) for row in rows)
    return ours / max(others) if ours and max(others) else None


def _measure(name: str, case: Case, settings: Settings) -> dict[str, Any]:
    torch.manual_seed(0)
    dtype = torch.bfloat16 if settings.device.type == "cuda" else torch.float32
    flow = rf.Flow(case.make().to(settings.device, dtype).eval())
    workload = Workload(flow, case.shape, case.classes, case.max_batch)
    model = _model(workload, settings.seconds)
    rows = _throughput(workload, model, settings.seconds)
    title = f"{name} on {shape_name(case.shape)} in {dtype}: p99 within {1e3 * model.bound:,.1f} ms"
    print_table(title, rows)
    summary = {
        "": name,
        "a step, ms": 1e3 * model.seconds[1],
        "full batch": case.max_batch,
        "rate of a full batch ÷ of 1": case.max_batch * model.seconds[1] / model.seconds[-1],
        "gain, live": _gain(rows, "live, 1/s"),
        "gain, model": _gain(rows, "model, 1/s"),
        "saturated ÷ network": _saturation(workload, settings.seconds),
    }
    return {"summary": summary, "contenders": rows, "model": model._asdict()}


def _soak(device: torch.device) -> dict[str, object]:
    soak = Soak(device)
    memory: list[dict[str, Any]] = soak.run(_SOAK_REQUESTS)
    lost = _SOAK_REQUESTS - soak.outcomes.total()
    outcomes: dict[str, Any] = {"lost": lost, "WRONG": 0, **soak.outcomes}
    print_table(f"soak: what became of {_SOAK_REQUESTS:,} requests", [outcomes])
    print_table("soak: memory", memory)
    if lost or outcomes["WRONG"]:
        raise SystemExit("The soak failed.")
    return {"outcomes": outcomes, "memory": memory}


def run(settings: Settings) -> None:
    if settings.only == "soak":
        save(dataclasses.replace(settings, benchmark="soak"), _soak(settings.device))
        return
    if settings.only == "threads":
        rows = [
            {"": name} | serve_threads.measure(rf.Flow(case.make().eval()), case.shape, settings)
            for name, case in _cases(torch.device("cpu")).items()
            if case.classes is MIXED
        ]
        print_table(f"ms for one request of {serve_threads.STEPS} steps on the CPU", rows)
        save(dataclasses.replace(settings, benchmark="threads"), rows)
        return
    cases = {name: case for name, case in _cases(settings.device).items() if settings.only in name}
    results: dict[str, Any] = {name: _measure(name, case, settings) for name, case in cases.items()}
    print_table(
        "the engine's gain over the better of the others, and its rows a second when saturated",
        (result["summary"] for result in results.values()),
    )
    if settings.only.upper() in "HTTP":
        results["HTTP"] = serve_http.measure(settings.device, 3 * settings.seconds)
        title = f"{serve_http.STEPS} steps of no network on {shape_name(serve_http.SHAPE)}"
        print_table(f"the cost of HTTP: {title}", results["HTTP"])
    save(settings, results)
