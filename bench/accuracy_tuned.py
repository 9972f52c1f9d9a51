"""N tuned calls against 2N calls of diffusers' best solver, on noises that tuning never saw."""

import hashlib
import math
from pathlib import Path
from typing import Any

import numpy as np

import rfkern as rf
from rfkern.features import tuning

from .accuracy_cases import CASES, Case
from .accuracy_plot import draw_tuned
from .accuracy_search import best_peers
from .accuracy_truth import distance, solved, stem
from .report import Settings, print_table, save

NAMES = ("digits", "digits, guidance 3", "ddpm-cifar10-32")
STEPS = range(5, 11)
PEER_CALLS = range(6, 21, 2)


def tuned(case: Case, steps: int, kept_at: Path) -> rf.Tuned:
    """With the default budget. The method is kept on disk until the tuner's source changes."""
    source = b"".join(map(Path.read_bytes, sorted(Path(tuning.__file__).parent.glob("*.py"))))
    path = Path(f"{kept_at}-tuned-{steps}-{hashlib.sha256(source).hexdigest()[:8]}.json")
    if not path.exists():
        rf.tune(case.flow, case.noise.shape, steps=steps, cond=case.cond, seed=0).save(path)
    method = rf.load_method(path)
    assert isinstance(method, rf.Tuned)
    return method


def _calls_for(error: float, peer: dict[int, float]) -> str:
    """The calls at which the peer has this error, between those that were measured."""
    calls = sorted(peer, reverse=True)
    errors = np.maximum.accumulate([peer[count] for count in calls])
    if not errors[0] <= error <= errors[-1]:
        return f"over {calls[0]}" if error < errors[0] else f"under {calls[-1]}"
    return f"{np.interp(math.log(error), np.log(errors), calls):.1f}"


def _measure(name: str, case: Case, settings: Settings) -> dict[str, Any]:
    kept_at = stem(name, case, settings)
    truth = solved(case, kept_at)[0]
    best = best_peers(case, PEER_CALLS, truth, kept_at)
    peer, rows = {calls: found.error for calls, found in best.items()}, []
    for steps in STEPS:
        method = tuned(case, steps, kept_at)
        assert method.report is not None
        x = rf.sample(case.flow, case.noise, method=method, cond=case.cond)
        error, each = distance(x, truth), (x - truth).flatten(1).square().mean(dim=1).sqrt()
        rows.append(
            {
                "N": steps,
                "tuned, N calls": error,
                "its median": float(each.median()),
                "peer, 2N calls": peer[2 * steps],
                "ratio": error / peer[2 * steps],
                "peer's calls for that error": _calls_for(error, peer),
                "calls to tune": f"{method.report.calls:,}",
            }
        )
    print_table(f"tuned {name}: RMS error of {len(truth):,} samples", rows)
    return {"rows": rows, "peer": peer, "best settings": {c: b.setting for c, b in best.items()}}


def run(names: list[str], settings: Settings) -> None:
    results = {name: _measure(name, CASES[name](settings), settings) for name in names}
    save(settings, results)
    curves = {
        name: ({row["N"]: row["tuned, N calls"] for row in result["rows"]}, result["peer"])
        for name, result in results.items()
    }
    draw_tuned(curves, settings.out / "tuned.png")
