from collections.abc import Sequence

source_digest: str
cuda_kernel: int

class Step:
    def __init__(self, kernel: int, /, *operands: int) -> None: ...
    def launch(
        self,
        stage: int,
        needs: int,
        source: int,
        source_type: int,
        dest: int,
        dest_type: int,
        context: int,
        /,
    ) -> None: ...

def launch_immediate(
    kernel: int, device: int, rows: int, width: int, head: Sequence[float], /, *operands: int
) -> None: ...
def launch_formula(kernel: int, device: int, rows: int, /, *operands: object) -> None: ...
def launch_merge(kernel: int, count: int, /, *operands: int) -> None: ...
def launch_probe(kernel: int, device: int, /, *operands: int) -> None: ...
def cpu_kernels() -> dict[str, int]: ...
def cuda_problem(device: int, /) -> str | None: ...
