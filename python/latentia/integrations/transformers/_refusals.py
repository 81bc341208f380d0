"""What a model or its caller may ask of an attention layer, and Latentia does not serve."""

from typing import Any

import torch

# What some models or callers pass to an attention function, and which would change its result.
_NOT_SERVED = {"block_indices", "cache", "cu_seq_lens_q", "cu_seqlens", "indices", "position_bias", "sinks"}


def refuse_what_is_not_served(query: torch.Tensor, given: dict[str, Any]) -> None:
    if query.requires_grad and torch.is_grad_enabled():
        raise ValueError("the query requires grad, but Latentia has no backward pass; run under torch.no_grad()")
    if given.get("dropout"):
        raise NotImplementedError(f"attention dropout is {given['dropout']}; it must be 0, as after model.eval()")
    if given.get("output_attentions"):
        raise NotImplementedError("output_attentions is set, but no weights are kept; use the 'eager' implementation")
    for name in given:
        if name in _NOT_SERVED and given[name] is not None:
            raise NotImplementedError(f"the model passes {name} to its attention, which Latentia does not serve")
