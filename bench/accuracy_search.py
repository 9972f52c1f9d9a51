"""The best that diffusers' solvers can do in a number of calls, over settings and grids."""

import functools
import hashlib
import itertools
import json
from pathlib import Path
from typing import NamedTuple

from torch import Tensor

import rfkern as rf
from rfkern.theory.cond import map_leaves

from . import accuracy_peers
from .accuracy_cases import Case
from .accuracy_peers import SETTINGS
from .accuracy_truth import distance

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


def grids(flow: rf.Flow, calls: int) -> dict[str, tuple[float, ...]]:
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


def best_peer(case: Case, calls: int, truth: Tensor, kept_at: Path) -> Best:
    """The least error on the case's own noises, which favours the peer. It is kept on disk."""
    asked = repr((_SOLVERS, grids(case.flow, calls))).encode()
    path = Path(f"{kept_at}-peer-{hashlib.sha256(asked).hexdigest()[:8]}.json")
    if not path.exists():
        path.write_text(json.dumps(_search(case, calls, truth)))
    return Best(*json.loads(path.read_text()))


def _search(case: Case, calls: int, truth: Tensor) -> Best:
    times = grids(case.flow, calls)

    @functools.cache
    def error(pair: tuple[int, str], rows: int | None) -> float:
        cond = map_leaves(lambda leaf, _: leaf[:rows], case.cond or {})
        x = accuracy_peers.sample(
            *_SOLVERS[pair[0]], case.flow, case.noise[:rows], times[pair[1]], cond
        )
        return distance(x, truth[:rows])

    def ranked(solvers: list[int], names: list[str], rows: int) -> list[tuple[int, str]]:
        """Best first. Settings that give the same samples count once."""
        found = {error(pair, rows): pair for pair in itertools.product(solvers, names)}
        return [pair for _, pair in sorted(found.items())]

    if case.screened is None:
        finalists = ranked(list(range(len(_SOLVERS))), list(times), 100)[:12]
    else:  # A slow network: the grid, then the solver, then the best of each together.
        first, second, *_ = (name for _, name in ranked([_USUAL], list(times), 2))
        higher = [i for i, (_, options) in enumerate(_SOLVERS) if options["solver_order"] > 1]
        finalists = ranked(higher, [first], 2)[:2]
        finalists.append((finalists[0][0], second))
    solver, grid = best = min(finalists, key=lambda pair: error(pair, None))
    peer, options = _SOLVERS[solver]
    return Best(error(best, None), f"{peer}, {grid}, {options}")
