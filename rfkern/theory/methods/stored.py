"""Methods as JSON, with no code in it. docs/tuning.md gives the format.

Every later release must open what this one writes. So a change to the name or fields of a class
in `_TYPES` needs a new `VERSION`, and a translation of the older ones in `from_json`.
"""

import dataclasses
import json
import numbers
import os
import shutil
import uuid
from pathlib import Path
from typing import Any

from .base import Method, check_method
from .euler import Euler, NaturalEuler
from .multistep import Multistep
from .runge_kutta import RK4, Heun, Midpoint
from .stochastic import SDE, Ancestral, Langevin, NaturalSDE, Overshoot, Renoise
from .tuned import Curve, Report, Tuned

FORMAT, VERSION = "rfkern method", 1

_DETERMINISTIC = NaturalEuler, Euler, Multistep, Heun, Midpoint, RK4, Tuned
_STOCHASTIC = NaturalSDE, Ancestral, Renoise, SDE, Overshoot, Langevin
_TYPES: dict[str, Any] = {
    kind.__name__: kind for kind in (*_DETERMINISTIC, *_STOCHASTIC, Curve, Report)
}
_MOST_BYTES = 2**24  # So that a model's weights, named by mistake, are not read into memory.


def to_json(method: Method) -> dict[str, Any]:
    """The method as dicts, lists and numbers."""
    check_method(method)
    return {"format": FORMAT, "version": VERSION, "method": _encoded(method, "method")}


def from_json(document: object) -> Method:
    """The method that `to_json` described. Anything else raises a ValueError."""
    if not isinstance(document, dict) or document.get("format") != FORMAT:
        raise ValueError(f'This is not a saved method: it lacks "format": "{FORMAT}".')
    version = document.get("version")
    if isinstance(version, bool) or not isinstance(version, int | float) or not version >= 1:
        raise ValueError(f'The saved method is damaged: its "version" is {version!r:.40}.')
    if version != VERSION:
        raise ValueError(
            f"The method was saved in version {version} of the format, and this rfkern reads "
            f"up to version {VERSION}. Upgrade rfkern."
        )
    try:
        method = _decoded(document.get("method"))
        if not isinstance(method, Method):
            raise ValueError('"method" must be an object whose "type" is a method.')
    except (TypeError, ValueError, OverflowError, RecursionError) as error:
        raise ValueError(f"The saved method is damaged: {error}") from error
    return method


def save_method(method: Method, path: str | os.PathLike[str]) -> None:
    text = json.dumps(to_json(method), indent=1) + "\n"
    target = Path(path).expanduser().resolve()
    if target.exists() and not target.is_file():
        raise OSError(f"Cannot save the method as {path}, which is not a file.")
    draft = target.with_name(f".rfkern-{uuid.uuid4().hex}.tmp")
    try:
        with draft.open("x", encoding="utf-8") as file:
            if target.exists():
                shutil.copymode(target, draft)
            file.write(text)
            file.flush()
            os.fsync(file.fileno())
        draft.replace(target)
    except OSError as error:
        raise OSError(error.errno, error.strerror, os.fspath(path)) from error
    finally:
        draft.unlink(missing_ok=True)


def load_method(path: str | os.PathLike[str]) -> Method:
    """The method that `method.save(path)` wrote. Loading runs no code from the file."""
    with Path(path).expanduser().open("rb") as file:
        content = file.read(_MOST_BYTES)
    try:
        document = json.loads(content)
    except (ValueError, RecursionError) as error:
        raise ValueError(f"{path} is damaged, or is not a saved method: {error}.") from error
    try:
        return from_json(document)
    except ValueError as error:
        raise ValueError(f"{path}: {error}") from error


def _encoded(value: Any, where: str) -> Any:
    if value is None or isinstance(value, bool | str | float):
        return value
    if isinstance(value, numbers.Integral):
        return int(value)
    if isinstance(value, tuple):
        return [_encoded(item, where) for item in value]
    name = type(value).__name__
    if _TYPES.get(name) is type(value):
        fields = (field.name for field in dataclasses.fields(value))
        return {"type": name} | {f: _encoded(getattr(value, f), f"{name}.{f}") for f in fields}
    if callable(value) and not isinstance(value, Method):
        raise TypeError(f"{where} is a function, and a saved method holds no code. Use a number.")
    raise TypeError(
        f"{name} is not one of rfkern's methods, and a saved method holds no code. "
        "Save its fields yourself, and make it again from them."
    )


def _decoded(value: object) -> object:
    if not isinstance(value, dict):
        return value
    given = dict(value)
    name = given.pop("type", None)
    if not isinstance(name, str) or name not in _TYPES:
        raise ValueError(f'"type" is {name!r:.40}, and not one of {", ".join(_TYPES)}.')
    fields = {field.name: field for field in dataclasses.fields(_TYPES[name])}
    for key in sorted(fields.keys() - given.keys()):
        raise ValueError(f'{name} lacks "{key}".')
    for key, item in given.items():
        if key not in fields:
            raise ValueError(f"{name} has no field {key!r:.40}.")
        if fields[key].type is int and isinstance(item, float) and item.is_integer():
            given[key] = item = int(item)  # JSON has one kind of number.
        # The classes check their own numbers, but would take "false" for a true flag.
        if (kind := fields[key].type) in (bool, int, str) and type(item) is not kind:
            raise ValueError(f"{name}.{key} must be of type {kind.__name__}, not {item!r:.40}.")
    return _TYPES[name](**{key: _decoded(item) for key, item in given.items()})
