"""A result that the device may still be working on."""

import torch
from torch import Tensor

from ..kernels.contract import NO_FAILURE
from .failure import check_flag
from .request import Request
from .workspace import Workspace


class Pending:
    """What `Sampler.submit` returns."""

    def __init__(self, result: Tensor, space: Workspace, request: Request) -> None:
        """Take over the workspace's failure flag, and leave it clear for the next run."""
        self._result, self._schedule, self._layout = result, request.schedule, request.layout
        self._event: torch.cuda.Event | None = None
        self._flag: Tensor | int
        if result.is_cuda:
            self._flag = torch.empty(1, dtype=torch.int64, device="cpu", pin_memory=True)
            self._flag.copy_(space.first_failure(), non_blocking=True)
            self._event = torch.cuda.Event()
            self._event.record(torch.cuda.current_stream(result.device))
            space.failure.fill_(NO_FAILURE)
        else:
            self._flag = _take_flag(space)

    def done(self) -> bool:
        """Whether `result` would return at once."""
        return self._event is None or self._event.query()

    def result(self) -> Tensor:
        """Wait for the samples. Raises `NonFiniteError` if any is not finite."""
        if self._event is not None:
            self._event.synchronize()
        check_flag(int(self._flag), self._schedule, self._layout)
        return self._result


def checked(result: Tensor, space: Workspace, request: Request) -> Tensor:
    """`Pending(...).result()` for a caller that waits anyway, with two launches fewer."""
    check_flag(_take_flag(space), request.schedule, request.layout)
    return result


def _take_flag(space: Workspace) -> int:
    flag = int(space.first_failure().item())
    if flag != NO_FAILURE:
        space.failure.fill_(NO_FAILURE)
    return flag
