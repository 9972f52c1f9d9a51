"""How a budget of network calls is spent. A call counts one for each of its rows."""

import operator
from typing import NamedTuple

from ...theory.flow import Flow
from ...theory.steps import parse_count
from .problem import MOST_ELEMENTS
from .solution import Pieces, fine_grid

MOST_STEPS = 32
SMALL_SAMPLE = 256  # Elements. The network is then taken to be small too.
CALLS_A_STEP = {"small": 50_000, "large": 300}
CONTENDERS = 3  # The fit, and Multistep on two grids.

_FINE_STEPS, _FINE_STEPS_A_STEP = 48, 4
_BATCH_ELEMENTS = 2**16
_LEAST_ROWS, _ENOUGH_ROWS, _MOST_ROWS = 2, 8, 4096
_MOST_KEPT = 2**18  # Elements of a state in the fit, which then takes about 1 GiB at 10 steps.
_FEW_RUNS, _MANY_RUNS, _MOST_RUNS = 12, 24, 64


class Budget(NamedTuple):
    steps: int
    pieces: Pieces
    held_out_pieces: Pieces  # Of the same lengths.
    rows: int
    runs: int

    @property
    def held_out(self) -> int:
        return max(_LEAST_ROWS, self.rows // 4)

    @property
    def calls(self) -> int:
        """The most that tuning will make."""
        solving = sum(len(points) - 1 for points in self.pieces)
        fitting, judging = self.runs * self.steps, CONTENDERS * self.steps
        return self.rows * (solving + fitting) + self.held_out * (solving + judging)


def spending(flow: Flow, elements: int, steps: int, calls: int | None) -> Budget:
    """Enough noises for least squares, then runs, and then more noises and runs in turn."""
    if parse_count(steps) > MOST_STEPS:
        raise ValueError(
            f"tune fits up to {MOST_STEPS} steps, not {steps}. With more, use rfkern.Multistep()."
        )
    steps = operator.index(steps)
    fine = max(_FINE_STEPS, _FINE_STEPS_A_STEP * steps)
    grids = fine_grid(flow, fine), fine_grid(flow, fine, judging=True)
    budget = Budget(steps, *grids, _LEAST_ROWS, 1)
    if calls is None:
        calls = steps * CALLS_A_STEP["small" if elements <= SMALL_SAMPLE else "large"]
        calls = max(calls, budget._replace(rows=_ENOUGH_ROWS).calls)
    if calls < budget.calls:
        raise ValueError(
            f"budget must be at least {budget.calls:,} network calls for {steps} steps, not "
            f"{calls:,}. A call counts one for each row."
        )
    most_rows = min(_MOST_ROWS, _MOST_KEPT // min(elements, MOST_ELEMENTS))
    for name, most in (
        ("rows", _ENOUGH_ROWS),
        ("runs", _FEW_RUNS),
        ("rows", 8 * _ENOUGH_ROWS),
        ("runs", _MANY_RUNS),
        ("rows", most_rows),
        ("runs", _MOST_RUNS),
    ):
        while (now := getattr(budget, name)) < most:
            larger = budget._replace(**{name: now + 1})
            if larger.calls > calls:
                break
            budget = larger
    return budget


def batch_size(elements: int) -> int:
    """Rows enough to keep a small network busy, and few enough for a large one's memory."""
    return max(1, _BATCH_ELEMENTS // elements)
