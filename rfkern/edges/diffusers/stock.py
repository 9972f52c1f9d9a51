"""A scheduler config of diffusers, read by the class that it was written for.

That class makes the grid, so each of its options means here what it means there.
"""

import inspect
from collections.abc import Mapping
from typing import Any, NamedTuple

import numpy as np
import torch
from torch import Tensor

from ...theory.methods import Ancestral, Method, Multistep, NaturalEuler, Renoise
from ...theory.methods.stored import from_json, to_json
from ...theory.steps import parse_count
from .extra import diffusers_package

EULER = "FlowMatchEulerDiscreteScheduler"
UNIPC = "UniPCMultistepScheduler"
DPM = "DPMSolverMultistepScheduler"
OURS = "FlowScheduler"

# What our config holds beside the stock class's.
OWN_KEYS = ("method", "stock_class")

# Attributes that people assign to, and that the Euler class reads as it makes a grid.
ASSIGNED = ("_shift", "sigma_min", "sigma_max")

# An option that only one class has.
_MARKS = {"stochastic_sampling": EULER, "disable_corrector": UNIPC, "euler_at_final": DPM}
_SPACINGS = ("use_karras_sigmas", "use_exponential_sigmas", "use_beta_sigmas", "use_lu_lambdas")


class Grid(NamedTuple):
    """N timesteps for the network, and N + 1 sigmas, on the host."""

    timesteps: Tensor
    sigmas: Tensor


class Stock:
    def __init__(self, config: Mapping[str, Any], options: Mapping[str, Any]) -> None:
        self.name = _class_name(config) if config else _class_taking(options)
        for unknown in sorted(options.keys() - _options_of(self.name)):
            raise TypeError(f"{unknown!r} is not an option of {self.name}, whose config this is.")
        theirs = {key: value for key, value in config.items() if key not in OWN_KEYS}
        theirs["_class_name"] = self.name
        self.scheduler = getattr(diffusers_package(), self.name).from_config(theirs, **options)
        self._check()

    @property
    def method(self) -> Method:
        """Ours that does what the config asks of the stock class."""
        config = self.scheduler.config
        if self.name == EULER:
            return Renoise() if config.stochastic_sampling else NaturalEuler()
        if self.name == DPM and config.algorithm_type.startswith("sde"):
            return Ancestral()
        return NaturalEuler() if self.name == DPM and config.solver_order == 1 else Multistep()

    @property
    def inverted(self) -> bool:
        """Whether sigmas rise from 0 and the network returns data − noise, as Mochi's does."""
        return self.name == EULER and bool(self.scheduler.config.invert_sigmas)

    @property
    def prediction(self) -> str:
        return "velocity" if self.inverted else "reverse_velocity"

    def flip(self, value: Any) -> Any:
        """Our time from a sigma, or a sigma from our time."""
        return value if self.inverted else 1 - value

    def times(self, sigmas: Tensor) -> tuple[float, ...]:
        levels = sigmas.tolist()
        for sigma in levels:
            if not -1e-6 < sigma < 1 + 1e-6:
                raise ValueError(
                    f"The grid holds sigma={sigma:g}, but a flow's sigmas are from 0 to 1. "
                    f"Check the sigmas and the shift, or keep {self.name} for this pipeline."
                )
        return tuple(self.flip(min(max(sigma, 0.0), 1.0)) for sigma in levels)

    def grid(
        self, count: int | None, sigmas: Any = None, mu: float | None = None, timesteps: Any = None
    ) -> Grid:
        if count is None and sigmas is None and timesteps is None:
            raise TypeError("set_timesteps needs num_inference_steps, sigmas or timesteps.")
        if count is not None:
            count = parse_count(count, "num_inference_steps")
        given = {
            name: _array(name, values)
            for name, values in (("sigmas", sigmas), ("timesteps", timesteps))
            if values is not None
        }
        with np.errstate(divide="ignore", invalid="ignore"):
            if self.name == EULER:
                return self._euler_grid(count, mu, given)
            return self._multistep_grid(count, mu, given)

    def _euler_grid(self, count: int | None, mu: float | None, given: dict[str, Any]) -> Grid:
        self._set(len(next(iter(given.values()))) if count is None else count, mu, given)
        return Grid(self.scheduler.timesteps, self.scheduler.sigmas)

    def _multistep_grid(self, count: int | None, mu: float | None, given: dict[str, Any]) -> Grid:
        config = self.scheduler.config
        spacing = [
            name for name in _SPACINGS if config.get(name) and name in _options_of(self.name)
        ]
        for name in given:
            if name == "timesteps" or self.name == DPM or spacing:
                raise ValueError(
                    f"This config of {self.name} makes its grid from a count, and cannot take "
                    f"{name}. Start from the config of a {EULER}."
                )
        count = len(given["sigmas"]) if given else count
        self._set(count, mu if config.use_dynamic_shifting else None, given)
        timesteps, sigmas = self.scheduler.timesteps, self.scheduler.sigmas
        if spacing and (self.name, spacing) != (UNIPC, ["use_karras_sigmas"]):
            # These are left as ratios β/α, on which the stock step gives NaN.
            sigmas = sigmas / (1 + sigmas)
            timesteps = (sigmas[:-1] * config.num_train_timesteps).to(timesteps.dtype)
        return Grid(timesteps, sigmas)

    def _set(self, count: int | None, mu: float | None, given: dict[str, Any]) -> None:
        # Stretching a grid of one step, so that it starts at the terminal level too, is 0/0.
        terminal = self.scheduler.config.get("shift_terminal") if count == 1 else None
        try:
            if terminal:
                self.scheduler.register_to_config(shift_terminal=None)
            self.scheduler.set_timesteps(count, mu=mu, **given)
        finally:
            if terminal:
                self.scheduler.register_to_config(shift_terminal=terminal)

    def _check(self) -> None:
        config = self.scheduler.config
        if self.name == EULER:
            return
        if not config.use_flow_sigmas or config.prediction_type != "flow_prediction":
            raise ValueError(
                f"This {self.name} is not set up for a flow: that needs use_flow_sigmas=True and "
                "prediction_type='flow_prediction'. For a diffusion model, see load_flow."
            )
        if config.thresholding:
            raise ValueError(
                "thresholding is not linear, so no method can do it. Pass thresholding=False, and "
                "clamp the latents in a callback."
            )


def method_entry(method: Method | None) -> object:
    """The method in the config. One that cannot be saved leaves its name, so as not to be lost."""
    try:
        return None if method is None else to_json(method)
    except TypeError:
        return repr(method)


def method_in(config: Mapping[str, Any]) -> Method | None:
    # A stock scheduler that was made from our config still carries the entry, and ignores it.
    entry = config.get("method") if config.get("_class_name", OURS) == OURS else None
    if isinstance(entry, str):
        raise ValueError(f"A config cannot hold {entry:.80}. Pass it again, as method=.")
    return None if entry is None else from_json(entry)


def _class_name(config: Mapping[str, Any]) -> str:
    name = config.get("_class_name")
    if name == OURS:
        name = config.get("stock_class")
    if name is None:
        # A scheduler that was never saved has no name. Its own options come before inherited ones.
        marked = [_MARKS[key] for key in config if key in _MARKS]
        keys = {key for key in config if not key.startswith("_")}.difference(OWN_KEYS)
        fitting = [one for one in _MARKS.values() if keys <= _options_of(one)]
        name = [*marked, *fitting, "another scheduler"][0]
    if name not in _MARKS.values():
        raise ValueError(
            f"{OURS} takes the config of a {EULER}, or of a {UNIPC} or {DPM} with "
            f"use_flow_sigmas=True, but this is of {name}. For a diffusion model, see load_flow."
        )
    return name


def _class_taking(options: Mapping[str, Any]) -> str:
    return min(_MARKS.values(), key=lambda name: len(options.keys() - _options_of(name)))


def _options_of(name: str) -> set[str]:
    return set(inspect.signature(getattr(diffusers_package(), name).__init__).parameters)


def _array(name: str, values: Any) -> Any:
    array = np.array(values.tolist() if isinstance(values, torch.Tensor) else values, np.float64)
    if array.ndim != 1 or not len(array):
        raise ValueError(f"{name} must be a list of one or more numbers, not {values!r:.60}.")
    return array
