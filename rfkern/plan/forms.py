"""Linear forms: the symbols that a method computes with while it is planned."""

import numbers
from typing import Any, NoReturn, TypeAlias

from torch import Tensor

from . import record

# A sum this much smaller than its terms is what rounding left of an exact cancellation.
_CANCELLED = 1e-14


class Clock:
    """The stage being traced."""

    stage = 0


class Form:
    """A linear combination of one stage's operands.

    An operand is a word of the record (the source, the target or the noise), or a form of an
    earlier stage. Using an earlier form is what makes the planner keep it in a plane.
    """

    __slots__ = ("clock", "stage", "terms")

    def __init__(self, clock: Clock, terms: "Terms") -> None:
        self.clock, self.stage, self.terms = clock, clock.stage, terms

    def current(self) -> "Terms":
        """The form's terms, as the stage being traced can compute them."""
        if self.stage == self.clock.stage or not self.terms:
            return self.terms
        # A multiple of the target, or of a form that is kept anyway, needs no plane of its own.
        first = next(iter(self.terms))
        lasting = len(self.terms) == 1 and first not in (record.ON_SOURCE, record.ON_NOISE)
        return self.terms if lasting else {self: 1.0}

    def __add__(self, other: "Form") -> "Form":
        return self._plus(1.0, other)

    def __radd__(self, other: int) -> "Form":
        return self if other == 0 else self._refuse()  # `sum` starts from 0.

    def __sub__(self, other: "Form") -> "Form":
        return self._plus(-1.0, other)

    def __neg__(self) -> "Form":
        return self * -1.0

    def __mul__(self, factor: float | Tensor) -> "Form":
        if type(factor) is not float:
            scalar_tensor = isinstance(factor, Tensor) and factor.ndim == 0
            factor = (
                float(factor)
                if scalar_tensor or isinstance(factor, numbers.Real)
                else self._refuse()
            )
        if factor == 0:
            return Form(self.clock, {})
        return Form(self.clock, {name: factor * weight for name, weight in self.current().items()})

    def __rmul__(self, factor: Any) -> "Form":
        return self * factor

    def __truediv__(self, divisor: float) -> "Form":
        return self * (1 / divisor)

    def _plus(self, sign: float, other: "Form") -> "Form":
        if not isinstance(other, Form):
            self._refuse()
        terms = dict(self.current())
        for name, weight in other.current().items():
            total = terms.pop(name, 0.0) + sign * weight
            if not abs(total) < _CANCELLED * abs(weight):
                terms[name] = total
        return Form(self.clock, terms)

    def _refuse(self, *_: object) -> NoReturn:
        raise TypeError(
            "A method may only add states, and multiply them by numbers. Anything else, such as "
            "clipping or a mask, belongs in the network or in a callback."
        )

    __rsub__ = __rtruediv__ = __pow__ = __abs__ = clamp = clip = where = _refuse


Terms: TypeAlias = dict[int | Form, float]
