"""Error against network calls: the RMS distance from an accurate solution from the same noise."""

import dataclasses
from typing import Any

from torch import Tensor

import rfkern as rf

from . import accuracy_peers, accuracy_tuned
from .accuracy_cases import CASES, Case
from .accuracy_peers import SETTINGS, Options
from .accuracy_plot import Errors, draw
from .accuracy_truth import distance, solved, stem
from .report import Settings, print_table, save

CALLS = (5, 6, 8, 10, 12, 16, 20)
# Each of ours, with its calls a step and the step counts to run.
METHODS: dict[str, tuple[rf.Method, int, tuple[int, ...]]] = {
    "Multistep": (rf.Multistep(), 1, CALLS),
    "NaturalEuler": (rf.NaturalEuler(), 1, (5, 8, 12, 20)),
    "Heun": (rf.Heun(), 2, (3, 4, 6, 10)),
    "Midpoint": (rf.Midpoint(), 2, (3, 4, 6, 10)),
    "RK4": (rf.RK4(), 4, (2, 3, 5)),
}
# How many settings of a peer go on from the screened rows to all of them.
FINALISTS = 3


def _best(peer: str, case: Case, calls: int, reference: Tensor) -> tuple[float, Options]:
    """The peer's least error at this many calls, and the setting that gives it."""
    times = case.grid(calls)

    def errors(candidates: list[Options], rows: int | None) -> list[tuple[float, Options]]:
        found: dict[float, Options] = {}  # Settings that give the same samples count once.
        for options in candidates:
            x = accuracy_peers.sample(peer, options, case.flow, case.noise[:rows], times, case.cond)
            found.setdefault(distance(x, reference[:rows]), options)
        return sorted(found.items())

    ranked = errors(SETTINGS[peer], case.screened)
    if case.screened is not None:
        ranked = errors([options for _, options in ranked[:FINALISTS]], None)
    return ranked[0]


def _measure(name: str, case: Case, settings: Settings) -> dict[str, Any]:
    reference, doubt = solved(case, stem(name, case, settings))
    errors: Errors = {}
    for label, (method, cost, counts) in METHODS.items():
        errors[label] = {}
        for steps in counts:
            times = case.grid(steps)
            x = rf.sample(case.flow, case.noise, steps=times, method=method, cond=case.cond)
            errors[label][cost * steps] = distance(x, reference)
    chosen = {}
    for peer in SETTINGS:
        best = {calls: _best(peer, case, calls, reference) for calls in CALLS}
        errors[peer] = {calls: error for calls, (error, _) in best.items()}
        chosen[peer] = {calls: options for calls, (_, options) in best.items()}
    return {
        "samples": len(case.noise),
        "reference": {"RK4 steps": len(case.fine) - 1, "distance at half the steps": doubt},
        "errors": errors,
        "best settings": chosen,
    }


def _ratios(errors: Errors) -> dict[str, object]:
    return {
        str(calls): f"{errors['Multistep'][calls] / min(errors[p][calls] for p in SETTINGS):.2f}"
        for calls in CALLS
    }


def _print(name: str, result: dict[str, Any]) -> None:
    errors = result["errors"]
    rows = [
        {"calls": label, **{str(calls): by_calls.get(calls) for calls in CALLS}}
        for label, by_calls in errors.items()
    ]
    rows.append({"calls": "Multistep / better peer", **_ratios(errors)})
    steps, doubt = result["reference"].values()
    print_table(
        f"{name}: RMS error of {result['samples']:,} samples, against {steps} steps of RK4 "
        f"(which moves by {doubt:.1g} with half as many)",
        rows,
    )


def run(settings: Settings) -> None:
    names = [name for name in CASES if settings.only in name]
    tuned = [name for name in accuracy_tuned.NAMES if settings.only in f"tuned {name}"]
    if not names and not tuned:
        choices = [*CASES, *(f"tuned {name}" for name in accuracy_tuned.NAMES)]
        raise SystemExit(f"--only {settings.only!r} matches none of: {'; '.join(choices)}.")
    if names:
        _compare(names, settings)
    if tuned:
        accuracy_tuned.run(tuned, dataclasses.replace(settings, benchmark="accuracy-tuned"))


def _compare(names: list[str], settings: Settings) -> None:
    results = {}
    for name in names:
        results[name] = _measure(name, CASES[name](settings), settings)
        _print(name, results[name])
    errors = {name: result["errors"] for name, result in results.items()}
    print_table(
        "Multistep's error over the better peer's, by network calls",
        ({"model": name, **_ratios(errors[name])} for name in names),
    )
    save(settings, results)
    draw(errors, settings.out / "accuracy.png")
