"""The paged cache of latent attention."""

from numbers import Integral
from typing import Any, NamedTuple, Self

from latentia._call import DTYPE_OF_FORMAT, Call, dtype_name, open_call
from latentia._frameworks import Tensor
from latentia._options import number_or_tensor

# A cache goes to the compiled library as its format's code with two flags, its rope_dim and these tensors.
CACHE_ARGUMENTS = (None, None, "cache.data", "cache.rope", "cache.scale")
_ROPE_FIRST, _FP16 = 0x100, 0x200


class _CodedFormat(NamedTuple):
    code: int  # its latentia::CacheFormat
    fixed_bytes: int  # what a token takes at any width
    value_bits: int = 0  # and what each of its values adds
    latent_dim: int | None = None  # if it has only one
    page_multiple: int = 1  # a page is padded to a multiple of this many bytes, as engines do or as kernels need


_PLAIN_CODE = 0
_CODED_FORMATS = {
    "fp8_656": _CodedFormat(code=1, fixed_bytes=656, latent_dim=512),
    "fp8_584": _CodedFormat(code=2, fixed_bytes=584, latent_dim=448, page_multiple=576),
    "fp8_640": _CodedFormat(code=3, fixed_bytes=640, latent_dim=512),
    "fp8": _CodedFormat(code=4, fixed_bytes=0, value_bits=8),
    "int8": _CodedFormat(code=5, fixed_bytes=4, value_bits=8, page_multiple=16),
    "int4": _CodedFormat(code=6, fixed_bytes=4, value_bits=4, page_multiple=16),
}
_FORMATS = (*DTYPE_OF_FORMAT, *_CODED_FORMATS)
_SCALE_BLOCKS = (32, 64, 128, 256, 512)
_CODE_RUN = 8


class LatentCache:
    """A view of the caller's memory, `data[pages, page_size, row]`: each row holds latent values, then rotary ones.

    `rope[pages, page_size, rope_dim]` holds the rotary values when they are a tensor of their own. Otherwise
    `rope_dim` says how many of a row's values they are; it is inferred for rows of 576, 512, 320 and 288.
    Slot s is row `s % page_size` of page `s // page_size`.

    The quantised formats take bytes: "fp8", "int8", "int4", "fp8_656", "fp8_584" and "fp8_640". The first and the last
    have a `scale`. The first three decode to `dtype`, bf16 or fp16, which "int8" and "int4" also store their scales in.
    `rope_first` puts a row's rotary values first, as TurboMind does. docs/caches.md gives the bytes of each format.
    """

    __slots__ = (
        "_format_code",
        "_has_block_scales",
        "_out_width",
        "data",
        "dtype",
        "format",
        "latent_dim",
        "page_size",
        "pages",
        "rope",
        "rope_dim",
        "rope_first",
        "scale",
        "value_dim",
    )

    data: Tensor
    rope: Tensor
    scale: Any  # None, a float or a tensor
    format: str
    dtype: str  # of the values that gather gives, such as "bfloat16"
    rope_first: bool
    pages: int
    page_size: int
    latent_dim: int
    rope_dim: int
    value_dim: int  # the width of attention's output

    def __init__(
        self,
        data: Tensor,
        format: str | None = None,
        scale: Any = None,
        rope: Tensor = None,
        *,
        rope_dim: int | None = None,
        rope_first: bool = False,
        dtype: Any = None,
    ) -> None:
        if format is None and getattr(data, "itemsize", 1) == 1 and _is_e4m3(data):
            format = "fp8"
        coded = _coded_format(format)
        if not isinstance(rope_first, bool):
            raise TypeError(f"rope_first is {rope_first!r}; it must be True or False")
        wanted_dtype = None if dtype is None else dtype_name(dtype)
        is_fp16 = wanted_dtype == "float16" and coded is not None
        self._format_code = (_PLAIN_CODE if coded is None else coded.code) + _ROPE_FIRST * rope_first + _FP16 * is_fp16
        self.rope_first = rope_first
        self.data, self.rope = data, rope
        self.scale = number_or_tensor("scale", scale)
        call = open_call("cache.data", data, None)
        described: list[Any] = []  # not by rows_from, which is slow for layers that make a view in each step
        call.library.describe_cache(
            lambda *row: described.extend(row), self._format_code, rope_dim, *self._memory(call)
        )
        name, self.pages, self.page_size, self.latent_dim, self.rope_dim, self.value_dim, has_block_scales = described
        self.format, self._has_block_scales = str(name), bool(has_block_scales)
        if format not in (None, self.format):
            raise ValueError(f"format is {format!r} and data has dtype {dtype_name(data.dtype)}; they must agree")
        self._out_width = None if self.value_dim == self.latent_dim else self.value_dim
        self.dtype = DTYPE_OF_FORMAT.get(self.format, "float16" if is_fp16 else "bfloat16")
        if wanted_dtype not in (None, self.dtype):
            choices = "bfloat16 or float16" if coded is not None and coded.value_bits else self.dtype
            raise ValueError(f"dtype is {wanted_dtype}; for format {self.format} it must be {choices}")

    @classmethod
    def empty(
        cls,
        pages: int,
        page_size: int,
        format: str | None = None,
        *,
        like: Tensor,
        latent_dim: int | None = None,
        rope_dim: int = 64,
        scale: Any = None,
        scale_block: int | None = None,
        rope_first: bool = False,
        dtype: Any = None,
    ) -> Self:
        """An uninitialised cache of the kind of `like`, on its device, and in its dtype unless `format` is given.

        `latent_dim` defaults to the format's own, or to 512. For "fp8_640", `scale_block` allocates a scale for every
        that many latent values, in place of one `scale`. The `dtype` of "fp8", "int8" and "int4" is fp16 if `like` is.
        """
        coded = _coded_format(format)
        own_latent_dim = None if coded is None else coded.latent_dim
        if latent_dim is None:
            latent_dim = own_latent_dim or 512
        _check_size("pages", pages, least=0)
        _check_size("page_size", page_size, least=1)
        _check_size("latent_dim", latent_dim, least=1)
        _check_size("rope_dim", rope_dim, least=0)
        call = open_call("like", like, None)
        if scale_block is not None:
            _check_scale_block(scale_block, format, scale)
            scale = call.empty((pages, page_size, latent_dim // scale_block), "float32")

        if coded is None:
            stored = dtype_name(like.dtype) if format is None else DTYPE_OF_FORMAT[format]
            if stored not in DTYPE_OF_FORMAT.values():
                raise ValueError(f"like has dtype {stored}; without a format it must be bfloat16, float16 or float32")
            data = call.empty((pages, page_size, latent_dim + rope_dim), stored)
        elif own_latent_dim not in (None, latent_dim):
            raise ValueError(f"latent_dim is {latent_dim}; format {format} has {own_latent_dim}")
        elif coded.value_bits and (latent_dim % _CODE_RUN or rope_dim % _CODE_RUN):
            raise ValueError(
                f"latent_dim is {latent_dim} and rope_dim is {rope_dim}; format {format} takes multiples of 8"
            )
        else:
            token_bytes = coded.fixed_bytes + (latent_dim + rope_dim) * coded.value_bits // 8
            data = _empty_pages(call, pages, page_size, token_bytes, coded.page_multiple)
            if dtype is None and coded.value_bits and dtype_name(like.dtype) == "float16":
                dtype = "float16"
        return cls(data, format, scale, rope_dim=rope_dim, rope_first=rope_first, dtype=dtype)

    def append(
        self,
        latent: Tensor,
        rope: Tensor,
        slots: Tensor,
        *,
        cos: Tensor = None,
        sin: Tensor = None,
        positions: Tensor = None,
        interleaved: bool = False,
        stream: Any = None,
    ) -> None:
        """Stores `latent[T, latent_dim]` and `rope[T, rope_dim]` at `slots[T]`. A negative slot is skipped.

        The rows have the cache's dtype, but an FP8 format encodes bf16, fp16 or fp32 ones. With the tables `cos` and
        `sin`, `[positions, pairs]`, it first turns `rope` by the angles of `positions[T]`.
        """
        with open_call("cache.data", self.data, stream) as call:
            cache = self._format_code, self.rope_dim, *self._memory(call, writes=True)
            rows = call.read("latent", latent), call.read("rope", rope)
            rotation = call.read("cos", cos), call.read("sin", sin), call.read("positions", positions), interleaved
            call.library.append(*cache, *rows, call.stream, call.read("slots", slots), *rotation)

    def gather(
        self,
        slots: Tensor = None,
        *,
        page_table: Tensor = None,
        kv_offsets: Tensor = None,
        kv_starts: Tensor = None,
        tokens: int | None = None,
        out: tuple[Tensor, Tensor] | None = None,
        stream: Any = None,
    ) -> tuple[Tensor, Tensor]:
        """Returns `(latent, rope)` rows in the cache's dtype: those at `slots[T]`, or those of whole requests.

        Request b of `page_table` fills the rows from `kv_offsets[b]` up to the next offset, starting at position
        `kv_starts[b]` or 0. There are `tokens` rows, or as many as `out` has. A negative slot, and a row outside every
        request, give zeros.
        """
        requests = {"page_table": page_table, "kv_offsets": kv_offsets, "kv_starts": kv_starts}
        _check_gather(slots, requests, tokens, out)
        latent, rope = (None, None) if out is None else out
        with open_call("cache.data", self.data, stream) as call:
            cache = self._format_code, self.rope_dim, *self._memory(call)
            slots = call.read("slots", slots)
            if tokens is None:  # the library rejects slots of any other shape
                tokens = slots.shape[0] if slots is not None and len(slots.shape) == 1 else 0
            if out is None:
                latent, native_latent = call.result("latent", None, (tokens, self.latent_dim), self.dtype)
                rope, native_rope = call.result("rope", None, (tokens, self.rope_dim), self.dtype)
            else:
                native_latent, native_rope = call.write("latent", latent), call.write("rope", rope)
            indices = [call.read(name, tensor) for name, tensor in requests.items()]
            call.library.gather(*cache, native_latent, native_rope, call.stream, slots, *indices)
        return latent, rope

    def __repr__(self) -> str:
        return (
            f"LatentCache(format={self.format!r}, pages={self.pages}, page_size={self.page_size}, "
            f"latent_dim={self.latent_dim}, rope_dim={self.rope_dim})"
        )

    def _memory(self, call: Call, *, writes: bool = False) -> tuple[Tensor, Tensor, Any]:
        """The converted data, rope and scale."""
        convert = call.write if writes else call.read
        scale = self.scale
        if scale is not None and type(scale) is not float:
            scale = (convert if writes and self._has_block_scales else call.read)("cache.scale", scale)
        return convert("cache.data", self.data), convert("cache.rope", self.rope), scale


def not_a_cache(name: str, given: object) -> TypeError:
    return TypeError(f"{name} is of type {type(given).__name__}; it must be a LatentCache")


def _is_e4m3(data: Tensor) -> bool:
    return dtype_name(getattr(data, "dtype", "")) == "float8_e4m3fn"


def _coded_format(format: str | None) -> _CodedFormat | None:
    if format is None:
        return None
    if not isinstance(format, str) or format not in _FORMATS:
        raise ValueError(f"format is {format!r}; it must be None or one of {', '.join(_FORMATS)}")
    return _CODED_FORMATS.get(format)


def _empty_pages(call: Call, pages: int, page_size: int, token_bytes: int, page_multiple: int) -> Tensor:
    if not call.framework.has_views:
        return call.empty((pages, page_size, token_bytes), "uint8")
    page_bytes = page_size * token_bytes
    padded = call.empty((pages, page_bytes + -page_bytes % page_multiple), "uint8")
    return padded[:, :page_bytes].reshape(pages, page_size, token_bytes)


def _check_gather(slots: Tensor, requests: dict[str, Tensor], tokens: int | None, out: Any) -> None:
    if out is not None and not (isinstance(out, tuple | list) and len(out) == 2):
        raise TypeError(f"out is of type {type(out).__name__}; it must be a pair (latent, rope)")
    if slots is not None:
        for name, value in (*requests.items(), ("tokens", tokens)):
            if value is not None:
                raise ValueError(f"{name} is given with slots, which already say which rows to gather")
    elif requests["page_table"] is None:
        raise TypeError("slots and page_table are both missing; one must say which rows to gather")
    elif (tokens is None) == (out is None):
        raise ValueError("with page_table, either tokens or out must say how many rows the result has, and not both")
    elif tokens is not None:
        _check_size("tokens", tokens, least=0)


def _check_scale_block(scale_block: int, format: str | None, scale: Any) -> None:
    _check_size("scale_block", scale_block, least=1)
    if format != "fp8_640":
        raise ValueError(f"scale_block is {scale_block} and format is {format!r}; only fp8_640 takes it")
    if scale_block not in _SCALE_BLOCKS:
        raise ValueError(f"scale_block is {scale_block}; it must be one of {', '.join(map(str, _SCALE_BLOCKS))}")
    if scale is not None:
        raise ValueError(f"scale_block is {scale_block} and scale is given too; a cache takes one of them")


def _check_size(name: str, size: object, *, least: int) -> None:
    if not isinstance(size, Integral):
        raise TypeError(f"{name} is {size!r}; it must be an integer")
    if int(size) < least:
        raise ValueError(f"{name} is {size}; it must be at least {least}")
