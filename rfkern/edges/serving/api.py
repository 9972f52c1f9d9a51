"""What a server offers, and its limits. A request can choose only among these."""

import ipaddress
import math
import re
from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field

import torch
from torch import Tensor

from ...features.engine.intake import checked_counts, parse_sample_shape
from ...theory.methods import Method
from ...theory.methods.base import check_method
from ...theory.scalars import checked_number
from ..arguments import METHODS

_SHORTEST_TOKEN = 16


@dataclass(frozen=True)
class Floats:
    """An entry of `cond`: numbers in this shape, without the first dimension of 1.

    Their dtype is by default the network's.
    """

    shape: Sequence[int] = ()
    dtype: torch.dtype | None = None

    def __post_init__(self) -> None:
        parse_sample_shape(self.shape)


@dataclass(frozen=True)
class Labels:
    """An entry of `cond`: integers from 0 to `count` − 1, such as a class, tokens or a mask.

    The bound matters: an index out of range would fail a whole call, or halt a GPU.
    """

    count: int
    shape: Sequence[int] = ()
    dtype: torch.dtype = torch.int64

    def __post_init__(self) -> None:
        checked_counts(count=self.count)
        parse_sample_shape(self.shape)


@dataclass(frozen=True)
class Api:
    """What a server offers, to whom, and within which limits.

    Args:
        cond: The network's keyword arguments, which every request must then give.
        methods: Those that a request may name.
        shapes: Those that a request may ask for, beside the engine's own.
        max_samples: In one request.
        max_steps: For one request.
        max_body: The bytes of one request.
        timeout: The seconds that a request may take. It may ask for fewer.
        token: The bearer token. Without one, only clients on this machine are served.
        anonymous: Serve any client without a token, because something in front checks them.
    """

    cond: Mapping[str, Floats | Labels] = field(default_factory=dict)
    methods: Mapping[str, Method] = field(default_factory=METHODS.copy)
    shapes: Sequence[Sequence[int]] = ()
    max_samples: int = 16
    max_steps: int = 1000
    max_body: int = 8 * 2**20
    timeout: float = 600.0
    token: str | None = field(default=None, repr=False)
    anonymous: bool = False

    def __post_init__(self) -> None:
        checked_counts(
            max_samples=self.max_samples, max_steps=self.max_steps, max_body=self.max_body
        )
        checked_number("timeout", self.timeout, 1e-3, math.inf)
        for name, entry in self.cond.items():
            if not isinstance(entry, Floats | Labels):
                raise TypeError(f"cond[{name!r}] must be Floats or Labels, not {entry!r:.40}.")
        for name, method in self.methods.items():
            check_method(method, f"methods[{name!r}]")
        for shape in self.shapes:
            parse_sample_shape(shape)
        if self.token is not None and not re.fullmatch(f"[!-~]{{{_SHORTEST_TOKEN},}}", self.token):
            raise ValueError(
                f"The token must be {_SHORTEST_TOKEN} or more ASCII characters, with no space. "
                "`openssl rand -hex 16` makes one."
            )

    def tensors(self, values: Mapping[str, object], dtype: torch.dtype) -> dict[str, Tensor]:
        """A request's `cond`, always in one order, for a network that runs in `dtype`."""
        return {
            name: torch.as_tensor(values[name], dtype=entry.dtype or dtype, device="cpu")[None]
            for name, entry in self.cond.items()
        }

    def example(self, dtype: torch.dtype) -> dict[str, Tensor]:
        """A `cond` of zeros, to warm an engine up with."""
        zeros = {name: torch.zeros(tuple(entry.shape)) for name, entry in self.cond.items()}
        return self.tensors(zeros, dtype)

    def check_host(self, host: str) -> None:
        if self.token is None and not self.anonymous and not is_loopback(host):
            raise ValueError(
                f"Other machines can reach {host or 'every address'}, so it needs a bearer token. "
                "Give the command one in RFKERN_TOKEN or --token-file, or Api one as token=."
            )


def address_of(host: str) -> ipaddress.IPv4Address | ipaddress.IPv6Address | None:
    """None for a name."""
    try:
        address = ipaddress.ip_address(host.strip("[]"))
    except ValueError:
        return None
    return getattr(address, "ipv4_mapped", None) or address


def is_loopback(host: str) -> bool:
    address = address_of(host)
    return host.lower() == "localhost" if address is None else address.is_loopback
