"""transformers' masks as the kernels take them: a range of keys for each request where possible, and else a bias."""

from collections.abc import Callable
from typing import Any, NamedTuple, TypeAlias

import torch
from transformers import masking_utils

# The name of the attention implementation. With "flash" in it, gpt-oss would swap it for a kernel from the Hub.
NAME = "latentia"


class KeyRanges(NamedTuple):
    """A causal mask without gaps, made once for all the layers. Positions count from the first key that they get."""

    lengths: torch.Tensor  # [B]
    starts: torch.Tensor | None  # [B]: the end of the left padding
    page_table: torch.Tensor  # [B, 1]: to lt.mla, a request's keys are one page
    window: int | None
    memo: dict[str, Any]  # what a step's first layer has worked out for the others
    ndim: int = 4  # transformers passes on a mask that is not 2-D, as generate makes a static cache's ahead


# A tensor broadcasts to [B, H, S, N], and is True where a key is visible, or is added to the logits.
Mask: TypeAlias = KeyRanges | torch.Tensor | None


def key_ranges(batch: int, length: int | torch.Tensor, window: int | None, device: torch.device) -> KeyRanges:
    requests = torch.arange(batch, device=device)
    return KeyRanges(torch.zeros_like(requests) + length, None, requests[:, None], window, {})


def make_mask(
    batch_size: int,
    q_length: int,
    kv_length: int,
    q_offset: int | torch.Tensor = 0,
    kv_offset: int = 0,
    mask_function: Callable[..., Any] = masking_utils.causal_mask_function,
    attention_mask: Mask = None,
    **options: Any,
) -> Mask:
    """The mask function that transformers calls once a step for each kind of layer."""
    if isinstance(attention_mask, KeyRanges):
        return attention_mask
    window = _plain_window(q_length, options)
    if window is not None or mask_function is masking_utils.causal_mask_function:
        ranges = key_ranges(batch_size, q_offset + q_length - kv_offset, window, options["device"])
        if attention_mask is None or (_can_read(attention_mask) and attention_mask.all()):
            return ranges
        is_real = attention_mask[:, kv_offset : kv_offset + kv_length]
        if _can_read(is_real) and not _has_gaps(is_real):
            leading_padding = (is_real.cumsum(-1) == 0).sum(-1)
            return ranges._replace(starts=torch.minimum(leading_padding, ranges.lengths))
    options["allow_is_causal_skip"] = False
    sizes = batch_size, q_length, kv_length, q_offset, kv_offset
    return masking_utils.sdpa_mask(*sizes, mask_function, attention_mask, **options)


def _plain_window(q_length: int, options: dict[str, Any]) -> int | None:
    """The width of a causal sliding window with nothing laid over it, which transformers hides in a closure."""
    config = options["config"]
    is_other_pattern = "allow_is_bidirectional_skip" in options or getattr(config, "attention_chunk_size", None)
    # Any overlay forbids the skip. So does a static cache, but only for one token, which packing cannot affect.
    has_overlay = options.get("use_vmap") or not (options.get("allow_is_causal_skip") or q_length == 1)
    return None if is_other_pattern or has_overlay else options.get("local_size")


def _can_read(tensor: torch.Tensor) -> bool:
    return not (torch.compiler.is_compiling() or (tensor.is_cuda and torch.cuda.is_current_stream_capturing()))


def _has_gaps(is_real: torch.Tensor) -> bool:
    """Whether there is padding between real tokens. That after the last one is hidden from them by causality."""
    later_runs = (is_real[:, 1:] > is_real[:, :-1]).sum(-1)
    return bool((later_runs + is_real[:, 0] > 1).any())


def bias_of(mask: torch.Tensor, dtype: torch.dtype) -> torch.Tensor:
    if mask.dtype == torch.bool:
        return torch.full(mask.shape, -torch.inf, dtype=dtype, device=mask.device).masked_fill_(mask, 0)
    if not mask.is_floating_point():
        raise ValueError(f"attention_mask is 4-D with dtype {mask.dtype}; it must then be boolean or floating-point")
    return mask if mask.dtype == dtype else mask.float()
