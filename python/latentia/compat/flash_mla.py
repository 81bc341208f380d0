"""FlashMLA's decode and sparse prefill: `from latentia.compat import flash_mla` replaces `import flash_mla`.

As there, the LSE is in natural log, leaves `attn_sink` out, and is +inf for a row with no keys.
"""

import math
from typing import Any

import torch

import latentia as lt
from latentia.compat._arguments import heads_first_lse, require_absent, require_axes, require_given

__all__ = [
    "FlashMLASchedMeta",
    "flash_mla_sparse_fwd",
    "flash_mla_with_kvcache",
    "flash_mla_with_kvcache_fp8",
    "get_mla_metadata",
    "get_mla_metadata_dense_fp8",
]

_FORMAT_OF_ROW_BYTES = {656: "fp8_656", 584: "fp8_584"}
_CACHE_AXES = ("blocks", "block_size", "kv_heads", "row")


class FlashMLASchedMeta:
    """Holds nothing: the kernels schedule themselves on the device, so one instance serves any shapes and lengths."""


def get_mla_metadata(*args: Any, **kwargs: Any) -> tuple[FlashMLASchedMeta, None]:
    """Returns the `tile_scheduler_metadata` and `num_splits` of a decode call. As in FlashMLA, it reads no argument."""
    return FlashMLASchedMeta(), None


get_mla_metadata_dense_fp8 = get_mla_metadata


def flash_mla_with_kvcache(
    q: torch.Tensor,
    k_cache: torch.Tensor,
    block_table: torch.Tensor | None,
    cache_seqlens: torch.Tensor | None,
    head_dim_v: int,
    tile_scheduler_metadata: FlashMLASchedMeta,
    num_splits: None = None,
    softmax_scale: float | None = None,
    causal: bool = False,
    is_fp8_kvcache: bool = False,
    indices: torch.Tensor | None = None,
    attn_sink: torch.Tensor | None = None,
    extra_k_cache: torch.Tensor | None = None,
    extra_indices_in_kvcache: torch.Tensor | None = None,
    topk_length: torch.Tensor | None = None,
    extra_topk_length: torch.Tensor | None = None,
    out: torch.Tensor | None = None,
    descale_q: torch.Tensor | None = None,
    descale_k: torch.Tensor | None = None,
) -> tuple[torch.Tensor, torch.Tensor]:
    """Decodes `q[B, S, H, D]`, and returns `out[B, S, H, head_dim_v]` and `lse[B, H, S]`.

    The keys are those of `block_table` and `cache_seqlens`, or else the slots in `indices[B, S, top_k]`. Without
    `indices`, `k_cache` may be e4m3 codes under `descale_k`, and then `q` under `descale_q`.
    """
    require_axes("q", q, "batch", "tokens", "heads", "width")
    require_axes("k_cache", k_cache, *_CACHE_AXES)
    if not isinstance(tile_scheduler_metadata, FlashMLASchedMeta):
        kind = type(tile_scheduler_metadata).__name__
        raise TypeError(f"tile_scheduler_metadata is of type {kind}; it must come from this module's get_mla_metadata")
    require_absent("it must be None, as get_mla_metadata returns it", num_splits=num_splits)
    if out is None:
        out = q.new_empty(*q.shape[:-1], head_dim_v, dtype=torch.bfloat16 if q.element_size() == 1 else None)
    lse = heads_first_lse(q)
    scale = q.shape[-1] ** -0.5 if softmax_scale is None else softmax_scale

    if indices is None:
        require_absent(
            "only a call with indices takes it",
            extra_k_cache=extra_k_cache,
            extra_indices_in_kvcache=extra_indices_in_kvcache,
            topk_length=topk_length,
            extra_topk_length=extra_topk_length,
        )
        require_given("a call without indices needs it", block_table=block_table, cache_seqlens=cache_seqlens)
        groups = _head_groups(q, k_cache)
        for kv_head, heads in enumerate(groups):
            own_q, own_out, own_lse, own_sink, pages = q, out, lse.mT, attn_sink, k_cache
            if len(groups) > 1:  # each view costs a call from Python as much as a launch
                own_q, own_out, own_lse = (tensor[:, :, heads] for tensor in (q, out, own_lse))
                own_sink, pages = None if attn_sink is None else attn_sink[heads], k_cache[:, :, kv_head : kv_head + 1]
            cache = _dense_cache(pages, q, head_dim_v, is_fp8_kvcache, descale_k)
            lt.mla(
                *_latent_and_rotary(own_q, cache), cache, block_table, cache_seqlens, causal=causal, q_scale=descale_q,
                **_softmax(scale, own_sink), out=own_out, lse=own_lse,
            )  # fmt: skip
        return out, lse

    require_absent("only a call without indices takes it", descale_q=descale_q, descale_k=descale_k)
    if causal:
        raise ValueError("causal is set with indices; the indices alone decide what a token sees")
    cache = _latent_cache("k_cache", k_cache, "head_dim_v", head_dim_v, is_fp8_kvcache)
    extra = None
    if extra_k_cache is None:
        require_absent(
            "it needs extra_k_cache",
            extra_indices_in_kvcache=extra_indices_in_kvcache,
            extra_topk_length=extra_topk_length,
        )
    else:
        require_axes("extra_k_cache", extra_k_cache, *_CACHE_AXES)
        require_given("extra_k_cache needs it", extra_indices_in_kvcache=extra_indices_in_kvcache)
        extra_cache = _latent_cache("extra_k_cache", extra_k_cache, "head_dim_v", head_dim_v, is_fp8_kvcache)
        extra = extra_cache, extra_indices_in_kvcache, extra_topk_length
    lt.sparse_mla(
        *_latent_and_rotary(q, cache), cache, indices, counts=topk_length, extra=extra, **_softmax(scale, attn_sink),
        out=out, lse=lse.mT,
    )  # fmt: skip
    return out, lse


def flash_mla_with_kvcache_fp8(
    q: torch.Tensor,
    k_cache: torch.Tensor,
    block_table: torch.Tensor,
    cache_seqlens: torch.Tensor,
    head_dim_v: int,
    tile_scheduler_metadata: FlashMLASchedMeta,
    num_splits: None = None,
    softmax_scale: float | None = None,
    causal: bool = False,
    descale_q: torch.Tensor | None = None,
    descale_k: torch.Tensor | None = None,
) -> tuple[torch.Tensor, torch.Tensor]:
    """vLLM's name for dense decode on an e4m3 cache."""
    return flash_mla_with_kvcache(
        q, k_cache, block_table, cache_seqlens, head_dim_v, tile_scheduler_metadata, num_splits, softmax_scale, causal,
        is_fp8_kvcache=True, descale_q=descale_q, descale_k=descale_k,
    )  # fmt: skip


def flash_mla_sparse_fwd(
    q: torch.Tensor,
    kv: torch.Tensor,
    indices: torch.Tensor,
    sm_scale: float,
    d_v: int = 512,
    attn_sink: torch.Tensor | None = None,
    topk_length: torch.Tensor | None = None,
    out: torch.Tensor | None = None,
) -> tuple[torch.Tensor, torch.Tensor, torch.Tensor]:
    """Attends from `q[T, H, D]` to the rows of `kv[N, 1, D]` in `indices[T, 1, top_k]`.

    Returns `out[T, H, d_v]`, `max_logits[T, H]` and `lse[T, H]`.
    """
    require_axes("q", q, "tokens", "heads", "width")
    require_axes("kv", kv, "slots", "kv_heads", "width")
    require_axes("indices", indices, "tokens", "kv_heads", "top_k")
    cache = _latent_cache("kv", kv.unsqueeze(1), "d_v", d_v)
    if indices.shape[1] != 1:
        raise ValueError(f"indices has shape {list(indices.shape)}; it must be [tokens, 1, top_k], as kv has one head")
    max_logits = q.new_empty(q.shape[:-1], dtype=torch.float32)
    out, lse = lt.sparse_mla(
        *_latent_and_rotary(q, cache), cache, indices[:, 0], counts=topk_length, **_softmax(sm_scale, attn_sink),
        out=out, max_logits=max_logits,
    )  # fmt: skip
    return out, max_logits, lse


def _softmax(scale: float, attn_sink: torch.Tensor | None) -> dict[str, Any]:
    return {"scale": scale, "sink_logits": attn_sink, "lse_includes_sink": False, "empty_lse": math.inf}


def _head_groups(q: torch.Tensor, k_cache: torch.Tensor) -> list[slice]:
    """The query heads of each KV head. A latent cache has one head, so each group is a call of its own."""
    heads, kv_heads = q.shape[2], k_cache.shape[2]
    if kv_heads == 0 or heads % kv_heads:
        raise ValueError(f"k_cache has {kv_heads} heads; they must divide the {heads} heads of q")
    size = heads // kv_heads
    # The last group is open-ended, so that the operator sees an attn_sink or an out with too many heads.
    return [slice(group * size, (group + 1) * size if group + 1 < kv_heads else None) for group in range(kv_heads)]


def _dense_cache(
    pages: torch.Tensor, q: torch.Tensor, value_dim: int, is_fp8: bool, descale: torch.Tensor | None
) -> lt.LatentCache:
    """Bytes as wide as a query are plain e4m3, which SGLang passes without is_fp8_kvcache."""
    row = pages.shape[-1]
    if pages.element_size() == 1 and row == q.shape[-1]:
        return lt.LatentCache(pages, "fp8", descale, rope_dim=_rotary_width("k_cache", row, "head_dim_v", value_dim))
    require_absent("only an e4m3 cache as wide as q takes it", descale_k=descale)
    return _latent_cache("k_cache", pages, "head_dim_v", value_dim, is_fp8)


def _rotary_width(name: str, row: int, value_name: str, value_dim: int) -> int:
    if not 0 < value_dim <= row:
        raise ValueError(f"{value_name} is {value_dim}; it must be from 1 to the width of {name}, {row}")
    return row - value_dim


def _latent_cache(
    name: str, pages: torch.Tensor, value_name: str, value_dim: int, is_fp8: bool = False
) -> lt.LatentCache:
    kv_heads, row = pages.shape[2:]
    if kv_heads != 1:
        raise NotImplementedError(f"{name} has {kv_heads} heads; sparse attention serves one")
    if is_fp8 != (pages.element_size() == 1):
        raise ValueError(f"{name} has dtype {pages.dtype}; a cache is bytes if, and only if, is_fp8_kvcache is set")
    if not is_fp8:
        return lt.LatentCache(pages, rope_dim=_rotary_width(name, row, value_name, value_dim))
    if row not in _FORMAT_OF_ROW_BYTES:
        raise NotImplementedError(f"{name} has {row} bytes a token; the FP8 layouts that are served have 656 or 584")
    cache = lt.LatentCache(pages, _FORMAT_OF_ROW_BYTES[row])
    if value_dim != cache.value_dim:
        raise ValueError(f"{value_name} is {value_dim}; with an FP8 cache it must be {cache.value_dim}")
    return cache


def _latent_and_rotary(q: torch.Tensor, cache: lt.LatentCache) -> tuple[torch.Tensor, torch.Tensor]:
    width = cache.latent_dim + cache.rope_dim
    if q.shape[-1] != width:
        raise ValueError(f"q has shape {list(q.shape)}; it must be as wide as a key, {width}")
    latent, rotary = q.split_with_sizes((cache.latent_dim, cache.rope_dim), -1)
    return latent, rotary
