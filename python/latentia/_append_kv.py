"""Writing new keys and values into the cache that attention reads."""

from typing import Any

from latentia._call import Call, open_call
from latentia._frameworks import DIRECT_TYPE, Tensor, is_compiling
from latentia._native import library
from latentia._options import number_or_tensor

# In the order of src/bindings/exports.cpp.
_TENSORS = (
    "k", "v", "k_cache", "v_cache", "k_scale", "v_scale", "slots", "kv_lengths", "page_table", "q_offsets",
    "new_lengths", "cos", "sin", "positions",
)  # fmt: skip


def append_kv(
    k: Tensor,
    v: Tensor,
    k_cache: Tensor,
    v_cache: Tensor,
    *,
    slots: Tensor = None,
    kv_lengths: Tensor = None,
    page_table: Tensor = None,
    q_offsets: Tensor = None,
    new_lengths: Tensor = None,
    cos: Tensor = None,
    sin: Tensor = None,
    positions: Tensor = None,
    interleaved: bool = False,
    k_scale: float | Tensor = None,
    v_scale: float | Tensor = None,
    stream: Any = None,
) -> None:
    """Stores `k` and `v`, `[B, S, H_kv, D]` or `[T, H_kv, D]`, in a contiguous or paged cache.

    Each token goes to its entry of `slots`, where a negative one is skipped. Or else the tokens are the last of their
    request's `kv_lengths`, which goes with `page_table` and `q_offsets` as in `attention`. With `cos` and `sin`,
    `[positions, rotary / 2]`, the keys are rotated first. An e4m3 cache receives `k / k_scale` and `v / v_scale`.
    With `new_lengths`, `kv_lengths` leaves the new tokens out, and `new_lengths` receives the lengths with them.
    docs/attention.md describes every option.
    """
    if k_scale is not None or v_scale is not None:
        k_scale, v_scale = number_or_tensor("k_scale", k_scale), number_or_tensor("v_scale", v_scale)
    tensors = (
        k, v, k_cache, v_cache, k_scale, v_scale, slots, kv_lengths, page_table, q_offsets, new_lengths, cos, sin,
        positions,
    )  # fmt: skip
    if stream is None and not is_compiling() and _are_direct(tensors):
        try:
            library.append_kv(*tensors, interleaved, None)
            return
        except (BufferError, RuntimeError):
            Call("k", k, None).converted(_TENSORS, tensors)  # names what PyTorch will not lend
            raise
    with open_call("k", k, stream) as call:
        call.library.append_kv(*call.converted(_TENSORS, tensors), interleaved, call.stream)


def _are_direct(tensors: tuple[Any, ...]) -> bool:
    """Plain PyTorch tensors go straight to the library."""
    for tensor in tensors:
        if tensor is not None and (tensor.requires_grad if type(tensor) is DIRECT_TYPE else type(tensor) is not float):
            return False
    return True
