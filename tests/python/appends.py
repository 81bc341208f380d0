"""Arguments of `lt.append_kv`, and a check of every byte of both caches against the reference."""

import ml_dtypes
import numpy as np
from memory import BF16, FP32, assert_same_bits

import latentia as lt
from latentia import reference

E4M3 = np.dtype(ml_dtypes.float8_e4m3fn)
FORMS = ["slots", "packed_slots", "contiguous", "packed_contiguous", "paged", "packed_paged"]
POSITIONS = 48  # of a request, and of the rotary tables
LENGTHS = (POSITIONS, 0, 17, 2)  # a full request, padding, a page's edge, and fewer than the new tokens


def rope_tables(pairs, dtype=FP32, positions=POSITIONS):
    angles = np.arange(positions)[:, None] * 10_000.0 ** (-np.arange(pairs) / pairs)
    return {"cos": np.cos(angles).astype(dtype), "sin": np.sin(angles).astype(dtype)}


def random_append(
    form="paged", *, heads=3, widths=(64, 64), dtype=BF16, cache_dtype=None, page_size=16, pairs=0, table_dtype=FP32,
    **options,
):  # fmt: skip
    """Four requests with three new tokens each. Packed, they have 5, 0, 3 and 2, between two tokens of padding."""
    rng = np.random.default_rng(0)
    batch, entries = len(LENGTHS), -(-POSITIONS // page_size)
    tokens = (12,) if form.startswith("packed") else (batch, 3)
    pages = (batch, POSITIONS) if form.endswith("contiguous") else (batch * entries + 1, page_size)
    arguments = {}
    for name, width in zip("kv", widths, strict=True):
        arguments[name] = (4 * rng.standard_normal((*tokens, heads, width))).astype(dtype)
        stored = np.dtype(dtype if cache_dtype is None else cache_dtype)
        arguments[f"{name}_cache"] = rng.integers(0, 256, (*pages, heads, width * stored.itemsize), np.uint8).view(
            stored
        )

    if form.endswith("slots"):
        last = pages[0] * page_size - 1
        slots = np.array([5, -1, 70, -1, last, 0, 15, 16, -(2**31), 33, 34, 9])
        arguments["slots"] = slots.reshape(tokens)
        if pairs:
            positions = np.where(slots < 0, -7, rng.permutation(POSITIONS)[:12])  # those of padding are never used
            arguments["positions"] = positions.reshape(tokens)
    else:
        arguments["kv_lengths"] = np.array(LENGTHS)
        if form.startswith("packed"):
            arguments["q_offsets"] = np.array([1, 6, 6, 9, 11])
        if form.endswith("paged"):
            table = rng.permutation(pages[0])[: batch * entries].reshape(batch, entries)
            lengths, ends = np.array(LENGTHS)[:, None], (np.arange(entries) + 1) * page_size
            arguments["page_table"] = np.where((ends - page_size < lengths) & (ends > lengths - 5), table, -1)
    return arguments | (rope_tables(pairs, table_dtype) if pairs else {}) | options


class Append:
    """The arguments in a memory. `layouts` and `shifts` say how some of them lie there, by name."""

    def __init__(self, memory, arguments, *, index_dtype=np.int32, layouts=None, shifts=None):
        self.memory, self.given = memory, arguments
        self.expected = arguments["k_cache"].copy(), arguments["v_cache"].copy()
        self.placed = dict(arguments)
        for name, value in arguments.items():
            if isinstance(value, np.ndarray):
                values = value.astype(index_dtype) if value.dtype.kind == "i" else value
                self.placed[name] = memory.put(values, (layouts or {}).get(name, "packed"), (shifts or {}).get(name, 0))

    def launch(self, **changes):
        lt.append_kv(**self.placed | changes)

    def expect(self, **changes):
        """Applies the reference to the expected caches."""
        k_cache, v_cache = self.expected
        reference.append_kv(**self.given | changes | {"k_cache": k_cache, "v_cache": v_cache})

    def caches(self):
        return self.memory.get_all([self.placed["k_cache"], self.placed["v_cache"]])

    def assert_as_expected(self):
        assert_same_bits(self.caches(), self.expected)

    def assert_nothing_written(self):
        assert_same_bits(self.caches(), [self.given["k_cache"], self.given["v_cache"]])

    def check(self, **changes):
        self.launch(**changes)
        self.expect()
        assert self.expected[0].tobytes() != self.given["k_cache"].tobytes(), "the case writes nothing"
        self.assert_as_expected()
