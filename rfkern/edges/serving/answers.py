"""Samples and errors as HTTP responses."""

import io
import json
from collections.abc import Mapping, Sequence

import orjson
import safetensors.torch
import torch
from fastapi import Response
from PIL import Image
from torch import Tensor

from ...runtime.teams import no_team

MEDIA_TYPES = {
    "json": "application/json",
    "safetensors": "application/octet-stream",
    "png": "image/png",
}
UNAVAILABLE = "The server is stopping, or its device has failed."


def problem(status: int, detail: str, headers: Mapping[str, str] | None = None) -> Response:
    """In ASCII, since `detail` may quote text that UTF-8 cannot hold."""
    return Response(json.dumps({"detail": detail}), status, headers, MEDIA_TYPES["json"])


@no_team()
def answer(results: Sequence[Tensor], seed: int, format: str) -> Response:
    samples = torch.stack(list(results)).cpu()
    if format == "safetensors":
        content = safetensors.torch.save({"samples": samples.contiguous()}, {"seed": str(seed)})
    elif format == "png":
        if samples.ndim != 4 or samples.shape[1] not in (1, 3):
            shape = tuple(samples.shape[1:])
            return problem(422, f"A PNG needs grey or RGB images, and samples have shape {shape}.")
        content = _png(samples)
    elif samples.is_complex():
        return problem(422, "JSON has no complex numbers. Ask for the format safetensors.")
    else:
        dtype = str(samples.dtype).removeprefix("torch.")
        about = {"seed": seed, "shape": list(samples.shape), "dtype": dtype}
        halves = samples.is_floating_point() and samples.dtype.itemsize < 4
        array = (samples.float() if halves else samples).contiguous().numpy()
        content = orjson.dumps(about | {"samples": array}, option=orjson.OPT_SERIALIZE_NUMPY)
    return Response(content, headers={"X-Seed": str(seed)}, media_type=MEDIA_TYPES[format])


def _png(samples: Tensor) -> bytes:
    """Side by side, pixel for pixel. Floats run from −1 to 1, and integers from 0 to 255."""
    levels = (127.5 * (samples.float() + 1)).round() if samples.is_floating_point() else samples
    strip = torch.cat(levels.clamp(0, 255).byte().unbind(), dim=2)
    file = io.BytesIO()
    Image.fromarray(strip.permute(1, 2, 0).squeeze(2).numpy()).save(file, "PNG")
    return file.getvalue()
