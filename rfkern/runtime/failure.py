"""The error for a result that is not finite, from the flag that the kernel sets."""

import torch

from ..kernels.contract import ELEMENT_BITS, NO_FAILURE, rows_and_width
from ..plan.planner import Plan
from ..plan.trace import Action


class NonFiniteError(FloatingPointError):
    """A NaN or an infinity appeared in `row` during `step`, which is None for the start itself."""

    def __init__(self, message: str, row: int = 0, step: int | None = None) -> None:
        super().__init__(message)
        self.row, self.step = row, step


def check_flag(flag: int, plan: Plan, shape: torch.Size, dtype: torch.dtype) -> None:
    if flag == NO_FAILURE:
        return
    stage, element = divmod(flag, 1 << ELEMENT_BITS)
    row, step = element // rows_and_width(shape)[1], plan.stages[stage].step
    if step < 0:
        raise NonFiniteError(f"start is not finite in row {row}, as {dtype}.", row)
    now, then = plan.times[step : step + 2]
    overflow = ", or the state outgrew float16" if dtype == torch.float16 else ""
    observed = plan.stages[stage - 1].action is Action.OBSERVE
    culprit = "callback" if observed else "network"
    raise NonFiniteError(
        f"row {row} stopped being finite in step {step}, from t={now:.4g} to t={then:.4g}. "
        f"The {culprit} returned NaN or infinity there{overflow}.",
        row,
        step,
    )
