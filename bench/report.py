"""Tables for the reader, and JSON with the hardware and versions for the record."""

import importlib.metadata
import json
import platform
import re
from collections.abc import Iterable, Sequence
from dataclasses import dataclass
from pathlib import Path

import torch

from rfkern.kernels.backends import instruction_set

_PACKAGES = [
    "rfkern",
    "torch",
    "triton",
    "numpy",
    "diffusers",
    "rectified-flow",
    "flow-matching",
    "torchdiffeq",
]


@dataclass(frozen=True)
class Settings:
    benchmark: str
    device: torch.device
    seconds: float
    only: str
    out: Path


def print_table(title: str, rows: Iterable[dict[str, object]]) -> None:
    """A Markdown table with a column for each key."""
    rows = list(rows)
    header = list({key: None for row in rows for key in row})
    cells = [header, *([_cell(row.get(key)) for key in header] for row in rows)]
    widths = [max(3, *map(len, column)) for column in zip(*cells, strict=True)]
    cells.insert(1, ["-" * width for width in widths])
    if rows:
        print(f"\n{title}\n")
        for line in cells:
            print("|", " | ".join(map(str.ljust, line, widths)), "|", flush=True)


def _cell(value: object) -> str:
    if isinstance(value, float):
        return f"{value:,.0f}" if value >= 100 else f"{value:.3g}"
    return "" if value is None else str(value)


def shape_name(shape: Sequence[int]) -> str:
    return "×".join(f"{size:,}" for size in shape)


def machine(device: torch.device) -> dict[str, object]:
    cpuinfo = Path("/proc/cpuinfo")
    model = re.search(r"model name\s*: (.*)", cpuinfo.read_text()) if cpuinfo.exists() else None
    installed = {
        package.name.replace("_", "-"): package for package in importlib.metadata.distributions()
    }
    return {
        "cpu": model[1] if model else platform.processor(),
        "instruction set": instruction_set(),
        "threads": torch.get_num_threads(),
        "gpu": torch.cuda.get_device_name(device) if device.type == "cuda" else None,
        "python": platform.python_version(),
        **{name: installed[name].version for name in _PACKAGES if name in installed},
    }


def save(settings: Settings, results: object) -> None:
    settings.out.mkdir(parents=True, exist_ok=True)
    path = settings.out / f"{settings.benchmark}-{settings.device.type}.json"
    about = machine(settings.device)
    path.write_text(
        json.dumps({"machine": about, "results": results}, indent=1, ensure_ascii=False)
    )
    print("\n" + ", ".join(f"{key} {value}" for key, value in about.items() if value))
    print(f"Saved to {path}")
