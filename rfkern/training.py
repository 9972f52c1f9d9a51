"""Losses, times, weights and reflow pairs, for a training loop of your own."""

from .features.losses import bregman, flow_loss, squared, tangent
from .features.reflow import Pairs, reflow_pairs
from .features.weighting import (
    equivalent_weight,
    logit_normal_times,
    logit_normal_weight,
    uniform_times,
)

__all__ = [
    "Pairs",
    "bregman",
    "equivalent_weight",
    "flow_loss",
    "logit_normal_times",
    "logit_normal_weight",
    "reflow_pairs",
    "squared",
    "tangent",
    "uniform_times",
]
