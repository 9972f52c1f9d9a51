"""Runs a method on linear forms, cutting it into stages at each network call."""

import itertools
import math
import struct
from collections.abc import Sequence
from dataclasses import dataclass
from enum import IntEnum

from torch import Tensor

from ..theory.methods import Method, MethodFlow
from ..theory.readings import Reading
from ..theory.scalars import Scalar
from . import record
from .forms import Clock, Form, Terms


class Action(IntEnum):
    """What the host does with a stage's destination. The first two count the branches."""

    CALL = 1
    CALL_GUIDED = 2
    OBSERVE = 3
    FINISH = 4


@dataclass(slots=True)
class TracedStage:
    dest: Terms
    action: Action
    step: int  # The step in which the source was made; -1 for the start.
    time: float  # Of the network call or observation that follows.
    counter: tuple[float, int] | None  # The noise's time and draw.


class _Tracer:
    def __init__(self) -> None:
        self.clock = Clock()
        self.stages: list[TracedStage] = []
        self.step = self._source_step = -1
        self._counter: tuple[float, int] | None = None
        self._time, self._next_draw = 0.0, record.START_STREAM

    def begin_step(self, step: int, t: float) -> None:
        # Times too close for float32 share a counter word, so their draws are numbered on.
        if step == 0 or struct.pack("f", t) != struct.pack("f", self._time):
            self._next_draw = record.STEP_STREAM
        self.step, self._time = step, t

    def source(self) -> Form:
        return Form(self.clock, {record.ON_SOURCE: 1.0})

    def draw(self) -> Form:
        if self._counter is not None:
            raise ValueError(
                "The method draws noise twice with no network call between. Draw once: "
                "a·ξ1 + b·ξ2 has the law of √(a² + b²)·ξ."
            )
        self._counter = self._time, self._next_draw
        self._next_draw += 1
        return Form(self.clock, {record.ON_NOISE: 1.0})

    def query(self, x: Form, t: Scalar, guided: bool | Tensor) -> Form:
        return self.emit(x, Action.CALL_GUIDED if guided else Action.CALL, float(t))

    def emit(self, x: Form, action: Action, t: float) -> Form:
        """End the stage by handing `x` to the host. What the host hands back is the next source."""
        if not isinstance(x, Form):
            raise TypeError(f"A method's step must return a state, not {type(x).__name__}.")
        self.stages.append(TracedStage(x.current(), action, self._source_step, t, self._counter))
        self.clock.stage += 1
        self._counter, self._source_step = None, self.step
        return self.source()


def trace(
    reading: Reading, method: Method, times: Sequence[float], *, from_noise: bool, observed: bool
) -> list[TracedStage]:
    """The stages of a run. If `observed`, the host sees and may change the state at each time."""
    tracer = _Tracer()
    flow = MethodFlow(reading, tracer.query, tracer.draw)
    points = reading.interpolation.points(times)
    first = points[0]
    z = math.hypot(first.alpha, first.beta) * tracer.draw() if from_noise else tracer.source()
    if observed:
        z = tracer.emit(z, Action.OBSERVE, times[0])
    for step, (now, then) in enumerate(itertools.pairwise(points)):
        tracer.begin_step(step, times[step])
        z = method.step(flow, z, now, then)
        if observed:
            z = tracer.emit(z, Action.OBSERVE, times[step + 1])
    tracer.emit(z, Action.FINISH, times[-1])
    return tracer.stages
