"""Every feature on shapes that nothing was tuned to, ranked by its distance from the floor.

The network costs nothing. The floor of a network call is one `torch.add` of the state's size.
"""

import itertools
import os
import shlex
import statistics
import subprocess
import sys
import tempfile
import time
from collections.abc import Iterator
from contextlib import ExitStack
from functools import partial
from pathlib import Path
from typing import NamedTuple

import torch
from torch import Tensor

from .report import Settings, print_table, save, shape_name
from .sweep_features import FEATURES, Rig
from .timing import Run, interleaved

_SHOWN = 10


class Input(NamedTuple):
    shape: tuple[int, ...]
    dtype: torch.dtype = torch.float32
    channels_last: bool = False

    def __str__(self) -> str:
        layout = ", channels last" * self.channels_last
        return f"{shape_name(self.shape)} {str(self.dtype).removeprefix('torch.')}{layout}"

    def draw(self, device: torch.device) -> Tensor:
        x = (0.1 * torch.randn(self.shape, device=device)).to(self.dtype)
        return x.to(memory_format=torch.channels_last) if self.channels_last else x


# Each kind of input at a usual size, and at ten times that.
INPUTS = [
    *(Input((rows, 3)) for rows in (10_007, 100_003)),
    *(Input((rows, 14)) for rows in (2_003, 20_011)),
    *(Input((rows, 1237), torch.float64) for rows in (7, 71)),
    *(Input((rows, 5, 33, 31), torch.float16, True) for rows in (9, 91)),
]
COMMANDS = [
    "sample",
    "sample -n 10007",
    "sample -n 100003",
    "tune --steps 5 --force",
]


def _floor(x: Tensor) -> Run:
    state = x.to(torch.promote_types(x.dtype, torch.float32), copy=True)
    other, third = state.clone(), state.clone()
    return lambda: torch.add(state, other, out=third)


def _measure(name: str, given: Input, settings: Settings, closing: ExitStack) -> dict[str, object]:
    rig = Rig(given.draw(settings.device), given.draw(settings.device), closing)
    began = time.perf_counter()
    run = FEATURES[name](rig)
    run()
    first = 1e6 * (time.perf_counter() - began)
    rig.calls = 0
    run()
    calls = max(rig.calls, 1)
    timed = partial(interleaved, device=settings.device, seconds=settings.seconds / 10)
    if name.startswith(("Engine", "HTTP")) and torch.get_num_threads() > 1:
        # In turns, the engine's OpenMP workers and the floor's would slow each other.
        times = timed({"ours": run})
        closing.close()
        times |= timed({"floor": _floor(rig.x)})
    else:
        times = timed({"ours": run, "floor": _floor(rig.x)})
    return {
        "feature": name,
        "input": str(given),
        "µs a call": times["ours"] / calls,
        "over the floor": times["ours"] / calls / times["floor"],
        "first run's extra ms": max(0.0, first - times["ours"]) / 1000,
    }


def _rows(settings: Settings) -> Iterator[dict[str, object]]:
    for name, given in itertools.product(FEATURES, INPUTS):
        if settings.only in f"{name} {given}":
            with ExitStack() as closing:
                yield _measure(name, given, settings, closing)


def _seconds(arguments: str, folder: str) -> float:
    began, checkout = time.perf_counter(), str(Path(__file__).parents[1])
    path = os.pathsep.join([checkout, os.environ.get("PYTHONPATH", "")])
    command, environment = [sys.executable, *shlex.split(arguments)], {"PYTHONPATH": path}
    subprocess.run(
        command, cwd=folder, env=os.environ | environment, check=True, capture_output=True
    )
    return time.perf_counter() - began


def _commands(settings: Settings) -> list[dict[str, object]]:
    """Each in a new process, whose floor is to import torch and to touch the device."""
    commands = {"floor": f"-c \"import torch; torch.zeros(1, device='{settings.device}')\""}
    commands |= {name: f"-m rfkern {name} --device {settings.device}" for name in COMMANDS}
    with tempfile.TemporaryDirectory() as folder:
        rounds = [{name: _seconds(c, folder) for name, c in commands.items()} for _ in range(3)]
    times = {name: statistics.median(each[name] for each in rounds) for name in commands}
    return [
        {"command": name, "s": times[name], "over the floor, s": times[name] - times["floor"]}
        for name in COMMANDS
    ]


def run(settings: Settings) -> None:
    rows = list(_rows(settings))
    by_feature: dict[object, dict[str, object]] = {}
    for row in rows:
        line = by_feature.setdefault(row["feature"], {"feature": row["feature"]})
        line[str(row["input"])] = row["over the floor"]
    print_table("Time for each network call, over the floor", by_feature.values())
    ours = [row for row in rows if not str(row["feature"]).startswith(("eager", "one call"))]
    for key in ("over the floor", "first run's extra ms"):
        worst = sorted(ours, key=lambda row: -float(str(row[key])))
        print_table(f"The worst by {key!r}", worst[:_SHOWN])
    if settings.only in "command":
        commands = _commands(settings)
        print_table("The command, on its built-in mixture", commands)
        rows += commands
    save(settings, rows)
