"""The diffusers package, which is optional and slow to import."""

from typing import Any

from ..extras import needs_extra


def diffusers_package() -> Any:
    with needs_extra("diffusers", "A model or scheduler of diffusers"):
        import diffusers
    return diffusers
