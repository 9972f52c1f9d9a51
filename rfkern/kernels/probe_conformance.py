"""Holds a back end's probe kernel to the contract, beside the definition run in float64."""

import math
from dataclasses import dataclass

import torch
from torch import Tensor

from ..theory.networks import DTYPES, state_dtype
from .contract import Backend, Probes
from .reference import TorchBackend

_GUARD = 16


@dataclass(frozen=True)
class ProbeCase:
    count: int = 2
    rows: int = 3
    width: int = 340
    dtype: torch.dtype = torch.float32
    gaussian: bool = False
    seed_per_row: bool = False
    on_device: bool = False  # The seed and the draw are tensors.
    misaligned: bool = False


def short_probe_pass() -> list[ProbeCase]:
    return [
        *(
            ProbeCase(dtype=dtype, width=4100, gaussian=i % 2 == 1)
            for i, dtype in enumerate(DTYPES)
        ),
        ProbeCase(rows=1001, width=2, on_device=True),
        ProbeCase(rows=41, width=7, seed_per_row=True, misaligned=True),
    ]


def probe_mismatch(backend: Backend, device: torch.device, case: ProbeCase) -> float:
    """The largest error of either job over what rounding allows: below 1 is right."""
    generator = torch.Generator().manual_seed(case.width)
    shape, state = (case.count, case.rows, case.width), state_dtype(case.dtype)
    seeds = torch.randint(-(2**63), 2**63 - 1, (case.rows,), generator=generator, device="cpu")
    values = torch.randn(shape, generator=generator, device="cpu").to(case.dtype)

    def probes(place: torch.device) -> Probes:
        given = seeds[: case.rows if case.seed_per_row else 1].to(place)
        seed = given if case.seed_per_row or case.on_device else int(seeds[0])
        draw = torch.tensor([5], device=place) if case.on_device else 5
        return Probes(seed, draw, case.gaussian, first=3)

    exact = TorchBackend().make_probes(probes(seeds.device), torch.empty_like(values).double())
    made, around_made = _guarded(values * math.nan, device, case.misaligned)
    backend.make_probes(probes(device), made)
    total, around_total = _guarded(values.new_ones(shape[:2], dtype=state), device, False)
    backend.reduce_probes(probes(device), _guarded(values, device, case.misaligned)[0], total)
    if not (around_made.isnan().all() and around_total.isnan().all()):
        return math.inf

    unit = 64 * torch.finfo(state).eps
    cast = torch.finfo(case.dtype).eps / 2 * exact.abs()
    errors = [
        ((made.cpu() - exact).abs() - cast) / unit,
        (total.cpu() - 1 - (exact * values).sum(dim=2)).abs() / (unit * math.sqrt(case.width)),
    ]
    return max(float(error.nan_to_num(math.inf).max()) for error in errors)


def _guarded(values: Tensor, device: torch.device, misaligned: bool) -> tuple[Tensor, Tensor]:
    """A copy between two runs of NaN, and a view of those."""
    size = values.numel() + 2 * _GUARD
    memory = torch.full((size + 1,), math.nan, dtype=values.dtype, device=device)[int(misaligned) :]
    around = memory.as_strided((2, _GUARD), (size - _GUARD, 1))
    return memory[_GUARD : size - _GUARD].view(values.shape).copy_(values), around
