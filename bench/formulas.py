"""The steps as a careful user would write them in torch, with coefficients known beforehand."""

from collections.abc import Callable

import torch
from torch import Tensor

from .peers import Loop, Net


def eager(kind: str, net: Net, steps: int, aim: Tensor) -> Loop:
    """Plain operators on the state's own dtype. Time does not depend on the numbers used."""
    t = torch.zeros(())
    history: list[Tensor] = []

    def with_history(x: Tensor, v: Tensor) -> Tensor:
        earlier = history.pop() if history else v
        history.append(v)
        return x + 0.045 * v - 0.015 * earlier

    step: Callable[[Tensor, Tensor], Tensor] = {
        "euler": lambda x, v: x + 0.03 * v,
        "natural": lambda x, v: 0.99 * x + 0.03 * v,
        "stochastic": lambda x, v: 0.95 * x + 0.03 * v + 0.2 * torch.randn_like(x),
        "multistep": with_history,
        "tilted": lambda x, v: 0.95 * x + 0.03 * v + 0.02 * aim,
    }[kind]

    def loop(x: Tensor) -> Tensor:
        for _ in range(steps):
            x = step(x, net(0.9 * x + 0.1 * aim if kind == "tilted" else x, t))
        return x

    return loop


def _fused(
    state: Tensor, v: Tensor, aim: Tensor, weights: Tensor, kind: str
) -> tuple[Tensor, Tensor]:
    state = weights[0] * state + weights[1] * v.float()
    if kind == "stochastic":
        state = state + weights[2] * torch.randn_like(state)
    if kind == "tilted":
        state = state + weights[3] * aim
        return state, (weights[0] * state + weights[2] * aim).to(v.dtype)
    return state, state.to(v.dtype)


def compiled(kind: str, net: Net, steps: int, aim: Tensor) -> Loop:
    """Our formula under torch.compile: a float32 state, and the network's input cast from it."""
    torch.compiler.reset()
    # Inductor's own CPU noise is scalar, and ten times slower than ATen's.
    step = torch.compile(_fused, dynamic=False, options={"fallback_random": aim.is_cpu})
    table = [torch.tensor([0.95, 0.03, 0.2, 0.02], device=aim.device) for _ in range(steps)]

    def loop(x: Tensor) -> Tensor:
        state = x.float()
        for weights in table:
            state, x = step(state, net(x, weights), aim, weights, kind)
        return x

    return loop


def captured(loop: Loop, like: Tensor) -> Loop:
    """A loop captured by hand as one CUDA graph."""
    static = like.clone()
    stream = torch.cuda.Stream()
    stream.wait_stream(torch.cuda.current_stream())
    with torch.cuda.stream(stream):
        loop(static)
    torch._C._cuda_clearCublasWorkspaces()  # So that the graph owns the one that it uses.
    graph = torch.cuda.CUDAGraph()
    with torch.cuda.graph(graph, stream=stream):
        result = loop(static)
    torch._C._cuda_clearCublasWorkspaces()

    def replay(x: Tensor) -> Tensor:
        static.copy_(x)
        graph.replay()
        return result.clone()

    replay.loop = loop  # type: ignore[attr-defined]  # The graph reads the loop's tensors.
    return replay
