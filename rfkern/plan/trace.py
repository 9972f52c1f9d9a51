"""Runs a method on linear forms, cutting it into stages at each network call."""

import itertools
import math
import struct
from dataclasses import dataclass
from enum import IntEnum
from functools import partial
from typing import NamedTuple

from torch import Tensor

from ..theory.interpolations import Point
from ..theory.methods import Method, MethodFlow
from ..theory.readings import Oracle, Reading
from ..theory.scalars import Scalar
from ..theory.source import SourceKind
from . import record
from .forms import Clock, Form, Terms


class Action(IntEnum):
    """What the host does with a stage's destination. The first two count the branches."""

    CALL = 1
    CALL_GUIDED = 2
    OBSERVE = 3  # Show the state to a callback, which may change it.
    COLOUR = 4  # Give standard noise the source's covariance.
    PUSH = 5  # Apply the flow's deformation.
    PULL = 6  # Undo it.
    FETCH = 7  # Hand back the tilt's target, when the source's mean has its operand.
    WEIGH = 8  # Show the predicted data, and reorder the rows as the host answers.
    FINISH = 9
    PROBE = 10  # A call whose divergence is taken too.
    PROBE_GUIDED = 11


# The call that each probing action makes.
PROBED = {Action.PROBE: Action.CALL, Action.PROBE_GUIDED: Action.CALL_GUIDED}


class Brief(NamedTuple):
    """All that a plan depends on."""

    reading: Reading
    method: Method
    times: tuple[float, ...]  # In the order of the run, so falling for an inversion.
    from_noise: bool = False
    observed: bool = False
    source: SourceKind = SourceKind()
    deformed: bool = False
    from_data: bool = False  # The start is at t = 1, just past the first time.
    eta: float | None = None
    weighed: bool = False

    @property
    def scaled_eta(self) -> float:
        return (self.eta or 0.0) * (self.source.std or 1.0) ** 2

    @property
    def entry_scale(self) -> float:
        """What brings the given state to the first time."""
        if not self.from_data:
            return 1.0
        first, end = self.reading.interpolation.points([self.times[0], self.reading.span.end])
        return float(first.alpha / end.alpha)


@dataclass(slots=True)
class TracedStage:
    dest: Terms
    action: Action
    step: int  # The step in which the source was made; -1 for the start.
    reached: int  # How many steps are complete.
    time: float  # Of the network call that follows.
    counter: tuple[float, int] | None  # The noise's time and draw.


def trace(brief: Brief) -> list[TracedStage]:
    return _Tracer(brief).run()


class _Tracer:
    def __init__(self, brief: Brief) -> None:
        self._brief, self._clock = brief, Clock()
        self._stages: list[TracedStage] = []
        self._step = self._source_step = -1
        self._reached = 0
        self._counter: tuple[float, int] | None = None
        self._time, self._next_draw = 0.0, record.START_STREAM

    def run(self) -> list[TracedStage]:
        brief = self._brief
        points = brief.reading.interpolation.points(brief.times)
        progresses = [float(point.progress) for point in points]
        progresses += [a + (b - a) / 2 for a, b in itertools.pairwise(progresses)]
        for path in brief.reading.paths():
            path.expect(progresses)
        z = self._observed(self._start(points[0]), points[0])
        flow = self._flow()
        for step, (now, then) in enumerate(itertools.pairwise(points)):
            self._begin_step(step)
            z = brief.method.step(flow, z, now, then)
            if not isinstance(z, Form):
                raise TypeError(f"A method's step must return a state, not {type(z).__name__}.")
            self._reached = step + 1
            z = self._observed(z, then)
        self._emit(self._outward(z, points[-1]), Action.FINISH)
        return self._stages

    def _flow(self) -> MethodFlow[Form]:
        brief = self._brief
        oracle = Oracle(self._call, self._shared if brief.source.has_mean else None)
        if brief.eta is not None:
            target = self._shared()
            if brief.source.has_mean:
                target = self._emit(0.0 * target, Action.FETCH)
            oracle = oracle._replace(eta=brief.scaled_eta, target=lambda: target)
        weigh = partial(self._emit, action=Action.WEIGH) if brief.weighed else None
        return MethodFlow(brief.reading, oracle, self._draw, weigh)

    def _start(self, first: Point) -> Form:
        if self._brief.from_noise:
            return math.hypot(first.alpha, first.beta) * self._draw()
        if self._brief.from_data:
            end = self._brief.reading.interpolation.at(self._brief.reading.span.end)
            return self._brief.entry_scale * self._inward(self._operand(record.ON_SOURCE), end)
        return self._inward(self._operand(record.ON_SOURCE), first)

    def _outward(self, z: Form, now: Point) -> Form:
        """The user's state, from the centred and undeformed one that methods work on."""
        if self._brief.source.has_mean:
            z = z + now.beta * self._shared()
        return self._emit(z, Action.PUSH) if self._brief.deformed else z

    def _inward(self, x: Form, now: Point) -> Form:
        if self._brief.deformed:
            x = self._emit(x, Action.PULL)
        return x - now.beta * self._shared() if self._brief.source.has_mean else x

    def _observed(self, z: Form, now: Point) -> Form:
        if not self._brief.observed:
            return z
        return self._inward(self._emit(self._outward(z, now), Action.OBSERVE), now)

    def _begin_step(self, step: int) -> None:
        t = self._brief.times[step]
        # Times too close for float32 share a counter word, so their draws are numbered on.
        if step == 0 or struct.pack("f", t) != struct.pack("f", self._time):
            self._next_draw = record.STEP_STREAM
        self._step, self._time = step, t

    def _operand(self, word: int) -> Form:
        return Form(self._clock, {word: 1.0})

    def _shared(self) -> Form:
        """The kernel's target operand: the source's mean if it has one, else the tilt's target."""
        return self._operand(record.ON_TARGET)

    def _draw(self) -> Form:
        if self._brief.times[0] > self._brief.times[-1]:
            raise ValueError(f"invert needs a deterministic method, not {self._brief.method!r}.")
        if self._counter is not None:
            raise ValueError(
                "The method draws noise twice with no network call between. Draw once: "
                "a·ξ1 + b·ξ2 has the law of √(a² + b²)·ξ."
            )
        self._counter = self._time, self._next_draw
        self._next_draw += 1
        noise, std = self._operand(record.ON_NOISE), self._brief.source.std
        return self._emit(noise, Action.COLOUR) if std is None else std * noise

    def _call(self, x: Form, t: Scalar, guided: bool | Tensor) -> Form:
        return self._emit(x, Action.CALL_GUIDED if guided else Action.CALL, float(t))

    def _emit(self, x: Form, action: Action, t: float = 0.0) -> Form:
        """End the stage by handing `x` to the host. What the host hands back is the next source."""
        where = self._source_step, self._reached
        self._stages.append(TracedStage(x.current(), action, *where, t, self._counter))
        self._clock.stage += 1
        self._counter, self._source_step = None, self._step
        return self._operand(record.ON_SOURCE)
