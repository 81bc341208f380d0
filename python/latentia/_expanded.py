"""Keys and values for each head, of some positions of a latent cache, and the choice of how many."""

import math
from dataclasses import dataclass
from numbers import Integral
from typing import Any, Self

from latentia._cache import LatentCache, _check_size, not_a_cache
from latentia._call import Call, dtype_name, open_call
from latentia._frameworks import Tensor, framework_of
from latentia._native import library, rows_from

# An expanded cache goes to the compiled library as these tensors, its span and its length.
EXPANDED_ARGUMENTS = ("expanded.k", "expanded.v", "expanded.held", "expanded.group_offsets")
_SPANS = ("prefix", "newest")
_TILE = 128  # a capacity of whole tiles lets a GPU load each tile of a ring at once


class ExpandedCache:
    """A view of `k[groups, capacity, H, key_dim + rope_dim]` and `v[groups, capacity, H, value_dim]`.

    With `span="prefix"`, a group is a run of requests that share their first positions: the whole batch, or those that
    `group_offsets[groups + 1]` gives. With `"newest"`, it is one request, with position p in row `p % capacity`.
    `held`, int32 `[groups, 2]`, has the first position held and the one after the last. A call reads at most `length`
    positions of a group. `of_prefix` and `of_newest` allocate and fill one.
    """

    __slots__ = ("group_offsets", "held", "k", "length", "span", "v")

    def __init__(
        self, k: Tensor, v: Tensor, held: Tensor, *, span: str, length: int, group_offsets: Tensor = None
    ) -> None:
        if span not in _SPANS:
            raise ValueError(f"span is {span!r}; it must be 'prefix' or 'newest'")
        _check_size("length", length, least=0)
        self.k, self.v, self.held, self.group_offsets = k, v, held, group_offsets
        self.span, self.length = span, int(length)

    @classmethod
    def of_prefix(
        cls,
        cache: LatentCache,
        pages: Tensor,
        length: int,
        w_k: Tensor,
        w_v: Tensor,
        *,
        group_offsets: Tensor = None,
        lengths: Tensor = None,
        capacity: int | None = None,
        stream: Any = None,
    ) -> Self:
        """Expands the first `length` positions in `pages[n]`, which the whole batch shares.

        For several groups, `pages` is `[groups, n]`, and `lengths[groups]` may make some prefixes shorter.
        """
        shape = _shape_of("pages", pages)
        groups = shape[0] if len(shape) == 2 else 1
        made = cls._allocated("prefix", cache, groups, length, capacity, w_k, w_v, stream)
        made.group_offsets = group_offsets
        if lengths is None:
            made.extend(cache, pages, length, w_k, w_v, tokens=max(length, 1), restart=True, stream=stream)
        else:
            made.extend(cache, pages, lengths, w_k, w_v, tokens=max(made.capacity, 1), restart=True, stream=stream)
        return made

    @classmethod
    def of_newest(
        cls,
        cache: LatentCache,
        page_table: Tensor,
        kv_lengths: Tensor,
        length: int,
        w_k: Tensor,
        w_v: Tensor,
        *,
        capacity: int | None = None,
        stream: Any = None,
    ) -> Self:
        """Expands the last `length` positions of each request. `extend` then keeps up with them."""
        made = cls._allocated(
            "newest", cache, _shape_of("page_table", page_table)[0], length, capacity, w_k, w_v, stream
        )
        made.extend(cache, page_table, kv_lengths, w_k, w_v, tokens=max(made.capacity, 1), restart=True, stream=stream)
        return made

    def extend(
        self,
        cache: LatentCache,
        page_table: Tensor,
        lengths: Tensor | int,
        w_k: Tensor,
        w_v: Tensor,
        *,
        tokens: int,
        restart: bool = False,
        stream: Any = None,
    ) -> None:
        """Expands the last `tokens` of each group's `lengths` positions, in place.

        Older positions stay if they adjoin these, unless `restart` is set. A prefix stops at the capacity.
        """
        if not isinstance(cache, LatentCache):
            raise not_a_cache("cache", cache)
        with open_call("cache.data", cache.data, stream) as call:
            written = [
                call.write(name, part)
                for name, part in zip(EXPANDED_ARGUMENTS, (self.k, self.v, self.held), strict=False)
            ]
            call.library.expand(
                *written, call.read("expanded.group_offsets", self.group_offsets), self.span == "newest", self.length,
                cache._format_code, cache.rope_dim, *cache._memory(call), call.read("w_k", w_k), call.read("w_v", w_v),
                call.read("page_table", page_table),
                int(lengths) if isinstance(lengths, Integral) else call.read("lengths", lengths),
                tokens, restart, call.stream,
            )  # fmt: skip

    @property
    def capacity(self) -> int:
        return int(self.k.shape[1])

    @property
    def nbytes(self) -> int:
        value_bytes = 4 if dtype_name(self.k.dtype) == "float32" else 2
        return int(math.prod(self.k.shape) + math.prod(self.v.shape)) * value_bytes

    def __repr__(self) -> str:
        return (
            f"ExpandedCache(span={self.span!r}, groups={self.k.shape[0]}, length={self.length}, "
            f"capacity={self.capacity})"
        )

    def _arguments(self) -> tuple[Any, ...]:
        return self.k, self.v, self.held, self.group_offsets, self.span == "newest", self.length

    @classmethod
    def _allocated(
        cls, span: str, cache: LatentCache, groups: int, length: int, capacity: int | None, w_k: Tensor, w_v: Tensor,
        stream: Any,
    ) -> Self:  # fmt: skip
        if not isinstance(cache, LatentCache):
            raise not_a_cache("cache", cache)
        _check_size("length", length, least=0)
        if capacity is None:
            capacity = length + -length % _TILE
        _check_size("capacity", capacity, least=length)
        widths = width_of("w_k", w_k) + cache.rope_dim, width_of("w_v", w_v)
        with open_call("w_k", w_k, stream) as call:
            # Each head's rows lie together, as the kernels read them.
            k, v = (call.empty((groups, w_k.shape[0], capacity, width), dtype_name(w_k.dtype)) for width in widths)
            if not call.framework.has_views:
                raise TypeError(
                    f"w_k is of type {type(w_k).__name__}; an ExpandedCache needs tensors that can be written"
                )
            return cls(k.swapaxes(1, 2), v.swapaxes(1, 2), call.empty((groups, 2), "int32"), span=span, length=length)


@dataclass(frozen=True, slots=True)
class ExpansionPlan:
    """How much to expand. The times are a cost model's, for one call."""

    length: int  # for `of_prefix` or `of_newest`; 0 if expanding does not pay
    shared_prefix: int  # for `dual_path_mla`
    nbytes: int
    estimated_us: float
    latent_us: float  # with nothing expanded or shared


def plan_expansion(
    cache: LatentCache,
    w_k: Tensor,
    w_v: Tensor,
    *,
    batch: int,
    context: int,
    q_len: int = 1,
    prefix: int = 0,
    groups: int = 1,
    budget_bytes: int | None = None,
) -> ExpansionPlan:
    """Chooses the fastest division, on the weights' device, whose expanded cache fits `budget_bytes`.

    `context` is a typical entry of `kv_lengths`. Each of `groups` shares the first `prefix` of those positions; with no
    prefix, each request's newest positions are considered.
    """
    if not isinstance(cache, LatentCache):
        raise not_a_cache("cache", cache)
    call = Call("w_k", w_k, None)
    [(length, shared_prefix, nbytes, estimated_ns, latent_ns)] = rows_from(
        library.plan_expansion, cache._format_code, cache.rope_dim, *cache._memory(call), call.read("w_k", w_k),
        call.read("w_v", w_v), batch, q_len, context, prefix, groups, budget_bytes,
    )  # fmt: skip
    return ExpansionPlan(length, shared_prefix, nbytes, estimated_ns / 1000, latent_ns / 1000)


def width_of(name: str, weights: Tensor) -> int:
    shape = _shape_of(name, weights)
    if len(shape) != 3:
        raise ValueError(f"{name} has shape {list(shape)}; it must be [heads, latent_dim, width]")
    return shape[2]


def _shape_of(name: str, tensor: Tensor) -> tuple[int, ...]:
    if not hasattr(tensor, "shape"):
        tensor = framework_of(name, tensor).export(name, tensor, None)
    return tuple(tensor.shape) or (0,)
