"""The quantised cache formats, byte for byte.

fp8_656  a row is 512 e4m3 codes, 4 fp32 scales and 64 bf16 rotary values
fp8_584  a page is its rows of 448 codes and 64 rotary values, then for each row 7 e8m0 scales and a spare byte
fp8_640  a row is 512 codes and 64 rotary values; the scales are not in the pages
fp8      a row is an e4m3 code for each value, under one scale
int8     a page is its rows of unsigned codes, then for each row a 16-bit scale and zero
int4     the same with two codes in a byte
"""

from __future__ import annotations

from typing import Any, NamedTuple

import ml_dtypes
import numpy as np
from numpy.typing import DTypeLike

from ._attention import Array
from ._tolerance import limits_of

Scale = float | Array | None

_TOKEN_BYTES = {"fp8_656": 656, "fp8_584": 584, "fp8_640": 640}
_CODE_BITS = {"fp8": 8, "int8": 8, "int4": 4}
_NIBBLE_ORDER = [0, 2, 4, 6, 1, 3, 5, 7]  # the values of a run of 8, from the lowest nibble up
_NAN_HALF = 0x7FFF
_LARGEST_CODE = 448
_NAN_CODE = 0x7F
_LEAST_SCALE = 1e-4
_VALUE_OF_CODE = np.arange(256, dtype=np.uint8).view(ml_dtypes.float8_e4m3fn).astype(np.float64)


class Cache(NamedTuple):
    """The arguments of `latentia.LatentCache`. Without a format, `data` holds the values themselves."""

    data: Array  # [pages, page_size, row]
    format: str | None = None
    scale: Scale = None
    rope_dim: int = 64
    rope_first: bool = False
    dtype: DTypeLike = ml_dtypes.bfloat16  # what codes decode to

    def rows(self, slots: Array) -> Array:
        """The exact latent values and then the rotary ones, in float64."""
        if self.format is None:
            values = np.asarray(self.data[np.divmod(slots, self.data.shape[1])], np.float64)
            return np.roll(values, -self.rope_dim, axis=-1) if self.rope_first else values
        parts = decode(
            self.format,
            self.data,
            self.scale,
            slots,
            rope_dim=self.rope_dim,
            rope_first=self.rope_first,
            dtype=self.dtype,
        )
        return np.concatenate(parts, axis=-1)


def rounded_to(query_dtype: np.dtype[Any], cache: Cache) -> DTypeLike:
    """The type to which a kernel may round the keys that it decodes."""
    return query_dtype if query_dtype.itemsize == 2 else cache.dtype


def code_values(codes: Array) -> Array:
    """The float64 values of e4m3 codes, which are float8_e4m3fn or bytes."""
    values: Array = _VALUE_OF_CODE[codes.view(np.uint8)]
    return values


def _fields(format: str, data: Array) -> tuple[Array, Array, Array]:
    """Views of the bytes of the codes, the scales and the rotary values, each `[pages, page_size, bytes]`."""
    pages, page_size, row = data.shape
    if row != _TOKEN_BYTES.get(format):
        raise ValueError(f"format is {format!r} and a row has {row} bytes, but the formats are {_TOKEN_BYTES}")
    data = data.view(np.uint8)
    if format != "fp8_584":
        return data[..., :512], data[..., 512:-128], data[..., -128:]
    rows, scales = np.split(data.reshape(pages, page_size * row), [page_size * 576], axis=1)
    rows, scales = rows.reshape(pages, page_size, 576), scales.reshape(pages, page_size, 8)
    return rows[..., :448], scales[..., :7], rows[..., 448:]


def _integer_fields(data: Array) -> tuple[Array, Array]:
    """Views of the bytes of the codes and of the pairs, each `[pages, page_size, bytes]`."""
    pages, page_size, row = data.shape
    codes, pairs = np.split(data.view(np.uint8).reshape(pages, page_size * row), [page_size * (row - 4)], axis=1)
    return codes.reshape(pages, page_size, row - 4), pairs.reshape(pages, page_size, 4)


def e4m3_codes(values: Array, scale: Array | float) -> Array:
    """The bytes of `values / scale` in fp32. Finite values saturate, and the others become NaN."""
    with np.errstate(over="ignore", invalid="ignore"):
        quotients = (values.astype(np.float32) / np.asarray(scale, np.float32)).clip(-_LARGEST_CODE, _LARGEST_CODE)
        return np.where(np.isfinite(values), quotients.astype(ml_dtypes.float8_e4m3fn).view(np.uint8), _NAN_CODE)


@np.errstate(all="ignore")
def _encode_integers(bits: int, rows: Array, dtype: DTypeLike) -> Array:
    """`rows` is `[pages, page_size, values]`."""
    values, levels = rows.astype(dtype).astype(np.float32), np.float32(2**bits - 1)
    lowest = values.min(axis=-1, keepdims=True) + np.float32(0)
    spread = values.max(axis=-1, keepdims=True) - lowest + np.float32(0)
    pairs = np.concatenate([spread * (1 / levels), lowest], axis=-1).astype(dtype)
    scale = pairs[..., :1].astype(np.float32)
    last = np.where(levels * scale + lowest <= float(limits_of(dtype).max), levels, levels - 1)
    has_codes = np.isfinite(spread) & np.isfinite(1 / scale)
    codes: Array = np.where(has_codes, np.rint(np.minimum((values - lowest) * (1 / scale), last)), 0).astype(np.uint8)
    if bits == 4:
        nibbles = codes.reshape(*codes.shape[:2], -1, 8)[..., _NIBBLE_ORDER]
        codes = (nibbles[..., ::2] | nibbles[..., 1::2] << 4).reshape(*codes.shape[:2], -1)
    data = np.empty((*codes.shape[:2], codes.shape[2] + 4), np.uint8)
    code_bytes, pair_bytes = _integer_fields(data)
    code_bytes[...] = codes
    pair_bytes[...] = np.where(np.isfinite(spread), pairs.view(np.uint16), np.uint16(_NAN_HALF)).view(np.uint8)
    return data


@np.errstate(invalid="ignore")
def _decode_uniform(format: str, data: Array, scale: Scale, places: tuple[Array, Array], dtype: DTypeLike) -> Array:
    if format == "fp8":
        values: Array = code_values(data[places]) * np.asarray(1 if scale is None else scale, np.float32).item()
        return values
    codes, pair_bytes = (np.ascontiguousarray(field[places]) for field in _integer_fields(data))
    if format == "int4":
        nibbles = np.stack([codes & 15, codes >> 4], axis=-1).reshape(*codes.shape[:-1], codes.shape[-1] // 4, 8)
        codes = nibbles[..., np.argsort(_NIBBLE_ORDER)].reshape(*codes.shape[:-1], 2 * codes.shape[-1])
    pairs = pair_bytes.view(dtype).astype(np.float64)
    return np.asarray(codes * pairs[..., :1] + pairs[..., 1:])


def encode(
    format: str,
    latent: Array,
    rope: Array,
    page_size: int,
    *,
    scale: Scale = None,
    scale_block: int | None = None,
    rope_first: bool = False,
    dtype: DTypeLike = ml_dtypes.bfloat16,
) -> Cache:
    """The cache that holds row i of `latent` and `rope` in slot i. The rows must fill whole pages.

    fp8 and fp8_640 take a `scale` for the whole cache, and the second a `scale_block`, which makes scales
    `[pages, page_size, n]`. An infinity or NaN is stored as NaN, and has no part in its group's scale. In int8 and int4
    it makes its whole token NaN.
    """
    if format in _CODE_BITS:
        rows = np.concatenate(
            [part.astype(np.float32) for part in ((rope, latent) if rope_first else (latent, rope))], -1
        )
        rows = rows.reshape(-1, page_size, rows.shape[-1])
        if format == "fp8":
            data = e4m3_codes(rows, np.asarray(1 if scale is None else scale).item())
        else:
            data = _encode_integers(_CODE_BITS[format], rows, dtype)
        return Cache(data, format, scale, rope.shape[-1], rope_first, dtype)

    values = latent.astype(np.float32).reshape(-1, page_size, latent.shape[-1])
    data = np.zeros((len(values), page_size, _TOKEN_BYTES[format]), np.uint8)
    code_bytes, scale_bytes, rope_bytes = _fields(format, data)
    rope_bytes[...] = rope.astype(ml_dtypes.bfloat16, order="C").view(np.uint8).reshape(rope_bytes.shape)

    group = {"fp8_656": 128, "fp8_584": 64}.get(format, scale_block)
    if group is None:
        divisors = np.asarray(1 if scale is None else scale, np.float32)
    else:
        sizes = np.where(np.isfinite(values), np.abs(values), 0)
        groups = sizes.reshape(len(values), page_size, values.shape[-1] // group, group)
        largest = groups.max(axis=-1).astype(np.float64)
        exponents = np.ceil(np.log2(np.maximum(largest / _LARGEST_CODE, _LEAST_SCALE)))
        scales = np.exp2(exponents).astype(np.float32)
        divisors = np.repeat(scales, group, axis=-1)
        if format == "fp8_656":
            scale_bytes[...] = scales.view(np.uint8)
        elif format == "fp8_584":
            scale_bytes[...] = scales.astype(ml_dtypes.float8_e8m0fnu).view(np.uint8)
        else:
            scale = scales
    code_bytes[...] = e4m3_codes(values, divisors)
    return Cache(data, format, scale)


def decode(
    format: str,
    data: Array,
    scale: Scale = None,
    slots: Array | None = None,
    *,
    rope_dim: int = 64,
    rope_first: bool = False,
    dtype: DTypeLike = ml_dtypes.bfloat16,
) -> tuple[Array, Array]:
    """The exact values of `slots`, or of every slot, as float64 `(latent, rope)`. No other slot is read."""
    pages, page_size, _ = data.shape
    places = np.divmod(np.arange(pages * page_size) if slots is None else slots, page_size)
    if format in _CODE_BITS:
        rows = _decode_uniform(format, data, scale, places, dtype)
        first, second = np.split(rows, [rope_dim if rope_first else rows.shape[-1] - rope_dim], axis=-1)
        return (second, first) if rope_first else (first, second)
    codes, scale_bytes, rope_bytes = (np.ascontiguousarray(field[places]) for field in _fields(format, data))
    if format == "fp8_656":
        scales = scale_bytes.view(np.float32)
    elif format == "fp8_584":
        scales = scale_bytes.view(ml_dtypes.float8_e8m0fnu)
    else:
        scales = np.asarray(1 if scale is None else scale, np.float32)
        scales = scales.reshape(1) if scales.size == 1 else scales.reshape(pages, page_size, -1)[places]
    factors = np.repeat(scales.astype(np.float64), codes.shape[-1] // scales.shape[-1], axis=-1)
    return code_values(codes) * factors, rope_bytes.view(ml_dtypes.bfloat16).astype(np.float64)
