"""Checks that must come before a layer slices its arguments, and the LSE layout that both libraries return."""

import torch


def require_axes(name: str, tensor: object, *axes: str) -> None:
    if not isinstance(tensor, torch.Tensor):
        raise TypeError(f"{name} is of type {type(tensor).__name__}; it must be a PyTorch tensor")
    if tensor.dim() != len(axes):
        raise ValueError(f"{name} has shape {list(tensor.shape)}; it must be [{', '.join(axes)}]")


def require_absent(reason: str, **arguments: object) -> None:
    for name, value in arguments.items():
        if value is not None:
            raise ValueError(f"{name} is given; {reason}")


def require_given(reason: str, **arguments: object) -> None:
    for name, value in arguments.items():
        if value is None:
            raise ValueError(f"{name} is None; {reason}")


def heads_first_lse(q: torch.Tensor) -> torch.Tensor:
    """An uninitialised LSE, `[B, H, S]` or `[H, T]`. An operator fills its `.mT`."""
    *batch, tokens, heads, _ = q.shape
    return q.new_empty(*batch, heads, tokens, dtype=torch.float32)
