"""The accuracy benchmark's figure: a panel of error against calls for each model."""

import math
from pathlib import Path
from typing import Any, TypeAlias

from matplotlib.figure import Figure

Errors: TypeAlias = dict[str, dict[int, float]]  # By contender, then by network calls.

_COLUMNS = 3
_STYLES: dict[str, dict[str, Any]] = {
    "Multistep": {"color": "#0072b2", "marker": "o", "linewidth": 2.4, "zorder": 3},
    "UniPC": {"color": "#d55e00", "marker": "s", "linestyle": "--", "zorder": 4},
    "DPM-Solver++": {"color": "#e69f00", "marker": "D", "linestyle": "--"},
    "NaturalEuler": {"color": "#555555", "marker": "x"},
    "Heun": {"color": "#cc79a7", "marker": "^"},
    "Midpoint": {"color": "#009e73", "marker": "v"},
    "RK4": {"color": "#56b4e9", "marker": "P"},
}
_TUNED_STYLES: dict[str, dict[str, Any]] = {
    "tuned": _STYLES["Multistep"],
    "diffusers' best": _STYLES["UniPC"],
    "diffusers' best, drawn at half its calls": {"color": "#d55e00", "linestyle": ":"},
}


def draw(models: dict[str, Errors], path: Path) -> None:
    _draw(models, _STYLES, "Multistep", path)


def draw_tuned(models: dict[str, tuple[dict[int, float], dict[int, float]]], path: Path) -> None:
    """Each model has the tuned methods' errors, and the peer's."""
    panels = {}
    for name, (tuned, peer) in models.items():
        curves = tuned, peer, {calls: peer[2 * calls] for calls in tuned}
        panels[name] = dict(zip(_TUNED_STYLES, curves, strict=True))
    _draw(panels, _TUNED_STYLES, "diffusers' best", path)


def _draw(
    models: dict[str, Errors], styles: dict[str, dict[str, Any]], ticked: str, path: Path
) -> None:
    columns = min(len(models), _COLUMNS)
    rows = math.ceil(len(models) / columns)
    figure = Figure(figsize=(max(3.4 * columns, 6), 2.9 * rows + 0.6), layout="constrained")
    for index, (name, errors) in enumerate(models.items()):
        axes = figure.add_subplot(rows, columns, index + 1, title=name)
        for label, style in styles.items():
            calls, values = zip(*errors[label].items(), strict=True)
            axes.loglog(calls, values, label=label, **{"linewidth": 1.1, "markersize": 4, **style})
        ticks = list(errors[ticked])
        axes.set_xticks(ticks, map(str, ticks))
        axes.set_xticks([], minor=True)
        axes.tick_params(labelsize="small")
        axes.set(xlabel="network calls", ylabel="" if index % columns else "RMS error")
        axes.grid(which="both", alpha=0.2)
    legend = figure.axes[0].get_legend_handles_labels()
    figure.legend(*legend, loc="outside lower center", ncols=4, frameon=False)
    figure.savefig(path, dpi=110)
    print(f"Drew {path}")
