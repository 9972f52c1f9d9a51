"""The best that diffusers' solvers can do in a number of calls, over settings and grids."""

import functools
import hashlib
import itertools
import json
from collections.abc import Callable, Iterable
from pathlib import Path
from typing import NamedTuple, TypeAlias

from torch import Tensor

import rfkern as rf
from rfkern.theory.cond import map_leaves

from . import accuracy_peers
from .accuracy_cases import Case
from .accuracy_peers import SETTINGS
from .accuracy_truth import distance

Grids: TypeAlias = dict[str, tuple[float, ...]]
Pair: TypeAlias = tuple[int, str]  # A solver, by its place in `_SOLVERS`, and a grid.

_SOLVERS = [(peer, options) for peer, settings in SETTINGS.items() for options in settings]
_USUAL = _SOLVERS.index(
    (
        "UniPC",
        {"solver_order": 2, "solver_type": "bh2", "predict_x0": True, "disable_corrector": []},
    )
)


class Best(NamedTuple):
    error: float
    setting: str


def grids(flow: rf.Flow, calls: int) -> Grids:
    path, shifted = flow.interpolation, functools.partial(rf.grids.shifted, calls)
    if path == rf.Straight():
        shifts = 0.1, 0.15, 0.2, 0.25, 0.3, 0.35, 0.42, 0.5, 0.6, 0.7, 0.85, 1, 1.4, 2, 3
        return {f"shift {shift}": shifted(shift) for shift in shifts}
    # diffusers shifts only a flow's grid. A schedule gets both readings of that: in its own time,
    # and as the noise levels of a straight flow.
    found = {f"shift {shift} in t": shifted(shift) for shift in (0.35, 0.5, 0.7, 1)}
    for shift in (0.7, 1, 1.4, 2):
        found[f"shift {shift} in σ"] = rf.grids.matching(shifted(shift), rf.Straight(), path)
    return found | {"Karras": rf.grids.karras(calls, path, sigma_min=0.01, sigma_max=1000)}


def best_peers(case: Case, counts: Iterable[int], truth: Tensor, kept_at: Path) -> dict[int, Best]:
    """The least error at each count of calls, chosen on the case's own noises, to favour the peer.

    A search may miss, so the winner at each count also runs at the next smaller one.
    """
    found: dict[int, Best] = {}
    last = None
    for calls in sorted(counts, reverse=True):
        times = grids(case.flow, calls)
        best = _kept(kept_at, (_SOLVERS, times), functools.partial(_search, case, times, truth))
        if last is not None and last.setting != best.setting:
            pairs = itertools.product(range(len(_SOLVERS)), times)
            pair = next(pair for pair in pairs if _setting(pair) == last.setting)
            rerun = functools.partial(_run, case, times, truth, pair, None)
            best = min(best, _kept(kept_at, (last.setting, times), rerun))
        last = found[calls] = best
    return found


def _kept(kept_at: Path, key: object, find: Callable[[], Best]) -> Best:
    path = Path(f"{kept_at}-peer-{hashlib.sha256(repr(key).encode()).hexdigest()[:8]}.json")
    if not path.exists():
        path.write_text(json.dumps(find()))
    return Best(*json.loads(path.read_text()))


def _setting(pair: Pair) -> str:
    peer, options = _SOLVERS[pair[0]]
    return f"{peer}, {pair[1]}, {options}"


def _run(case: Case, times: Grids, truth: Tensor, pair: Pair, rows: int | None) -> Best:
    cond, noise = map_leaves(lambda leaf, _: leaf[:rows], case.cond or {}), case.noise[:rows]
    x = accuracy_peers.sample(*_SOLVERS[pair[0]], case.flow, noise, times[pair[1]], cond)
    return Best(distance(x, truth[:rows]), _setting(pair))


def _search(case: Case, times: Grids, truth: Tensor) -> Best:
    run = functools.cache(functools.partial(_run, case, times, truth))

    def ranked(solvers: list[int], names: list[str], rows: int) -> list[Pair]:
        """Best first. Settings that give the same samples count once."""
        found = {run(pair, rows).error: pair for pair in itertools.product(solvers, names)}
        return [pair for _, pair in sorted(found.items())]

    if case.screened is None:
        finalists = ranked(list(range(len(_SOLVERS))), list(times), 100)[:12]
    else:  # A slow network: the grid, then the solver, then the best of each together.
        first, second, *_ = (name for _, name in ranked([_USUAL], list(times), 2))
        higher = [i for i, (_, options) in enumerate(_SOLVERS) if options["solver_order"] > 1]
        finalists = ranked(higher, [first], 2)[:2]
        finalists.append((finalists[0][0], second))
    return min(run(pair, None) for pair in finalists)
