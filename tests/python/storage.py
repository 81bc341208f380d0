"""The ways in which a cache can hold keys. This lays out bytes apart from the reference, so each checks the other."""

import dataclasses

import ml_dtypes
import numpy as np
import pytest
from memory import BF16, FP16, FP32, assert_same_bits

import latentia as lt
from latentia import reference

E4M3 = np.dtype(ml_dtypes.float8_e4m3fn)
EVERY_CODE = np.arange(256, dtype=np.uint8).view(E4M3).astype(FP32)
NAN_WORD = 0xFFFFFFFF  # NaN as a code, a scale and a 16-bit value
PAGE_END_BYTES = {"fp8_584": 8, "int8": 4, "int4": 4}  # of each token


@dataclasses.dataclass
class Keys:
    """A latent value is its code times its group's scale. Each field is rounded to its type when it is stored."""

    codes: np.ndarray  # [keys, latent_dim]
    scales: np.ndarray  # [keys, groups], or anything that broadcasts to it
    rope: np.ndarray  # [keys, rope_dim]


@dataclasses.dataclass(frozen=True, repr=False)
class Storage:
    name: str
    format: str | None = None  # None for rows of `dtype`
    dtype: np.dtype = BF16  # of the queries too
    widths: tuple = (512, 64)
    groups: int = 4
    scale: str | None = None  # how fp8 or fp8_640 is given one: "number", "tensor" or "blocks"
    powers_of_two: bool = True  # scales are rounded to them
    page_size: int = 64
    padded: bool = False
    rope_first: bool = False

    def __repr__(self):
        return self.name

    def but(self, suffix="", **changes):
        return dataclasses.replace(self, name=self.name + suffix, **changes)

    @property
    def has_one_scale(self):
        return self.format == "fp8_640" and self.scale != "blocks"

    @property
    def unit(self):
        """The scale of a probe's keys. Its product with any code is exact in 16 bits."""
        return 0.25 if self.powers_of_two else 0.75

    @property
    def has_integers(self):
        return self.format in ("int8", "int4")

    @property
    def is_uniform(self):
        return self.has_integers or self.format == "fp8"

    def encode(self, rows, page_size):
        """The reference's encoding of rows that are latent values and then rotary ones."""
        latent, rope = np.split(rows, [self.widths[0]], axis=-1)
        if self.format is None:
            data = np.concatenate([rope, latent] if self.rope_first else [latent, rope], axis=-1).astype(self.dtype)
            return reference.Cache(
                data.reshape(-1, page_size, rows.shape[-1]), None, None, self.widths[1], self.rope_first, self.dtype
            )
        scale = {"number": 0.3, "tensor": np.array([1.7], FP32)}.get(self.scale)
        block = 512 // self.groups if self.scale == "blocks" else None
        layout = {"rope_first": self.rope_first, "dtype": self.dtype}
        return reference.encode(self.format, latent, rope, page_size, scale=scale, scale_block=block, **layout)

    def scatter(self, rows, slots, pages, page_size, garbage=NAN_WORD):
        """A `reference.Cache` with the encoded rows at `slots`, and the 32-bit word `garbage` everywhere else."""
        tokens = self.encode(rows, 1)

        def pool(values):
            return _pool(values[:, 0], values.dtype, slots, pages, page_size, garbage)

        apart = PAGE_END_BYTES.get(self.format, 0)
        parts = [pool(part).reshape(pages, -1) for part in np.split(tokens.data, [-apart] if apart else [], axis=-1)]
        data = np.concatenate(parts, axis=1).reshape(pages, page_size, -1).view(tokens.data.dtype)
        return tokens._replace(
            data=data, scale=pool(tokens.scale).view(FP32) if self.scale == "blocks" else tokens.scale
        )

    def cache(self, keys, slots, pages, garbage=NAN_WORD):
        """A `reference.Cache` with the keys at `slots`, and the 32-bit word `garbage` everywhere else."""
        scales = np.broadcast_to(keys.scales, (len(slots), self.groups)).astype(FP32, order="C")
        if self.powers_of_two:
            with np.errstate(divide="ignore"):
                scales = np.copysign(np.exp2(np.round(np.log2(np.abs(scales, dtype=np.float64)))), scales).astype(FP32)

        def pool(rows, dtype):
            return _pool(rows, dtype, slots, pages, self.page_size, garbage)

        latent = keys.codes
        if self.is_uniform or (self.format in (None, "fp8_640") and self.scale is None):
            latent = latent * scales.repeat(self.widths[0] // self.groups, axis=1)
        if self.is_uniform:
            return self.scatter(np.concatenate([latent, keys.rope], axis=1), slots, pages, self.page_size, garbage)
        if self.format is None:
            return reference.Cache(pool(np.concatenate([latent, keys.rope], axis=1), self.dtype).view(self.dtype))

        codes, rope = pool(latent, E4M3), pool(keys.rope, BF16)
        if self.format == "fp8_656":
            return reference.Cache(np.concatenate([codes, pool(scales, FP32), rope], axis=-1), self.format)
        rows = np.concatenate([codes, rope], axis=-1)
        if self.format == "fp8_584":
            spare_byte = np.full((len(slots), 1), np.nan, FP32)
            ends = pool(np.concatenate([scales, spare_byte], axis=1), ml_dtypes.float8_e8m0fnu)
            data = np.concatenate([rows.reshape(pages, -1), ends.reshape(pages, -1)], axis=1)
            return reference.Cache(data.reshape(pages, self.page_size, 584), self.format)
        if self.scale == "blocks":
            return reference.Cache(rows, self.format, pool(scales, FP32).view(FP32))
        return reference.Cache(rows, self.format, {"number": float(scales[0, 0]), "tensor": scales[0]}.get(self.scale))


def _pool(rows, dtype, slots, pages, page_size, garbage):
    width = rows.shape[1] * np.dtype(dtype).itemsize
    size = pages * page_size * width
    filled = np.full(-(-size // 4), garbage, np.uint32).view(np.uint8)[:size].reshape(-1, width)
    filled[slots] = rows.astype(dtype, order="C").view(np.uint8)
    return filled.reshape(pages, page_size, width)


def place_fp8(memory, cache, padded=False, shift=0):
    """The `lt.LatentCache` of a `reference.Cache`. Padded pages that end in scales are as `empty` pads them."""
    _, page_size, row = cache.data.shape
    layout = "packed"
    if padded and cache.format in PAGE_END_BYTES:
        multiple = 576 if cache.format == "fp8_584" else 16
        layout = (-(-page_size * row // multiple) * multiple, row, 1)
    elif padded:
        layout = (page_size * (row + 16) + 48, row + 16, 1)
    scale = cache.scale
    if isinstance(scale, np.ndarray):
        scale = memory.put(scale, "padded" if padded else "packed")
    return lt.LatentCache(
        memory.put(cache.data, layout, shift),
        cache.format,
        scale,
        rope_dim=cache.rope_dim,
        rope_first=cache.rope_first,
        dtype=cache.dtype,
    )


def assert_holds(memory, cache, expected):
    """Every byte of an `lt.LatentCache`, and of its tensor of scales, is that of a `reference.Cache`."""
    assert_same_bits([memory.get(cache.data)], [expected.data])
    if isinstance(expected.scale, np.ndarray):
        assert_same_bits([memory.get(cache.scale)], [expected.scale])


PLAIN_BF16 = Storage("bf16", powers_of_two=False)
PLAIN_FP16 = Storage("fp16", dtype=FP16, powers_of_two=False, page_size=16)
FP8_656 = Storage("fp8_656", "fp8_656")
FP8_656_ANY = FP8_656.but("_any_scale", powers_of_two=False, page_size=5, padded=True)
FP8_584 = Storage("fp8_584", "fp8_584", widths=(448, 64), groups=7, page_size=53)
FP8_640 = Storage("fp8_640", "fp8_640", groups=1)
FP8_640_NUMBER = FP8_640.but("_number", scale="number", powers_of_two=False)
FP8_640_TENSOR = FP8_640.but("_tensor", scale="tensor", powers_of_two=False, page_size=1)
FP8_640_BLOCKS = FP8_640.but("_blocks", scale="blocks", groups=16, page_size=16)

# One of each kind, and then every way to lay each out.
FP8_FORMATS = [FP8_656, FP8_656_ANY, FP8_584, FP8_640_TENSOR, FP8_640_BLOCKS]
FORMATS = [PLAIN_BF16, PLAIN_FP16, *FP8_FORMATS]
FP8_VARIANTS = [
    FP8_656,
    FP8_656_ANY,
    *(
        FP8_584.but(f"_pages_of_{page_size}{'_padded' * padded}", page_size=page_size, padded=padded)
        for page_size in (2, 53, 64, 256)
        for padded in (False, True)
    ),
    FP8_640,
    FP8_640_NUMBER,
    FP8_640_TENSOR,
    *(FP8_640_BLOCKS.but(f"_of_{512 // groups}", groups=groups) for groups in (1, 2, 4, 8, 16)),
    FP8_640_BLOCKS.but("_any_scale", groups=8, powers_of_two=False, padded=True),
]
VARIANTS = [PLAIN_BF16, PLAIN_FP16, *FP8_VARIANTS]

# These choose their own codes and scales, so `Storage.cache` keeps only the values of its keys.
FP8 = Storage("fp8", "fp8", scale="number")
INT8 = Storage("int8", "int8", padded=True)
INT4 = Storage("int4", "int4", padded=True)
UNIFORM_FORMATS = [FP8, INT8, INT4]
UNIFORM_VARIANTS = [
    FP8.but("_unit_fp16", scale=None, dtype=FP16, page_size=1),
    FP8.but("_tensor_rope_first", scale="tensor", rope_first=True, page_size=5, padded=True),
    FP8.but("_256_32", widths=(256, 32)),
    INT8.but("_fp16_rope_first", dtype=FP16, rope_first=True, page_size=53),
    INT8.but("_no_rope", widths=(512, 0), page_size=16),
    INT4.but("_fp16_rope_first", dtype=FP16, rope_first=True, page_size=1),
    INT4.but("_256_64", widths=(256, 64), page_size=16),
]
# A GPU's attention kernels take none of these widths.
NARROW_VARIANTS = [storage.but("_40_8", widths=(40, 8), rope_first=True, page_size=3) for storage in UNIFORM_FORMATS]
ROPE_FIRST_BF16 = PLAIN_BF16.but("_rope_first", rope_first=True)


def each(storages):
    return pytest.mark.parametrize("storage", storages, ids=str)
