"""Accurate solutions, the distance from them, and a cache for what is slow to work out."""

import hashlib
import math
from pathlib import Path

import torch
from torch import Tensor

import rfkern as rf

from .accuracy_cases import Case
from .report import Settings


def distance(x: Tensor, reference: Tensor) -> float:
    error = float((x - reference).square().mean().sqrt())
    return error if math.isfinite(error) else math.inf


def stem(name: str, case: Case, settings: Settings) -> Path:
    """How the names of the files kept for this case begin."""
    # One velocity stands for the network, so that a changed model is solved again. It is cut to
    # a few digits, so that a change of rounding, as with another count of threads, is not one.
    velocity = case.flow.velocity(case.noise, 0.5, case.cond)
    marks = [f"{float(mark):.4g}" for mark in (velocity.std(), (velocity * case.noise).mean())]
    key = hashlib.sha256(repr((name, marks, case.noise.shape, case.fine)).encode())
    folder = settings.out / "references"
    folder.mkdir(parents=True, exist_ok=True)
    return folder / key.hexdigest()[:16]


def solved(case: Case, kept_at: Path) -> tuple[Tensor, float]:
    """RK4's solution on the fine grid, and its distance from RK4's on every other time."""
    path = kept_at.with_suffix(".pt")
    if not path.exists():
        solutions = [
            rf.sample(case.flow, case.noise, steps=grid, method=rf.RK4(), cond=case.cond)
            for grid in (case.fine, case.fine[::2])
        ]
        torch.save(solutions, path)
    fine, coarse = torch.load(path, map_location=case.noise.device)
    return fine, distance(coarse, fine)
