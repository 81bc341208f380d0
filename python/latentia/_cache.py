"""The paged cache of latent attention."""

from numbers import Integral
from typing import Any, Self

from latentia._call import DTYPE_OF_FORMAT, Call, dtype_name
from latentia._frameworks import Tensor
from latentia._native import library, rows_from

_FORMAT_OF_DTYPE = {dtype: format for format, dtype in DTYPE_OF_FORMAT.items()}


class LatentCache:
    """A view of the caller's memory, `data[pages, page_size, row]`: each row holds latent values, then rotary ones.

    `rope[pages, page_size, rope_dim]` holds the rotary values when they are a tensor of their own. Otherwise
    `rope_dim` says how many of a row's values they are; it is inferred for rows of 576, 512, 320 and 288.
    Slot s is row `s % page_size` of page `s // page_size`.
    """

    __slots__ = ("data", "format", "latent_dim", "page_size", "pages", "rope", "rope_dim")

    data: Tensor
    rope: Tensor
    format: str
    pages: int
    page_size: int
    latent_dim: int
    rope_dim: int

    def __init__(
        self,
        data: Tensor,
        format: str | None = None,
        scale: Any = None,
        rope: Tensor = None,
        *,
        rope_dim: int | None = None,
    ) -> None:
        wanted = None if format is None else _dtype_of(format)
        if scale is not None:
            raise ValueError(f"scale is {scale!r}; it must be None, as floating-point formats have no scale")
        call = Call("cache.data", data, None)
        tensors = call.read("cache.data", data), call.read("cache.rope", rope)
        [(dtype, *sizes)] = rows_from(library.describe_cache, *tensors, rope_dim)
        if wanted not in (None, dtype):
            raise ValueError(f"format is {format!r} and data has dtype {dtype}; they must agree")
        self.data, self.rope, self.format = data, rope, _FORMAT_OF_DTYPE[dtype]
        self.pages, self.page_size, self.latent_dim, self.rope_dim = sizes

    @classmethod
    def empty(
        cls,
        pages: int,
        page_size: int,
        format: str | None = None,
        *,
        like: Tensor,
        latent_dim: int = 512,
        rope_dim: int = 64,
    ) -> Self:
        """An uninitialised cache of the kind of `like`, on its device, and in its dtype unless `format` is given."""
        _check_size("pages", pages, least=0)
        _check_size("page_size", page_size, least=1)
        _check_size("latent_dim", latent_dim, least=1)
        _check_size("rope_dim", rope_dim, least=0)
        call = Call("like", like, None)
        dtype = dtype_name(like.dtype) if format is None else _dtype_of(format)
        if dtype not in _FORMAT_OF_DTYPE:
            raise ValueError(f"like has dtype {dtype}; without a format it must be bfloat16, float16 or float32")
        return cls(call.empty((pages, page_size, latent_dim + rope_dim), dtype), rope_dim=rope_dim)

    def append(self, latent: Tensor, rope: Tensor, slots: Tensor, *, stream: Any = None) -> None:
        """Stores `latent[T, latent_dim]` and `rope[T, rope_dim]` at `slots[T]`. A negative slot is skipped."""
        with Call("cache.data", self.data, stream) as call:
            cache = call.write("cache.data", self.data), call.write("cache.rope", self.rope), self.rope_dim
            rows = call.read("latent", latent), call.read("rope", rope)
            library.append(*cache, *rows, call.read("slots", slots), call.stream)

    def gather(self, slots: Tensor, *, stream: Any = None) -> tuple[Tensor, Tensor]:
        """Returns the `(latent, rope)` rows at `slots[T]`. A negative slot gives zeros."""
        with Call("cache.data", self.data, stream) as call:
            cache = call.read("cache.data", self.data), call.read("cache.rope", self.rope), self.rope_dim
            slots = call.read("slots", slots)
            # The library rejects slots of any other shape.
            tokens = slots.shape[0] if slots is not None and len(slots.shape) == 1 else 0
            dtype = DTYPE_OF_FORMAT[self.format]
            latent, native_latent = call.result("latent", None, (tokens, self.latent_dim), dtype)
            rope, native_rope = call.result("rope", None, (tokens, self.rope_dim), dtype)
            library.gather(*cache, native_latent, native_rope, slots, call.stream)
        return latent, rope

    def __repr__(self) -> str:
        return (
            f"LatentCache(format={self.format!r}, pages={self.pages}, page_size={self.page_size}, "
            f"latent_dim={self.latent_dim}, rope_dim={self.rope_dim})"
        )


def _dtype_of(format: str) -> str:
    if not isinstance(format, str) or format not in DTYPE_OF_FORMAT:
        raise ValueError(f"format is {format!r}; it must be None or one of {', '.join(DTYPE_OF_FORMAT)}")
    return DTYPE_OF_FORMAT[format]


def _check_size(name: str, size: object, *, least: int) -> None:
    if not isinstance(size, Integral):
        raise TypeError(f"{name} is {size!r}; it must be an integer")
    if int(size) < least:
        raise ValueError(f"{name} is {size}; it must be at least {least}")
