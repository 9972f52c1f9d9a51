"""The diffusers package, which is optional and slow to import."""

from typing import Any


def diffusers_package() -> Any:
    try:
        import diffusers
    except ImportError as error:
        raise ImportError(
            "Models and schedulers of diffusers need the `diffusers` extra. "
            'In rfkern\'s folder, run: pip install ".[diffusers]"'
        ) from error
    return diffusers
