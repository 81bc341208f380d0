"""Attention over a context that is spread across the ranks of a `torch.distributed` group.

Every rank passes the same queries and its own share of the keys, and gets the result over all of them. One all-gather
carries each rank's fp32 output and LSE, which every rank merges in rank order. docs/distributed.md has the rules.
"""

import math
from collections.abc import Callable
from functools import partial
from typing import Any, TypeAlias

import latentia as lt
from latentia._cache import not_a_cache
from latentia._call import result_dtype
from latentia.integrations import require

require("torch", ">=2.10", extra="torch")

import torch  # noqa: E402
import torch.distributed as dist  # noqa: E402

__all__ = ["attention", "merge", "mla", "shard", "sparse_mla"]

Group: TypeAlias = "dist.ProcessGroup | None"
Result: TypeAlias = tuple[torch.Tensor, torch.Tensor]

_ALIGNMENT = 4  # fp32 values, so that every rank's rows start on 16 bytes in the gathered buffer
_OF_THE_MERGE = ("sink_logits", "lse_includes_sink", "empty_lse", "out", "lse", "out_dtype")
_NEEDS_POSITIONS = "it depends on positions in the whole context, which a rank's share does not tell"
# Each option that cannot be sharded: the value that turns it off, and why.
_REFUSED: dict[str, tuple[object, str]] = {
    "window": (None, _NEEDS_POSITIONS),
    "sink_tokens": (0, _NEEDS_POSITIONS),
    "align": ("bottom_right", _NEEDS_POSITIONS),
    "alibi_slopes": (None, _NEEDS_POSITIONS),
    "dropout": (0, _NEEDS_POSITIONS),
    "max_logits": (None, "only the output and the LSE are gathered"),
    "stream": (None, "a collective is ordered with the current stream, so use torch.cuda.stream"),
}


def shard(length: int, *, new_tokens: int = 0, group: Group = None) -> slice:
    """This rank's positions in an even cut of `length`. The last rank gets at least the last `new_tokens`."""
    if not 0 <= new_tokens <= length:
        raise ValueError(f"new_tokens is {new_tokens} and length is {length}; it must be from 0 to the length")
    rank, ranks = _place_in(group)
    earlier = length - max(new_tokens, -(-length // ranks))
    if rank == ranks - 1:
        return slice(earlier, length)
    return slice(earlier * rank // (ranks - 1), earlier * (rank + 1) // (ranks - 1))


def mla(
    q_latent: torch.Tensor,
    q_rope: torch.Tensor | None,
    cache: lt.LatentCache,
    page_table: torch.Tensor,
    kv_lengths: torch.Tensor,
    *,
    causal: bool = True,
    newest_rank: int = -1,
    group: Group = None,
    **options: Any,
) -> Result:
    """`latentia.mla` over every rank's keys. `page_table` and `kv_lengths` describe this rank's share.

    With `causal`, the keys of the query tokens themselves are the last ones of `newest_rank`.
    """
    is_masked = _is_newest(newest_rank, group) and causal
    attend = partial(lt.mla, q_latent, q_rope, cache, page_table, kv_lengths, causal=is_masked)
    return _across_ranks(attend, q_latent, _value_dim(cache), group, options)


def sparse_mla(
    q_latent: torch.Tensor,
    q_rope: torch.Tensor | None,
    cache: lt.LatentCache,
    indices: torch.Tensor,
    *,
    group: Group = None,
    **options: Any,
) -> Result:
    """`latentia.sparse_mla` over every rank's keys. `indices` lists the selected keys that this rank holds."""
    attend = partial(lt.sparse_mla, q_latent, q_rope, cache, indices)
    return _across_ranks(attend, q_latent, _value_dim(cache), group, options)


def attention(
    q: torch.Tensor,
    k: torch.Tensor,
    v: torch.Tensor,
    *,
    causal: bool = False,
    newest_rank: int = -1,
    group: Group = None,
    **options: Any,
) -> Result:
    """`latentia.attention` over every rank's keys. `k`, `v` and their lengths are this rank's share.

    With `causal`, the keys of the query tokens themselves are the last ones of `newest_rank`.
    """
    _require_rows("v", v)
    attend = partial(lt.attention, q, k, v, causal=_is_newest(newest_rank, group) and causal)
    return _across_ranks(attend, q, v.shape[-1], group, options)


def merge(part: Result, *, group: Group = None, **options: Any) -> Result:
    """`latentia.merge` of one `(out, lse)` from each rank. Give a sink logit here, or to the part of one rank."""
    out, _ = part
    _require_rows("the part's out", out)
    # Merging one part checks it and widens it to fp32.
    return _across_ranks(partial(lt.merge, [part]), out, out.shape[-1], group, options)


def _across_ranks(
    attend: Callable[..., object], like: torch.Tensor, width: int, group: Group, options: dict[str, Any]
) -> Result:
    """Has `attend` write this rank's part straight into its place among the ranks' messages, and merges them all."""
    _require_rows("the query", like)
    for name, (off, reason) in _REFUSED.items():
        value = options.pop(name, off)
        if value is not off and (off is None or value != off):
            raise NotImplementedError(f"{name} is given to latentia.distributed; {reason}")
    merging = {name: options.pop(name) for name in _OF_THE_MERGE if name in options}
    rows = like.shape[:-1]
    out = _checked_out(merging.pop("out", None), merging.pop("out_dtype", None), like, (*rows, width))
    rank, ranks = _place_in(group)

    values = math.prod(rows) * width
    end = values + math.prod(rows)

    def part_in(message: torch.Tensor) -> Result:
        return message[:values].view(*rows, width), message[values:end].view(rows)

    messages = like.new_empty((ranks, end + -end % _ALIGNMENT), dtype=torch.float32)
    parts = [part_in(message) for message in messages]
    attend(out=parts[rank][0], lse=parts[rank][1], **options)
    dist.all_gather_into_tensor(messages.view(-1), messages[rank], group=group)  # in place
    return lt.merge(parts, out=out, **merging)


def _checked_out(out: Any, out_dtype: Any, like: torch.Tensor, shape: tuple[int, ...]) -> torch.Tensor:
    dtype = getattr(torch, result_dtype(like, out, out_dtype))
    if out is None:
        return like.new_empty(shape, dtype=dtype)
    _require_rows("out", out)
    if (out.shape, out.device) != (shape, like.device) or out.dtype not in (like.dtype, torch.float32):
        raise ValueError(
            f"out is {out.dtype} {list(out.shape)} on {out.device}; "
            f"it must be {like.dtype} or torch.float32 {list(shape)} on {like.device}"
        )
    return out


def _require_rows(name: str, tensor: object) -> None:
    if not isinstance(tensor, torch.Tensor):
        raise TypeError(f"{name} is of type {type(tensor).__name__}; torch.distributed needs a PyTorch tensor")
    if tensor.dim() not in (3, 4):
        raise ValueError(f"{name} has shape {list(tensor.shape)}; it must have 3 or 4 dimensions")


def _value_dim(cache: lt.LatentCache) -> int:
    if not isinstance(cache, lt.LatentCache):
        raise not_a_cache("cache", cache)
    return cache.value_dim


def _place_in(group: Group) -> tuple[int, int]:
    """This process's rank, and the number of ranks."""
    rank = dist.get_rank(group)
    if rank < 0:
        raise ValueError("group does not hold this process; only its members may call")
    return rank, dist.get_world_size(group)


def _is_newest(newest_rank: int, group: Group) -> bool:
    rank, ranks = _place_in(group)
    if not -ranks <= newest_rank < ranks:
        raise ValueError(f"newest_rank is {newest_rank}; in a group of {ranks} it must be from {-ranks} to {ranks - 1}")
    return rank == newest_rank % ranks
