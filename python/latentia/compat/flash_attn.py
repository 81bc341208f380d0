"""FlashAttention-2's forward functions: `from latentia.compat import flash_attn` replaces `import flash_attn`.

As there, the LSE has its heads before its tokens, and is +inf for a row with no keys.
"""

import math
import operator
from typing import Any, TypeAlias

import torch

import latentia as lt
from latentia.compat._arguments import heads_first_lse, require_absent, require_axes, require_given

__all__ = ["flash_attn_func", "flash_attn_varlen_func", "flash_attn_with_kvcache"]

# The output, or with `return_attn_probs` also the LSE and an empty tensor in place of the dropout mask.
Forward: TypeAlias = torch.Tensor | tuple[torch.Tensor, torch.Tensor, torch.Tensor]

_BATCHED = ("batch", "tokens", "heads", "width")
_PACKED = ("tokens", "heads", "width")
_VECTOR = 8  # elements that `append_kv` moves at a time


def flash_attn_func(
    q: torch.Tensor,
    k: torch.Tensor,
    v: torch.Tensor,
    dropout_p: float = 0.0,
    softmax_scale: float | None = None,
    causal: bool = False,
    window_size: tuple[int, int] = (-1, -1),
    softcap: float = 0.0,
    alibi_slopes: torch.Tensor | None = None,
    deterministic: bool = False,
    return_attn_probs: bool = False,
) -> Forward:
    """Attends from `q[B, S, H, D]` to `k` and `v`, `[B, N, H_kv, D]`. Results repeat, whatever `deterministic` is."""
    q, k, v = _dense_rows(_BATCHED, q=q, k=k, v=v)
    options = _logits(softmax_scale, causal, window_size, softcap, alibi_slopes)
    return _forward(q, k, v, dropout_p, return_attn_probs, options)


def flash_attn_varlen_func(
    q: torch.Tensor,
    k: torch.Tensor,
    v: torch.Tensor,
    cu_seqlens_q: torch.Tensor,
    cu_seqlens_k: torch.Tensor,
    max_seqlen_q: int,
    max_seqlen_k: int,
    dropout_p: float = 0.0,
    softmax_scale: float | None = None,
    causal: bool = False,
    window_size: tuple[int, int] = (-1, -1),
    softcap: float = 0.0,
    alibi_slopes: torch.Tensor | None = None,
    deterministic: bool = False,
    return_attn_probs: bool = False,
    block_table: torch.Tensor | None = None,
) -> Forward:
    """Attends from packed `q[T, H, D]` to packed keys, or with `block_table` to `[blocks, block_size, H_kv, D]`.

    `max_seqlen_k` is only a bound, which the kernels do not need.
    """
    require_axes("cu_seqlens_q", cu_seqlens_q, "batch + 1")
    require_axes("cu_seqlens_k", cu_seqlens_k, "batch + 1")
    options = _logits(softmax_scale, causal, window_size, softcap, alibi_slopes)
    options |= {"q_offsets": cu_seqlens_q, "max_q_len": operator.index(max_seqlen_q)}
    if block_table is None:
        q, k, v = _dense_rows(_PACKED, q=q, k=k, v=v)
        options["kv_offsets"] = cu_seqlens_k
    else:
        [q] = _dense_rows(_PACKED, q=q)
        options |= {"page_table": block_table, "kv_lengths": cu_seqlens_k.diff()}
    return _forward(q, k, v, dropout_p, return_attn_probs, options)


def flash_attn_with_kvcache(
    q: torch.Tensor,
    k_cache: torch.Tensor,
    v_cache: torch.Tensor,
    k: torch.Tensor | None = None,
    v: torch.Tensor | None = None,
    rotary_cos: torch.Tensor | None = None,
    rotary_sin: torch.Tensor | None = None,
    cache_seqlens: int | torch.Tensor | None = None,
    cache_batch_idx: torch.Tensor | None = None,
    cache_leftpad: torch.Tensor | None = None,
    block_table: torch.Tensor | None = None,
    softmax_scale: float | None = None,
    causal: bool = False,
    window_size: tuple[int, int] = (-1, -1),
    softcap: float = 0.0,
    rotary_interleaved: bool = True,
    alibi_slopes: torch.Tensor | None = None,
    num_splits: int = 0,
    return_softmax_lse: bool = False,
) -> torch.Tensor | tuple[torch.Tensor, torch.Tensor]:
    """Writes any `k` and `v` into the caches after `cache_seqlens` tokens, and attends from `q[B, S, H, D]`.

    With `rotary_cos` and `rotary_sin`, `k` and `q` are rotated first. `cache_seqlens` is left as it was.
    """
    [q] = _dense_rows(_BATCHED, q=q)
    require_axes("k_cache", k_cache, *_BATCHED)
    require_axes("v_cache", v_cache, *_BATCHED)
    options = _logits(softmax_scale, causal, window_size, softcap, alibi_slopes)
    batch = q.shape[0]
    if cache_batch_idx is not None:
        require_absent("a paged cache is not selected by cache_batch_idx", block_table=block_table)
        require_axes("cache_batch_idx", cache_batch_idx, "batch")
        block_table = cache_batch_idx.unsqueeze(1)  # each request's row of the cache is its one page
    elif block_table is None:
        if not k_cache.shape[0] == v_cache.shape[0] == batch:
            k_cache, v_cache = k_cache[:batch], v_cache[:batch]
    else:
        require_axes("block_table", block_table, "batch", "blocks")

    if k is None and v is None:
        require_absent("only a call with k and v rotates", rotary_cos=rotary_cos, rotary_sin=rotary_sin)
        if cache_seqlens is None and block_table is not None:
            cache_seqlens = block_table.shape[1] * k_cache.shape[1]
        lengths = None if cache_seqlens is None else _lengths(cache_seqlens, q)
    else:
        require_given("appending needs k, v and cache_seqlens", k=k, v=v, cache_seqlens=cache_seqlens)
        k, v = _dense_rows(_BATCHED, k=k, v=v)
        cached = _lengths(cache_seqlens, q)
        rope: dict[str, Any] = {}
        if rotary_cos is not None or rotary_sin is not None:
            require_given("a rotation needs both tables", rotary_cos=rotary_cos, rotary_sin=rotary_sin)
            rope = {"cos": rotary_cos, "sin": rotary_sin, "interleaved": rotary_interleaved}
            q = _rotated(q, cached, rope, is_in_sequence=causal or options["window"] is not None)
        lengths = cached
        if k.shape[1] > 0 or v.shape[1] > 0:
            lengths = cached.new_empty(batch, dtype=torch.int32)
            lt.append_kv(k, v, k_cache, v_cache, kv_lengths=cached, page_table=block_table, new_lengths=lengths, **rope)

    lse = heads_first_lse(q) if return_softmax_lse else None
    out, _ = lt.attention(
        q, k_cache, v_cache, page_table=block_table, kv_lengths=lengths, kv_starts=cache_leftpad,
        splits=num_splits or None, lse=None if lse is None else lse.mT, empty_lse=math.inf, **options,
    )  # fmt: skip
    return out if lse is None else (out, lse)


def _dense_rows(axes: tuple[str, ...], **tensors: Any) -> list[torch.Tensor]:
    """FlashAttention accepts any strides in all but its caches."""
    for name, tensor in tensors.items():
        require_axes(name, tensor, *axes)
    return [tensor if tensor.stride(-1) == 1 else tensor.contiguous() for tensor in tensors.values()]


def _logits(
    scale: float | None, causal: bool, window_size: tuple[int, int], softcap: float, alibi_slopes: torch.Tensor | None
) -> dict[str, Any]:
    try:
        left, right = map(operator.index, window_size)  # callers also pass a tensor of two
    except (TypeError, ValueError):
        raise ValueError(f"window_size is {window_size!r}; it must be two integers, (left, right)") from None
    window, cap = None if left < 0 and right < 0 else (left, right), softcap or None
    return {"scale": scale, "causal": causal, "window": window, "softcap": cap, "alibi_slopes": alibi_slopes}


def _forward(
    q: torch.Tensor, k: torch.Tensor, v: torch.Tensor, dropout: float, returns_lse: bool, options: dict[str, Any]
) -> Forward:
    if dropout:
        if returns_lse:
            raise NotImplementedError(f"return_attn_probs is set and dropout_p is {dropout}; the mask is never stored")
        if q.is_cuda and torch.cuda.is_current_stream_capturing():
            raise NotImplementedError(f"dropout_p is {dropout} in a CUDA graph, whose replays would repeat one mask")
        options = options | {"dropout": dropout, "dropout_seed": int(torch.randint(1 << 62, (), device="cpu"))}
    if not returns_lse:
        return lt.attention(q, k, v, **options)[0]
    lse = heads_first_lse(q)
    out, _ = lt.attention(q, k, v, lse=lse.mT, empty_lse=math.inf, **options)
    return out, lse, q.new_empty(0)


def _lengths(cache_seqlens: Any, q: torch.Tensor) -> torch.Tensor:
    if isinstance(cache_seqlens, int):
        return q.new_full(q.shape[:1], cache_seqlens, dtype=torch.int32)
    require_axes("cache_seqlens", cache_seqlens, "batch")
    if cache_seqlens.shape[0] != q.shape[0]:
        raise ValueError(
            f"cache_seqlens has {len(cache_seqlens)} entries; it must have one for each of {len(q)} requests"
        )
    return cache_seqlens


def _rotated(q: torch.Tensor, first: torch.Tensor, rope: dict[str, Any], *, is_in_sequence: bool) -> torch.Tensor:
    """Rotates the queries as `append_kv` does keys, by appending them to a scratch cache.

    A request's tokens are at consecutive positions from `first`, or without a mask all at that one.
    """
    batch, tokens = q.shape[:2]
    slots = torch.arange(batch * tokens, dtype=torch.int32, device=q.device).view(batch, tokens)
    positions = first.unsqueeze(1)
    positions = positions + slots[:1] if is_in_sequence and tokens > 1 else positions.expand(batch, tokens)
    rotated, unused = q.new_empty(q.shape), q[..., :_VECTOR]
    lt.append_kv(q, unused, rotated, q.new_empty(unused.shape), slots=slots, positions=positions, **rope)
    return rotated
