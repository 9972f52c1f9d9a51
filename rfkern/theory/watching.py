"""Whether anything follows the operators that run, so that no short cut may be taken."""

import torch


def is_watched() -> bool:
    """Whether a tracer or a dispatch mode must see each operator."""
    return (
        torch.compiler.is_compiling()
        or torch._C._len_torch_dispatch_stack() > 0
        or torch._C._get_tracing_state() is not None
    )


def is_transformed() -> bool:
    """Under `torch.func` or forward-mode differentiation, which the operators have no rules for."""
    return not torch.compiler.is_compiling() and (
        torch._C._are_functorch_transforms_active() or torch.autograd.forward_ad._current_level >= 0
    )
