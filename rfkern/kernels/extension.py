"""Loads the compiled extension, and refuses one that is missing or older than its sources."""

import hashlib
from pathlib import Path

try:
    from .. import _native as extension
except ImportError as error:
    raise ImportError(
        "rfkern's compiled extension did not load. In a checkout, run `pip install .` first."
    ) from error

__all__ = ["extension"]


def source_digest(folder: Path) -> str:
    """The digest that CMakeLists.txt builds into the extension."""
    sources = [path for pattern in ("*.h", "*.cpp", "*.cu") for path in folder.rglob(pattern)]
    digests = sorted(hashlib.sha256(path.read_bytes()).hexdigest() for path in sources)
    return hashlib.sha256(";".join(digests).encode()).hexdigest()


_checkout = Path(__file__).parents[2]
if (_checkout / "triton_kernels" / "step.py").exists() and (
    source_digest(_checkout / "csrc") != extension.source_digest
):
    raise ImportError(
        f"{extension.__file__} was built from other sources than {_checkout / 'csrc'}. "
        "Run `make build`, or install the project again."
    )
