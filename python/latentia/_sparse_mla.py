"""Sparse multi-head latent attention: every query token attends to its own list of cached tokens."""

from typing import Any, TypeAlias

from latentia._attention import Arguments, MlaPlan, Operator, planned_options
from latentia._cache import CACHE_TENSORS, LatentCache, not_a_cache
from latentia._frameworks import DIRECT_TYPE, Tensor
from latentia._native import library

Extra: TypeAlias = tuple[LatentCache, Tensor, Tensor] | tuple[LatentCache, Tensor, Tensor, Tensor] | None

_LIST_TENSORS = (*CACHE_TENSORS, "indices", "counts", "page_table")
_OPERATOR = Operator(
    library.sparse_mla,
    library.plan_sparse_mla,
    ("max_logits", *_LIST_TENSORS, *(f"extra.{name}" for name in _LIST_TENSORS)),
)


def sparse_mla(
    q_latent: Tensor,
    q_rope: Tensor,
    cache: LatentCache,
    indices: Tensor,
    *,
    scale: float,
    counts: Tensor = None,
    extra: Extra = None,
    sink_logits: Tensor = None,
    lse_includes_sink: bool = True,
    page_table: Tensor = None,
    q_offsets: Tensor = None,
    max_q_len: int | None = None,
    out: Tensor = None,
    lse: Tensor = None,
    max_logits: Tensor = None,
    out_dtype: Any = None,
    workspace: Tensor = None,
    plan: MlaPlan | None = None,
    stream: Any = None,
    batch_invariant: bool = False,
    kernel: str | None = None,
    splits: int | None = None,
) -> tuple[Tensor, Tensor]:
    """Attends from each query token to the cache slots that it lists, and returns `(out, lse)`.

    `q_latent` is `[B, S, H, latent_dim]` or `[T, H, latent_dim]`, and `q_rope` the same, `rope_dim` wide. `indices` has
    the query's leading dimensions, then top-k; an entry that is negative, past `counts` or past the cache is skipped.
    `extra=(cache, indices, counts)` adds keys under the same softmax. `out` is `cache.value_dim` wide.
    docs/sparse_mla.md describes every option.
    """
    arguments = _arguments(
        q_latent, q_rope, cache, indices, scale, counts, extra, sink_logits, lse_includes_sink, page_table, q_offsets,
        max_q_len, lse, max_logits, workspace, batch_invariant, kernel, splits,
    )  # fmt: skip
    may_be_direct = max_logits is None or (type(max_logits) is DIRECT_TYPE and not max_logits.requires_grad)
    return _OPERATOR.run(arguments, _out_width(cache), out, out_dtype, plan, stream, may_be_direct)


def plan_sparse_mla(q_latent: Tensor, q_rope: Tensor, cache: LatentCache, indices: Tensor, **options: Any) -> MlaPlan:
    """Checks the arguments of `sparse_mla` and returns its choice of kernel and its workspace size. Reads no values."""
    options, shared = planned_options(sparse_mla, options)
    return _OPERATOR.plan(_arguments(q_latent, q_rope, cache, indices, **options), _out_width(cache), *shared)


def _out_width(cache: LatentCache) -> int | None:
    return None if cache.value_dim == cache.latent_dim else cache.value_dim


def _arguments(
    q_latent: Tensor, q_rope: Tensor, cache: LatentCache, indices: Tensor, scale: float, counts: Tensor, extra: Extra,
    sink_logits: Tensor, lse_includes_sink: bool, page_table: Tensor, q_offsets: Tensor, max_q_len: int | None,
    lse: Tensor, max_logits: Tensor, workspace: Tensor, batch_invariant: bool, kernel: str | None, splits: int | None,
) -> Arguments:  # fmt: skip
    if not isinstance(cache, LatentCache):
        raise not_a_cache("cache", cache)
    options = (
        scale, lse_includes_sink, batch_invariant, kernel, splits,
        cache._format_code, cache.rope_dim, max_q_len, extra is not None,
    )  # fmt: skip
    tensors = (
        q_latent, q_rope, sink_logits, workspace, lse, q_offsets,
        max_logits, cache.data, cache.rope, cache.scale, indices, counts, page_table,
    )  # fmt: skip
    if extra is None:
        return options, tensors

    if not isinstance(extra, (tuple, list)):
        raise TypeError(f"extra is of type {type(extra).__name__}; it must be a tuple (cache, indices, counts)")
    if len(extra) not in (3, 4):
        raise ValueError(f"extra has {len(extra)} entries; it must be (cache, indices, counts), then any page table")
    cache = extra[0]
    if not isinstance(cache, LatentCache):
        raise not_a_cache("extra.cache", cache)
    extra_table = extra[3] if len(extra) == 4 else None
    return (
        (*options, cache._format_code, cache.rope_dim),
        (*tensors, cache.data, cache.rope, cache.scale, extra[1], extra[2], extra_table),
    )
