"""`append` with a rotation, `gather` of whole requests, and copies large enough for a GPU to divide differently."""

import numpy as np
import pytest
from memory import BF16, FP16, FP32, assert_same_bits
from pools import Fp8Pool
from storage import (
    FP8,
    FP8_584,
    FP8_640_BLOCKS,
    FP8_640_NUMBER,
    FP8_656,
    INT4,
    INT8,
    NARROW_VARIANTS,
    PLAIN_FP16,
    ROPE_FIRST_BF16,
    each,
)

FORMATS = [ROPE_FIRST_BF16, PLAIN_FP16, FP8, INT8, INT4.but("_fp16", dtype=FP16), FP8_656, FP8_584, FP8_640_BLOCKS]


def tables(pairs, tokens, dtype=FP32, interleaved=False):
    angles = np.arange(100)[:, None] * 1e4 ** -np.linspace(0, 1, pairs)
    positions = np.random.default_rng(0).integers(100, size=tokens)
    return {
        "cos": np.cos(angles).astype(dtype),
        "sin": np.sin(angles).astype(dtype),
        "positions": positions,
        "interleaved": interleaved,
    }


@pytest.mark.sanitizer
@each(FORMATS)
@pytest.mark.parametrize(
    ("pairs", "dtype", "interleaved"),
    [(32, FP32, False), (32, BF16, True), (16, FP16, False), (3, FP32, True), (5, FP32, False)],
    ids=str,
)
def test_append_turns_the_rotary_values(memory, storage, pairs, dtype, interleaved):
    pool = Fp8Pool(memory, storage)
    pool.append([5, -1, 70, 0, len(pool.rows) - 1], **tables(pairs, 5, dtype, interleaved))
    pool.assert_as_expected()


@each([FP8, FP8_656])
def test_fp32_rows_are_turned_too(memory, storage):
    pool = Fp8Pool(memory, storage, FP32)
    pool.append([5, 70], **tables(32, 2))
    pool.assert_as_expected()


@each([PLAIN_FP16, INT8, FP8_656])
def test_position_outside_the_tables_raises_or_gives_nan(memory, storage):
    pool = Fp8Pool(memory, storage)
    rotation = {name: memory.put(value) for name, value in tables(32, 2).items() if name != "interleaved"}
    rotation["positions"][0] = 100
    rows = [memory.put(part) for part in pool.split(pool.rows[:2])]
    pool.cache.append(*rows, memory.put(np.array([-1, -1])), **rotation)  # the position of padding means nothing
    if memory.checks_values:
        with pytest.raises(ValueError, match=r"positions\[0\] is 100"):
            pool.cache.append(*rows, memory.put(np.array([3, -1])), **rotation)
        pool.assert_as_expected()
    else:
        pool.cache.append(*rows, memory.put(np.array([3, -1])), **rotation)
        assert np.isnan(pool.gather([3])[0, 512:].astype(FP32)).all()


@pytest.mark.parametrize(
    ("name", "value"),
    [("positions", None), ("positions", np.arange(3)), ("sin", None), ("cos", np.ones((100, 33), FP32))],
    ids=lambda value: str(np.shape(value) or value),
)
def test_bad_rotation_is_named(memory, name, value):
    pool = Fp8Pool(memory, INT8)
    rotation = {
        key: memory.put(table) for key, table in (tables(32, 2) | {name: value}).items() if key != "interleaved"
    }
    with pytest.raises(ValueError, match=f"^{name} "):
        pool.cache.append(*map(memory.put, pool.split(pool.rows[:2])), memory.put(np.arange(2)), **rotation)
    pool.assert_as_expected()


@each([*FORMATS, FP8_640_NUMBER, FP8_640_BLOCKS.but("_of_512", groups=1), NARROW_VARIANTS[2].but(rope_first=False)])
@pytest.mark.parametrize("interleaved", [False, True], ids=["halves", "interleaved"])
def test_large_copy_with_padding_among_its_tokens(gpu_memory, storage, interleaved):
    pool = Fp8Pool(gpu_memory, storage, slots=4400)
    slots = np.random.default_rng(0).permutation(len(pool.rows))[:4399]
    slots[::7] = -1
    pool.append(slots, **tables(storage.widths[1] // 2, len(slots), interleaved=interleaved))
    pool.assert_as_expected()
    expected = pool.gathered_rows()[slots]
    expected[slots < 0] = 0
    assert_same_bits([pool.gather(slots)], [expected])


@each([FP8, FP8_584])
@pytest.mark.parametrize("dtype", [FP16, FP32], ids=str)
def test_large_append_of_rows_that_are_not_bf16(gpu_memory, storage, dtype):
    pool = Fp8Pool(gpu_memory, storage, dtype, slots=4100)
    pool.append(np.arange(4099), **tables(16, 4099, FP16))
    pool.assert_as_expected()


class Requests:
    """Three requests, of which the second is empty, after two rows of padding and before three more."""

    def __init__(self, memory, storage, index_dtype=np.int32):
        self.memory, self.pool = memory, Fp8Pool(memory, storage.but(page_size=8))
        table = np.array([[-1, 7, 2, 9], [-1, -1, -1, -1], [0, 4, -1, 2**31 - 1]])
        given = {"page_table": table, "kv_offsets": np.array([2, 23, 23, 32]), "kv_starts": np.array([11, 99, 0])}
        self.arguments = {name: memory.put(values.astype(index_dtype)) for name, values in given.items()}
        slots = [
            table[request, positions // 8] * 8 + positions % 8
            for request, positions in [(0, np.arange(11, 32)), (2, np.arange(9))]
        ]
        self.expected = np.zeros((35, sum(storage.widths)), storage.dtype)
        self.expected[2:32] = self.pool.gathered_rows()[np.concatenate(slots)]

    def gather(self, **changes):
        return np.concatenate(
            self.memory.get_all(self.pool.cache.gather(**self.arguments | {"tokens": 35} | changes)), axis=-1
        )


@pytest.mark.sanitizer
@each(FORMATS)
@pytest.mark.parametrize("index_dtype", [np.int32, np.int64])
def test_gather_lays_requests_end_to_end(memory, storage, index_dtype):
    requests = Requests(memory, storage, index_dtype)
    assert_same_bits([requests.gather()], [requests.expected])
    linear = memory.blank(requests.expected.shape, storage.dtype, "padded")
    requests.gather(tokens=None, out=(linear[:, : storage.widths[0]], linear[:, storage.widths[0] :]))
    assert_same_bits([memory.get(linear)], [requests.expected])


def test_requests_start_at_position_0_and_may_be_none(memory):
    requests = Requests(memory, INT4)
    table, offsets = (requests.arguments[name] for name in ("page_table", "kv_offsets"))
    assert_same_bits(
        requests.gather(page_table=table[2:], kv_offsets=offsets[2:], kv_starts=None)[23:], requests.expected[23:]
    )
    assert not requests.gather(page_table=table[:0], kv_offsets=offsets[:1], kv_starts=None).any()


@pytest.mark.parametrize(
    ("name", "index", "value", "spoilt", "message"),
    [
        ("page_table", (2, 1), 10, slice(31, 32), r"page_table\[2, 1\] is 10"),
        ("page_table", (2, 0), -1, slice(23, 31), r"page_table\[2, 0\] is -1"),
        ("kv_starts", 2, -1, slice(23, 32), r"kv_starts\[2\] is -1"),
        ("kv_starts", 2, 2**31 - 1, slice(23, 32), "must end within 32"),
    ],
)
def test_bad_index_raises_or_gives_nan(memory, name, index, value, spoilt, message):
    requests = Requests(memory, INT8)
    requests.arguments[name][index] = value
    if memory.checks_values:
        with pytest.raises(ValueError, match=message):
            requests.gather()
        return
    rows = requests.gather()
    assert np.isnan(rows[spoilt].astype(FP32)).all()
    rows[spoilt] = requests.expected[spoilt]
    assert_same_bits([rows], [requests.expected])


def test_bad_gather_is_explained(memory):
    requests = Requests(memory, INT8)
    offsets = requests.arguments["kv_offsets"]
    for changes, error, message in [
        ({"tokens": None}, ValueError, "tokens or out"),
        ({"slots": offsets}, ValueError, "page_table is given with slots"),
        ({"page_table": None}, TypeError, "slots and page_table"),
        ({"kv_offsets": None}, TypeError, "kv_offsets"),
        ({"kv_offsets": offsets[1:]}, ValueError, "the batch of kv_offsets"),
        ({"tokens": None, "out": offsets}, TypeError, "pair"),
    ]:
        with pytest.raises(error, match=message):
            requests.gather(**changes)
    if memory.checks_values:
        with pytest.raises(ValueError, match="kv_offsets gives request 2"):
            requests.gather(tokens=31)


def test_more_requests_than_a_grid_dimension_holds(memory):
    pool, pages = Fp8Pool(memory, NARROW_VARIANTS[1].but(page_size=1)), np.arange(65537) % 80
    given = {"page_table": memory.put(pages[:, None]), "kv_offsets": memory.put(np.arange(len(pages) + 1))}
    gathered = np.concatenate(memory.get_all(pool.cache.gather(**given, tokens=len(pages))), axis=-1)
    assert_same_bits([gathered], [pool.gathered_rows()[pages]])
