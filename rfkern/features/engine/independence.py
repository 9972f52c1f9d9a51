"""A check that the network keeps its rows apart. If not, requests would change each other."""

import torch
from torch import Tensor

from ...plan import record
from ...runtime.request import Request
from ...runtime.schedule import Route, schedule_for
from ...theory.cond import map_leaves
from ...theory.flow import Flow
from ...theory.methods import NaturalEuler
from ...theory.networks import check_output, state_dtype


def inner_times(flow: Flow) -> list[float]:
    """Three of the network's own times, away from the ends."""
    table = schedule_for(flow, Route(NaturalEuler(), 4, True, False, False)).table
    calls = (table[:, record.USES].long() & record.TIME) != 0
    return table[calls, record.NEXT_TIME][1:].tolist()


def check_rows_apart(flow: Flow, request: Request) -> bool:
    """Call the network on two rows, change one, and see whether the other's output changes.

    False if there is no telling, because the output is not finite.
    """
    layout, generator = request.layout, torch.Generator().manual_seed(0)
    x = torch.randn(3, *layout.shape[1:], generator=generator, device="cpu")
    x = x.to(layout.device, layout.dtype)
    t = torch.tensor(inner_times(flow), dtype=state_dtype(layout.dtype), device=layout.device)
    cond = map_leaves(
        lambda leaf, _: torch.cat([leaf, leaf]) if isinstance(leaf, Tensor) else leaf,
        request.conds[1],
    )

    def call(*rows: int) -> Tensor:
        output = flow.net(x[list(rows)], t[list(rows)], **cond)
        check_output(output, x[:2].shape)
        return output.to(t.dtype, copy=True)

    both, again = call(0, 1), call(0, 1)
    changed = torch.stack([call(0, 2)[0], call(2, 1)[1]])
    # The second term allows for a network that is random, or whose sums have no fixed order.
    rounding = max(1e-4, 4 * torch.finfo(layout.dtype).eps) * both.abs().max()
    if (changed - both).abs().max() > rounding + 10 * (again - both).abs().max():
        raise ValueError(
            "The network's output for one row depends on another, so requests would change each "
            "other's results. It may read t[0] for the whole batch, or have a batch norm that "
            "needs eval(). Remove that, or pass max_batch=1, or check=False if the effect is "
            "harmless."
        )
    return bool(both.isfinite().all())
