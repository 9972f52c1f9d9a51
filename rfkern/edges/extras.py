"""The message for an optional dependency that is not installed."""

import contextlib
from collections.abc import Iterator


@contextlib.contextmanager
def needs_extra(extra: str, purpose: str) -> Iterator[None]:
    """Around the imports that the extra provides."""
    try:
        yield
    except ModuleNotFoundError as error:
        raise ImportError(
            f"{purpose} needs the `{extra}` extra, for {error.name}. "
            f'In rfkern\'s folder, run: pip install ".[{extra}]"'
        ) from error
