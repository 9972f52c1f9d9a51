"""`FlowScheduler`: rfkern's methods and kernels inside a diffusers pipeline."""

import dataclasses
import math
from collections.abc import Mapping, Sequence
from typing import Any

import torch
from torch import Tensor

from ...features.course import Course, noised, step_tokens
from ...kernels.backends import check_name
from ...runtime.pool import Pool
from ...runtime.seeds import Seed
from ...runtime.stepper import Stepper
from ...theory import grids
from ...theory.methods import Euler, Method, NaturalEuler
from ...theory.methods.base import check_method
from ...theory.methods.stored import to_json
from ...theory.networks import check_output, state_dtype
from ...theory.scalars import checked_number
from ...theory.tilt import Tilt
from .extra import diffusers_package
from .seeding import Generators, Seeds, seed_from
from .stock import ASSIGNED, OURS, OWN_KEYS, UNIPC, Stock, method_entry, method_in
from .timetable import Timetable

_diffusers = diffusers_package()
SchedulerMixin = _diffusers.SchedulerMixin
_Output = _diffusers.schedulers.scheduling_utils.SchedulerOutput

# People pass these to the `from_pretrained` of every component, and a scheduler has no weights.
_FOR_MODELS = ("dtype", "torch_dtype", "variant", "use_safetensors", "trust_remote_code")


def _of_stock(name: str) -> property:
    return property(
        lambda self: getattr(self._stock.scheduler, name),
        lambda self, value: setattr(self._stock.scheduler, name, value),
    )


# Some pipelines choose their grid by testing for this base class.
class FlowScheduler(_diffusers.FlowMatchEulerDiscreteScheduler):  # type: ignore[misc,name-defined]
    """A scheduler for the flow pipelines of diffusers. docs/diffusers.md has the whole story.

        pipe.scheduler = FlowScheduler.from_config(pipe.scheduler.config, method=rf.Multistep())

    Args:
        config: Of a `FlowMatchEulerDiscreteScheduler`, of the flow form of UniPC or DPM-Solver,
            or of a `FlowScheduler`. It decides the grid.
        method: By default the config's own, or else ours that is nearest to its class's.
        backend: "cpu", "cuda", "triton" or "torch". By default the fastest for the device.
        options: Entries of the config to replace, such as `shift=5.0`.
    """

    __module__ = "rfkern.diffusers"  # A saved pipeline names it.

    init_noise_sigma = 1.0
    _shift, sigma_min, sigma_max = map(_of_stock, ASSIGNED)
    model_outputs, last_sample = (), None  # UniPC's history, which ChronoEdit crops.

    def __init__(
        self,
        config: Mapping[str, Any] | None = None,
        *,
        method: Method | None = None,
        backend: str | None = None,
        **options: Any,
    ) -> None:
        if not isinstance(config, Mapping | None):
            raise TypeError(
                f"config must be a scheduler's config, as pipe.scheduler.config is, not "
                f"{type(config).__name__}. A method is passed by name: method=rfkern.Multistep()."
            )
        check_name(backend)
        self._stock = stock = Stock(config or {}, options)
        self._chosen = method_in(config or {}) if method is None else method
        check_method(self.method)
        Course(self.method, self.method.grid or grids.uniform(10), stock.prediction)  # Or refuse.
        own = {"method": method_entry(self._chosen), "stock_class": stock.name, "_class_name": OURS}
        super().register_to_config(**{**stock.scheduler.config, **own})

        self._backend, self._pool = backend, Pool(most=1)
        self._prediction, self._keeps_dtype = stock.prediction, stock.name == UNIPC
        self._seeds: Seeds | None = None
        self._tilt: Tilt | None = None
        self._timetable: Timetable | None = None
        self.timesteps, self.sigmas = stock.scheduler.timesteps, stock.scheduler.sigmas
        self.order = 1
        self.num_inference_steps: int | None = None
        self._rewind(None)

    @classmethod
    def from_config(
        cls, config: Mapping[str, Any], return_unused_kwargs: bool = False, **kwargs: Any
    ) -> Any:
        """`FlowScheduler(config, **kwargs)`."""
        unused = {name: kwargs.pop(name) for name in _FOR_MODELS if name in kwargs}
        scheduler = cls(config, **kwargs)
        return (scheduler, unused) if return_unused_kwargs else scheduler

    @property
    def method(self) -> Method:
        return self._stock.method if self._chosen is None else self._chosen

    def set_seed(self, seed: Seed) -> None:
        """Seed the next run as `rfkern.sample` would. Later runs go on, as a generator's draws do.

        None goes back to the `generator` given to `step`, or else torch's own.
        """
        self._seeds = None if seed is None else Seeds(seed)

    def set_tilt(self, target: Tensor | None, eta: float | None = None) -> None:
        """Tilt later runs toward the latents `target`, as `Flow.tilt` does. None removes it."""
        if target is None:
            self._tilt = None
        else:
            with torch.no_grad():
                self._tilt = Tilt.of(target, checked_number("eta", eta, -math.inf))

    def set_timesteps(
        self,
        num_inference_steps: int | None = None,
        device: torch.device | str | None = None,
        sigmas: Sequence[float] | None = None,
        mu: float | None = None,
        timesteps: Sequence[float] | None = None,
    ) -> None:
        """Plan a run. `self.timesteps` then has an entry for each network call."""
        grid = self._stock.grid(num_inference_steps, sigmas, mu, timesteps)
        self._timetable = table = Timetable(self._stock, grid, self.method, self._tilt, device)
        self.timesteps, self.sigmas = table.timesteps, table.sigmas
        self.num_inference_steps, self._prediction = len(grid.timesteps), self._stock.prediction
        # A pipeline that passes its own grid goes on to count every call as a step.
        self.order = table.course.calls_a_step if sigmas is None and timesteps is None else 1
        self._rewind(None)

    def set_begin_index(self, begin_index: int = 0) -> None:
        """Start the next run at `self.timesteps[begin_index]`."""
        if self._timetable is not None and 0 < begin_index < len(self._timetable.course.calls):
            self._timetable.course.from_call(begin_index)  # Refuse before the network is called.
        self._rewind(begin_index)

    def step(
        self,
        model_output: Tensor,
        timestep: float | Tensor,
        sample: Tensor,
        *,
        generator: Generators = None,
        per_token_timesteps: Tensor | None = None,
        return_dict: bool = True,
    ) -> Any:
        """The latents for the next call, as a new tensor. It never waits for the device."""
        if torch.compiler.is_compiling():  # `untraced` would add a fifth to a small step.
            given: Any = {"generator": generator, "per_token_timesteps": per_token_timesteps}
            step = torch.compiler.disable(self.step)
            return step(model_output, timestep, sample, return_dict=return_dict, **given)
        if (model_output.requires_grad or sample.requires_grad) and torch.is_grad_enabled():
            raise ValueError(
                "FlowScheduler.step records no gradient. Call it under torch.no_grad(), or "
                "differentiate with load_flow and rfkern.sample(..., grad=True)."
            )
        if per_token_timesteps is None:
            dtype = sample.dtype if self._keeps_dtype else model_output.dtype
            result = self._advance(
                model_output, timestep, sample, generator, self._prediction, dtype
            )
        else:
            result = self._step_tokens(
                model_output, timestep, sample, generator, per_token_timesteps
            )
        return _Output(result) if return_dict else (result,)

    def scale_noise(self, sample: Tensor, timestep: float | Tensor, noise: Tensor) -> Tensor:
        """The data `sample`, noised to where the run is. With no begin index, to `timestep`."""
        table, index = self._followed(), self._step_index
        if table is not None and self._begin_index is not None:
            index = self._begin_index if index is None else index
            return noised(sample, noise, table.state_time(index))
        scale = self.config.num_train_timesteps
        times = [
            self._stock.flip(value / scale) if table is None else table.time_of(value)
            for value in torch.as_tensor(timestep).flatten().tolist()
        ]
        return noised(sample, noise, torch.tensor(times, dtype=torch.float64))

    def add_noise(self, original_samples: Tensor, noise: Tensor, timesteps: Tensor) -> Tensor:
        return self.scale_noise(original_samples, timesteps, noise)

    def scale_model_input(self, sample: Tensor, *_: Any, **__: Any) -> Tensor:
        return sample

    def register_to_config(self, **entries: Any) -> None:
        for key in entries.keys() & OWN_KEYS:
            raise ValueError(f"To change {key}, make a new scheduler with from_config.")
        super().register_to_config(**entries)
        self._stock.scheduler.register_to_config(**entries)

    def save_config(self, *args: Any, **kwargs: Any) -> None:
        to_json(self.method)  # It refuses one that holds code.
        super().save_config(*args, **kwargs)

    def __getstate__(self) -> dict[str, Any]:
        """A copy has no buffers, so in mid-run it goes on from the latents that it is given."""
        return vars(self) | {"_stepper": None, "_pool": None}

    def __setstate__(self, state: dict[str, Any]) -> None:
        self.__dict__.update(state, _pool=Pool(most=1))

    def _rewind(self, begin_index: int | None) -> None:
        self._begin_index = begin_index
        self._step_index: int | None = None
        self._stepper: Stepper | None = None
        self._expected = self._last = 0

    def _advance(
        self,
        output: Tensor,
        timestep: float | Tensor,
        x: Tensor,
        generator: Generators,
        prediction: str,
        dtype: torch.dtype,
    ) -> Tensor:
        stepper, index = self._stepper, self._expected
        # Loops rewind a stock scheduler by assigning to `_step_index`, so it has the last word.
        if (
            stepper is None
            or self._step_index != index
            or not stepper.continues(x, dtype)
            or self._timetable.follow(self.sigmas)  # type: ignore[union-attr]
        ):
            self._stepper = None  # Even if the rest is refused.
            course, index = self._position(timestep)
            self._last = len(course.calls) - 1
            course = course.from_call(index)
            if prediction != course.prediction:
                course = dataclasses.replace(course, prediction=prediction)
            seed = None
            if course.plan.noisy:
                seed = seed_from(generator) if self._seeds is None else self._seeds.draw()
            stepper = self._stepper = course.begin(x, dtype, seed, self._backend, self._pool)
        result = stepper.step(output, x)
        self._step_index = self._expected = index + 1
        if index == self._last:
            self._stepper = None
        return result

    def _followed(self) -> Timetable | None:
        """The timetable, after any edit of `sigmas`. The rest of an edited run is a new one."""
        table = self._timetable
        if table is not None and table.follow(self.sigmas):
            self._stepper = None
        return table

    def _position(self, timestep: float | Tensor) -> tuple[Course, int]:
        table = self._followed()
        if table is None:
            raise ValueError("Call set_timesteps before step.")
        if table.course.tilt is not self._tilt:
            raise ValueError("A tilt changes the timesteps, so call set_timesteps after set_tilt.")
        index = self._begin_index if self._step_index is None else self._step_index
        if index is None:
            index = table.index_of(timestep, self.timesteps)
        if not 0 <= index < len(table.course.calls):
            raise ValueError(
                f"The run has {len(table.course.calls)} steps, and this would be step {index + 1}. "
                "Call set_timesteps to begin another."
            )
        return table.course, index

    def _step_tokens(
        self, output: Tensor, timestep: float | Tensor, x: Tensor, generator: Generators, at: Tensor
    ) -> Tensor:
        """With a timestep for each token, the stock class reads the output as data − noise."""
        check_output(output, x.shape)
        (course, index), flip = self._position(timestep), self._stock.flip
        if len(course.calls) >= len(course.times):
            raise ValueError(
                "With a time for each token, a step must be one network call, and there can be "
                "no tilt. Use a method such as rfkern.Multistep()."
            )
        at = at.to(x.device, state_dtype(x.dtype))
        grid = flip(self.sigmas.to(at, non_blocking=True))
        alone = step_tokens(
            x, output, flip(at / self.config.num_train_timesteps), grid, self._backend
        )
        if type(course.method) in (NaturalEuler, Euler):
            self._step_index = index + 1
            return alone
        # The method serves the tokens that are at the call's time. Any held back take Euler steps.
        together = self._advance(output, timestep, x, generator, "velocity", alone.dtype)
        on_time = at == self.timesteps[index].to(at, non_blocking=True)
        return together.where(on_time[..., None], alone)
