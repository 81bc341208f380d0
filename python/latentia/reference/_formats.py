"""The FP8 cache formats, byte for byte.

fp8_656  a row is 512 e4m3 codes, 4 fp32 scales and 64 bf16 rotary values
fp8_584  a page is its rows of 448 codes and 64 rotary values, then for each row 7 e8m0 scales and a spare byte
fp8_640  a row is 512 codes and 64 rotary values; the scales are not in the pages
"""

from __future__ import annotations

from typing import NamedTuple

import ml_dtypes
import numpy as np

from ._attention import Array

Scale = float | Array | None

_TOKEN_BYTES = {"fp8_656": 656, "fp8_584": 584, "fp8_640": 640}
_LARGEST_CODE = 448
_NAN_CODE = 0x7F
_LEAST_SCALE = 1e-4
_VALUE_OF_CODE = np.arange(256, dtype=np.uint8).view(ml_dtypes.float8_e4m3fn).astype(np.float64)


class Cache(NamedTuple):
    """The first arguments of `latentia.LatentCache`. Without a format, a row is latent values and then rotary ones."""

    data: Array  # [pages, page_size, row]
    format: str | None = None
    scale: Scale = None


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


def encode(
    format: str, latent: Array, rope: Array, page_size: int, *, scale: Scale = None, scale_block: int | None = None
) -> Cache:
    """The cache that holds row i of `latent` and `rope` in slot i. The rows must fill whole pages.

    Only fp8_640 takes a `scale` for the whole cache, or a `scale_block`, which makes scales `[pages, page_size, n]`.
    An infinity or NaN is stored as NaN, and has no part in its group's scale.
    """
    values = latent.astype(np.float32).reshape(-1, page_size, latent.shape[-1])
    is_finite = np.isfinite(values)
    values[~is_finite] = 0
    data = np.zeros((len(values), page_size, _TOKEN_BYTES[format]), np.uint8)
    code_bytes, scale_bytes, rope_bytes = _fields(format, data)
    rope_bytes[...] = rope.astype(ml_dtypes.bfloat16, order="C").view(np.uint8).reshape(rope_bytes.shape)

    group = {"fp8_656": 128, "fp8_584": 64}.get(format, scale_block)
    if group is None:
        divisors = np.asarray(1 if scale is None else scale, np.float32)
    else:
        largest = np.abs(values).reshape(len(values), page_size, -1, group).max(axis=-1).astype(np.float64)
        exponents = np.ceil(np.log2(np.maximum(largest / _LARGEST_CODE, _LEAST_SCALE)))
        scales = np.exp2(exponents).astype(np.float32)
        divisors = np.repeat(scales, group, axis=-1)
        if format == "fp8_656":
            scale_bytes[...] = scales.view(np.uint8)
        elif format == "fp8_584":
            scale_bytes[...] = scales.astype(ml_dtypes.float8_e8m0fnu).view(np.uint8)
        else:
            scale = scales
    quotients = np.clip(values / divisors, -_LARGEST_CODE, _LARGEST_CODE)
    code_bytes[...] = np.where(is_finite, quotients.astype(ml_dtypes.float8_e4m3fn).view(np.uint8), _NAN_CODE)
    return Cache(data, format, scale)


def decode(format: str, data: Array, scale: Scale = None, slots: Array | None = None) -> tuple[Array, Array]:
    """The exact values of `slots`, or of every slot, as float64 `(latent, rope)`. No other slot is read."""
    pages, page_size, _ = data.shape
    places = np.divmod(np.arange(pages * page_size) if slots is None else slots, page_size)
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
