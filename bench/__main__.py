"""Runs a benchmark, prints its tables and saves its figures as JSON."""

import argparse
import importlib
import os
import sys
from pathlib import Path

BENCHMARKS = {
    "step": "time per step with a network that costs nothing",
    "sample": "whole trajectories of real networks, with random weights",
    "likelihood": "error at equal time, the exact trace, and the probe kernel alone",
    "accuracy": "error against network calls",
    "sweep": "every feature on unusual shapes, ranked by distance from the floor",
    "serve": "throughput of the engine under a bound on latency",
    "rewards": "how near tilt_by and steer come to the tilted law",
}

# glibc otherwise returns each large temporary to the system, which costs the peers up to 3.6×.
_ALLOCATOR = {"MALLOC_TRIM_THRESHOLD_": str(2**32), "MALLOC_MMAP_THRESHOLD_": str(2**32)}


def main() -> None:
    parser = argparse.ArgumentParser(prog="python -m bench", description=__doc__)
    parser.add_argument(
        "benchmark", choices=BENCHMARKS, help="; ".join(map(": ".join, BENCHMARKS.items()))
    )
    parser.add_argument("--device", help="cpu or cuda; by default a GPU if there is one")
    parser.add_argument("--threads", type=int, help="CPU threads, for every contender")
    parser.add_argument(
        "--seconds", type=float, default=0.3, help="for each contender in each case"
    )
    parser.add_argument("--only", default="", help="run the cases whose name contains this")
    parser.add_argument("--out", type=Path, default=Path("results"), help="folder for the JSON")
    arguments = parser.parse_args()
    if not _ALLOCATOR.items() <= os.environ.items():
        os.execve(sys.executable, sys.orig_argv, os.environ | _ALLOCATOR)

    import torch

    from .report import Settings

    if arguments.threads:
        torch.set_num_threads(arguments.threads)
    device = torch.device(arguments.device or ("cuda" if torch.cuda.is_available() else "cpu"))
    settings = Settings(
        arguments.benchmark, device, arguments.seconds, arguments.only, arguments.out
    )
    with torch.no_grad():
        importlib.import_module(f"bench.{arguments.benchmark}").run(settings)


if __name__ == "__main__":
    main()
