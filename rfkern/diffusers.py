"""Models from diffusers. Needs the `diffusers` extra."""

from .edges.pipelines import load_flow

__all__ = ["load_flow"]
