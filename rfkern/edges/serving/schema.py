"""The body of a request, made to fit one model: the OpenAPI document is exact for it."""

import functools
import operator
import secrets
from collections.abc import Sequence
from typing import Annotated, Any, Literal

import torch
from pydantic import BaseModel, ConfigDict, Field, create_model

from ...features.engine import Engine
from .api import Api, Floats, Labels

_CONFIG = ConfigDict(extra="forbid", strict=True)
_LARGEST = torch.finfo(torch.float32).max
_Number = Annotated[float, Field(ge=-_LARGEST, le=_LARGEST, allow_inf_nan=False)]


class Problem(BaseModel):
    detail: str = Field(description="What is wrong, and what to change.")


class Samples(BaseModel):
    seed: int = Field(description="Sample i has this seed plus i.")
    shape: list[int] = Field(description="Of `samples`, with the count first.")
    dtype: str
    samples: list[Any] = Field(description="Nested lists of numbers.")


def shapes_of(engine: Engine, api: Api) -> list[tuple[int, ...]]:
    return list(dict.fromkeys(tuple(map(int, shape)) for shape in (engine.shape, *api.shapes)))


def request_model(engine: Engine, api: Api) -> type[BaseModel]:
    shapes = shapes_of(engine, api)
    sample = functools.reduce(operator.or_, [_array(_Number, shape) for shape in shapes])
    time = Annotated[float, Field(ge=0, le=1)]
    count = Annotated[int, Field(ge=1, le=api.max_steps)]
    times = Annotated[list[time], Field(min_length=2, max_length=api.max_steps + 1)]
    seed = Annotated[int, Field(ge=0, lt=2**63)]
    seconds = Annotated[float, Field(gt=0, le=api.timeout)]
    formats = Literal["json", "safetensors", "png"]
    fields: dict[str, Any] = {
        "count": (int, Field(1, ge=1, le=api.max_samples, description="How many samples.")),
        "seed": _optional(seed, "Sample i has this seed plus i. By default a random one."),
        "steps": _optional(count | times, "A count, or increasing times from noise to data."),
        "start": _optional(sample, "The state at the first time, in place of noise."),
        "timeout": _optional(seconds, "Seconds after which to give up."),
        "format": (formats, Field("json", description="Of the answer.")),
    }
    if api.methods:
        names: Any = Literal[tuple(api.methods)]
        fields["method"] = _optional(names, "By default the server's.")
    if len(shapes) > 1:
        offered = Annotated[list[int], Field(json_schema_extra={"enum": [[*s] for s in shapes]})]
        fields["shape"] = _optional(offered, "Of one sample. By default the first of these.")
    if api.cond:
        fields["cond"] = _cond_model(api), Field(description="What the network is told.")
    if engine.flow.guidance is not None:
        fields["guidance"] = _optional(_Number, "The scale. 1 is the conditional flow.")
    if _is_tiltable(engine):
        tilt = create_model("Tilt", __config__=_CONFIG, target=(sample, ...), eta=(_Number, ...))
        fields["tilt"] = _optional(tilt, "Weigh samples by exp(−eta·‖x − target‖²/2).")
    return create_model("SampleRequest", __config__=_CONFIG, **fields)


def arguments_of(body: BaseModel, engine: Engine, api: Api) -> dict[str, Any]:
    """Those of `engine.submit`, for the first sample."""
    given = {name: value for name, value in body if value is not None}
    dtype = engine.flow.placement()[0]
    tensor = functools.partial(
        torch.tensor, dtype=torch.promote_types(dtype, torch.float32), device="cpu"
    )
    plain = given.keys() & {"steps", "guidance", "shape"}
    arguments: dict[str, Any] = {name: given[name] for name in plain}
    if tuple(given.get("shape", engine.shape)) not in (shapes := shapes_of(engine, api)):
        raise ValueError(f"shape must be one of {', '.join(str([*s]) for s in shapes)}.")
    # Few enough bits that JavaScript can read the seed back.
    arguments["seed"] = given["seed"] if "seed" in given else secrets.randbits(52)
    arguments["timeout"] = given.get("timeout", api.timeout)
    if "method" in given:
        arguments["method"] = api.methods[given["method"]]
    if "cond" in given:
        values = dict(zip(api.cond, dict(given["cond"]).values(), strict=True))
        arguments["cond"] = api.tensors(values, dtype)
    if "start" in given:
        arguments["start"] = start = tensor(given["start"])
        arguments.setdefault("shape", start.shape)
    if "tilt" in given:
        arguments["tilt"] = tensor([given["tilt"].target]), given["tilt"].eta
    return arguments


def _optional(kind: Any, description: str) -> tuple[Any, Any]:
    return kind | None, Field(None, description=description)


def _array(item: Any, shape: Sequence[int]) -> Any:
    for size in reversed(shape):
        item = Annotated[list[item], Field(min_length=size, max_length=size, fail_fast=True)]
    return item


def _entry(entry: Floats | Labels) -> Any:
    if isinstance(entry, Floats):
        return _array(_Number, entry.shape)
    return _array(Annotated[int, Field(ge=0, lt=entry.count)], entry.shape)


def _cond_model(api: Api) -> type[BaseModel]:
    # By alias, since a network's argument may be called `copy` or `_mask`.
    fields: dict[str, Any] = {
        f"entry{number}": (_entry(entry), Field(alias=name))
        for number, (name, entry) in enumerate(api.cond.items())
    }
    return create_model("Cond", __config__=_CONFIG, **fields)


def _is_tiltable(engine: Engine) -> bool:
    try:
        engine.flow.check_tiltable()
    except ValueError:
        return False
    return True
