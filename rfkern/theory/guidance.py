"""Classifier-free guidance: output = null + scale·(conditional − null)."""

from dataclasses import dataclass, field
from typing import Any

import torch
from torch import Tensor

from .cond import Cond, children, per_row, rebuilt
from .interpolations import Interpolation, Point
from .networks import Network, check_output, row_values, state_dtype, wrapping
from .per_row import check_rows
from .readings import Oracle, Reading, Span
from .scalars import Scalar, Value


@dataclass(frozen=True)
class Guided(Reading):
    """Asks for both branches at the times from `low` to `high`."""

    inner: Reading
    low: float
    high: float
    interpolation: Interpolation = field(init=False, compare=False)

    def __post_init__(self) -> None:
        object.__setattr__(self, "interpolation", self.inner.interpolation)

    @property
    def prediction(self) -> str:
        return self.inner.prediction

    def endpoints(
        self, oracle: Oracle[Value], x: Value, now: Point, guided: bool | Tensor = False
    ) -> tuple[Value, Value]:
        # A grid's 0.30000000000000004 is inside an interval that ends at 0.3.
        inside = (now.t >= self.low - 1e-7) & (now.t <= self.high + 1e-7)
        return self.inner.endpoints(oracle, x, now, guided | inside)

    def paths(self) -> list[Interpolation]:
        return self.inner.paths()

    def unguided(self) -> Reading:
        return self.inner

    def can_call(self, t: float) -> bool:
        return self.inner.can_call(t)

    def _span(self) -> Span:
        return self.inner.span


@dataclass(frozen=True, eq=False)
class Guidance:
    scale: Scalar
    null: Cond
    always: bool

    def both(self, cond: Cond, rows: int, device: torch.device) -> Cond:
        """The cond of a call on 2·rows: first the conditional branch, then the null one."""
        return _stack(cond, per_row(self.null, rows, device, "null"), "")

    def call(
        self, net: Network, x: Tensor, t: Tensor, cond: Cond, where: bool | Tensor = True
    ) -> Tensor:
        """The guided output, from one network call. Rows not in `where` get the conditional one."""
        check_rows("scale", self.scale, len(x))
        doubled = torch.cat([x, x])
        output = net(doubled, torch.cat([t, t]), **self.both(cond, len(x), x.device))
        check_output(output, torch.Size([2 * len(x), *x.shape[1:]]))
        scale = self.scale
        if isinstance(scale, Tensor):
            scale = row_values("scale", scale, x)
        guided = guided_output(output, scale)
        return guided.where(where, output[: len(x)]) if isinstance(where, Tensor) else guided

    def folded_into(self, net: Network) -> Network:
        """The guided network, for further guidance around it."""
        if not self.always or (isinstance(self.scale, Tensor) and len(self.scale) > 1):
            raise ValueError(
                "Only the last guidance of a flow may have an interval, or a scale for each row."
            )
        return wrapping(net, lambda x, t, **cond: self.call(net, x, t, cond))


def guided_output(output: Tensor, scale: Scalar) -> Tensor:
    """From the output of both branches, in the state's precision."""
    conditional, null = output.to(state_dtype(output.dtype)).unflatten(0, (2, len(output) // 2))
    return null + scale * (conditional - null)


class _Same:
    """Marks a part of `cond` that `null` leaves alone."""


def _stack(cond: Any, null: Any, path: str) -> Any:
    null = cond if null is _Same else null
    if isinstance(cond, Tensor) and isinstance(null, int | float):
        null = torch.full_like(cond, null, dtype=torch.result_type(cond, null))
    if isinstance(cond, Tensor) and isinstance(null, Tensor) and cond.shape == null.shape:
        if null.is_floating_point() and not cond.is_floating_point():
            raise TypeError(f"null{path} is {null.dtype}, but cond{path} is {cond.dtype}.")
        return torch.cat([cond, null.to(cond.dtype)])
    held, replacing = children(cond), children(null)
    if held is not None and replacing is not None:
        for key in replacing.keys() - held.keys():
            raise ValueError(f"null{path} has the key {key!r}, which cond{path} lacks.")
        pairs = {key: (item, replacing.get(key, _Same)) for key, item in held.items()}
        return rebuilt(cond, {k: _stack(*pair, f"{path}[{k!r}]") for k, pair in pairs.items()})
    if not (isinstance(cond, Tensor) or isinstance(null, Tensor)) and (
        null is cond or null == cond
    ):
        return cond
    raise ValueError(
        f"null{path} is {_describe(null)} and cond{path} is {_describe(cond)}. Both branches share "
        "one network call, so they must be alike: tensors of one shape a row, padded if need be."
    )


def _describe(leaf: Any) -> str:
    return f"of shape {tuple(leaf.shape)}" if isinstance(leaf, Tensor) else f"{leaf!r:.40}"
