"""A flow read on another interpolation than the one it was trained on."""

from dataclasses import dataclass

from torch import Tensor

from .interpolations import Interpolation, Point
from .readings import PRINTED, Oracle, Reading, Span, check_interpolation
from .scalars import Scalar, Value


def matching_time(now: Point, other: Interpolation) -> Scalar:
    """The time at which `other` has the same ratio of α to β."""
    return other.time_of(now.alpha, now.beta)


@dataclass(frozen=True)
class Converted(Reading):
    """Where two curves have the same ratio α : β, their states differ only by a factor."""

    inner: Reading
    interpolation: Interpolation

    def __post_init__(self) -> None:
        check_interpolation(self.interpolation)

    @property
    def prediction(self) -> str:
        return self.inner.prediction

    def endpoints(
        self, oracle: Oracle[Value], x: Value, now: Point, guided: bool | Tensor = False
    ) -> tuple[Value, Value]:
        path = self.inner.interpolation
        there = path.at(matching_time(now, path))
        return self.inner.endpoints(oracle, (there.scale / now.scale) * x, there, guided)

    def paths(self) -> list[Interpolation]:
        return [self.interpolation, *self.inner.paths()]

    def unguided(self) -> Reading:
        return Converted(self.inner.unguided(), self.interpolation)

    def can_call(self, t: float) -> bool:
        return PRINTED * self.span.start <= t <= self.span.end and super().can_call(t)

    def _span(self) -> Span:
        first, last = self.interpolation.points([0.0, 1.0])

        def ours(there: Point) -> float:
            # An end that the inner flow reaches to rounding is reached exactly.
            if there.progress <= first.progress + 1e-12:
                return 0.0
            if there.progress >= last.progress - 1e-12:
                return 1.0
            return float(matching_time(there, self.interpolation))

        span = Span(*map(ours, self.inner.interpolation.points(self.inner.span)))
        if span.start >= span.end:
            raise ValueError(f"{self.interpolation!r} has no ratio α/β that the flow knows.")
        return span
