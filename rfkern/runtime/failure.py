"""The error for a result that is not finite, from the flag that the kernel sets."""

import torch

from ..kernels.contract import ELEMENT_BITS, NO_FAILURE, rows_and_width
from ..plan.trace import Action
from .request import Layout
from .schedule import Schedule


class NonFiniteError(FloatingPointError):
    """A NaN or an infinity appeared in `row` during `step`, which is None for the start itself."""

    def __init__(self, message: str, row: int = 0, step: int | None = None) -> None:
        super().__init__(message)
        self.row, self.step = row, step


_CULPRITS = {Action.OBSERVE: "callback", Action.PUSH: "forward map", Action.PULL: "inverse map"}


def check_flag(flag: int, schedule: Schedule, layout: Layout) -> None:
    if flag == NO_FAILURE:
        return
    stages = schedule.plan.stages
    stage, element = divmod(flag, 1 << ELEMENT_BITS)
    row, step = element // rows_and_width(layout.shape)[1], stages[stage].step
    culprit = _CULPRITS.get(stages[stage - 1].action, "network")
    if step < 0:
        after = f", after the {culprit}" if culprit.endswith("map") else ""
        raise NonFiniteError(f"start is not finite in row {row}, as {layout.dtype}{after}.", row)
    now, then = schedule.times[step : step + 2]
    overflow = ", or the state outgrew float16" if layout.dtype == torch.float16 else ""
    raise NonFiniteError(
        f"row {row} stopped being finite in step {step}, from t={now:.4g} to t={then:.4g}. "
        f"The {culprit} returned NaN or infinity there{overflow}.",
        row,
        step,
    )
