"""`lt.mla` on every cache format, with 16-bit and with e4m3 queries."""

import math

import numpy as np
import pytest
from calls import Target, refused
from cases import probe
from memory import BF16, FP16, FP32, assert_same_bits
from quantised_cases import QuantisedCall, check, expect_sparse, quantised, random_quantised
from storage import (
    E4M3,
    FP8,
    FP8_584,
    FP8_640_BLOCKS,
    FP8_640_TENSOR,
    FP8_656,
    INT4,
    INT8,
    NARROW_VARIANTS,
    ROPE_FIRST_BF16,
    UNIFORM_FORMATS,
    UNIFORM_VARIANTS,
    each,
)

import latentia as lt

FORMATS = [*UNIFORM_FORMATS, FP8_656, FP8_584.but(padded=True), FP8_640_BLOCKS]
UNIT_FP8 = FP8.but("_unit", scale=None)
QUERIES = pytest.mark.parametrize("e4m3", [False, True], ids=["bf16_query", "e4m3_query"])


@each([*FORMATS, *UNIFORM_VARIANTS, FP8_640_TENSOR, FP8_656.but("_pages_of_5", page_size=5), ROPE_FIRST_BF16])
def test_every_layout(target, storage):
    check(target, random_quantised(storage, (330, 0, 65), 16), splits=3)


@each(FORMATS)
def test_many_rows_unsplit(target, storage):
    check(target, random_quantised(storage, (200, 64), 72, 2), splits=1)


@pytest.mark.sanitizer
@each(FORMATS)
def test_ragged_queries_with_a_window_and_sinks(target, storage):
    mask = {"window": 70, "sink_tokens": 3, "starts": (5, 0, 0), "sinks": FP32}
    check(target, random_quantised(storage, (300, 9, 40), 5, (14, 0, 1), **mask), layout="padded", out_dtype=FP32)


@each(UNIFORM_FORMATS)
def test_request_has_the_same_bits_in_any_batch(target, storage):
    case = random_quantised(storage, (1100, 70), 16)
    together = check(target, case, batch_invariant=True)
    alone = QuantisedCall(target, case.select([0]), batch_invariant=True).run()
    assert_same_bits(case.rows_of(0, alone), case.rows_of(0, together))


@each([*NARROW_VARIANTS, *UNIFORM_FORMATS, FP8_584])
def test_fp32_queries_and_narrow_rows_on_the_cpu(cpu_target, storage):
    check(cpu_target, random_quantised(storage, (70, 3), 5, dtype=FP32))


def test_fp16_queries_on_a_cache_that_decodes_to_bf16(target):
    check(target, random_quantised(FP8, (200, 3), 16, dtype=FP16))


@pytest.mark.sanitizer
@pytest.mark.parametrize(("heads", "out_dtype"), [(16, BF16), (3, FP16), (128, FP32)], ids=str)
def test_e4m3_queries(target, heads, out_dtype):
    case = random_quantised(FP8, (330, 0, 65), heads, 2, e4m3=True, sinks=FP32)
    check(target, case, out_dtype=out_dtype, layout="fused")
    check(target, case, out_dtype=out_dtype, q_scale=np.array([0.25], FP32), splits=3)


@each(FORMATS)
def test_unused_memory_changes_no_bit(target, storage):
    """NaN, infinity in both 16-bit types, and the largest codes, in codes and scales alike."""
    case = random_quantised(storage, (1, 13, 63, 65, 300), 16, window=100)
    clean = check(target, case.but(garbage=0))
    for garbage, entry in [(0xFFFFFFFF, -1), (0x7F807C00, 2**31 - 1), (0x7E7E7E7E, -1)]:
        assert_same_bits(QuantisedCall(target, case.but(garbage=garbage, unused_entry=entry)).run(), clean)


@each([UNIT_FP8, INT8, INT4])
def test_constant_and_zero_rows_are_exact(target, storage):
    case = probe([np.zeros(4)], 16)
    keys = np.repeat(np.array([[0], [3], [-0.5], [5.5]], BF16), 576, axis=1)
    out, _ = check(target, quantised(case.but(keys=[keys]), storage))
    assert (out == 2).all()


@each([INT8.but("_fp16", dtype=FP16), INT4, *FORMATS[3:], FP8.but("_tensor", scale="tensor")])
def test_large_rotary_values_beside_small_latent_ones(target, storage):
    case = random_quantised(storage, (130,), 16)
    sizes = np.repeat([0.01, 300], storage.widths)
    keys, queries = (
        [(rows * gains).astype(storage.dtype)]
        for rows, gains in [(case.keys[0], sizes), (case.q[0], np.minimum(1 / sizes, 1))]
    )
    check(target, case.but(keys=keys, queries=queries))


@pytest.mark.parametrize("size", [2.0**-90, 2.0**90], ids=["tiny", "huge"])
@each([INT8, INT4])
def test_integer_codes_keep_the_range_of_bf16(target, storage, size):
    case = random_quantised(storage, (130,), 16)
    check(target, case.but(keys=[case.keys[0] * BF16.type(size)], queries=[case.q[0] / BF16.type(size)]))


def run_repeated(target, storage, e4m3, values, logits, order, **options):
    """Page i has the value and the logits of entry i, and the one request reads them in `order`. Returns a channel."""
    rows = [
        np.broadcast_to(np.array(given, FP32)[:, None] if np.ndim(given) == 1 else given, (len(values), 64)).ravel()
        for given in (values, logits)
    ]
    case = quantised(probe([rows[0]], 16, logits=[rows[1]]), storage, e4m3)
    call = QuantisedCall(target, case, out_dtype=FP32, **options)
    table, lengths = case.page_table[:, order], np.array([64 * len(order)], np.int32)
    out, _ = call.run(page_table=target.memory.put(table), kv_lengths=target.memory.put(lengths), workspace=None)
    assert np.ptp(out) <= 1e-6 * abs(out).max()
    return out.flat[0]


def long_context_target(target):
    if target.kernel and not target.memory.on_gpu:
        pytest.skip("the CPU's kernels share their sums, so one of them is enough")
    return target


@QUERIES
@pytest.mark.parametrize("splits", [None, 1])
def test_sum_of_131072_equal_values_does_not_drift(target, e4m3, splits):
    for value in (1, 1.125):
        out = run_repeated(long_context_target(target), UNIT_FP8, e4m3, [value], [0], [0] * 2048, splits=splits)
        assert out == pytest.approx(value, rel=2e-3)


@QUERIES
@pytest.mark.parametrize("splits", [None, 1])
@pytest.mark.parametrize(
    ("logit", "hot_value", "value", "pages", "place"),
    [(8, 0, 1, 64, 0), (8, 0, 1, 64, 63), (14, 0, 1, 2048, 0), (14, 0, 1, 2048, 2047), (2, 128, 0, 16, 8)],
    ids=["8_first", "8_last", "14_first", "14_last", "rises_midway"],
)
def test_small_weights_survive_beside_one_hot_key(target, e4m3, splits, logit, hot_value, value, pages, place):
    is_hot = np.arange(128).reshape(2, 64) == 64
    order = [int(page == place) for page in range(pages)]
    values, logits = np.where(is_hot, hot_value, value), np.where(is_hot, logit, 0)
    out = run_repeated(long_context_target(target), UNIT_FP8, e4m3, values, logits, order, splits=splits)
    exact = np.average([hot_value, value], weights=[math.exp(logit), 64 * pages - 1])
    assert out == pytest.approx(exact, rel=2**-4 if e4m3 else 2**-7)  # one rounding of the weights


@pytest.mark.gigabytes
@each(FORMATS[:5])
def test_pages_past_32_bit_offsets(target, storage):
    """The rest of the pool is never touched."""
    memory, storage = target.memory, storage.but(page_size=64)
    case = random_quantised(storage, (50,), 16)
    call = QuantisedCall(target, case)
    near = call.run()
    row = case.stored.data.shape[-1]
    page = 2**32 // (64 * row) + 1
    cache = lt.LatentCache(memory.uninitialised((page + 1, 64, row), np.uint8), storage.format, case.stored.scale)
    cache.data[:2] = cache.data[page] = 0xFF
    slots = memory.put(page * 64 + np.arange(50))
    cache.append(*map(memory.put, case.split(case.keys[0])), slots)
    assert_same_bits(call.run(cache=cache, page_table=memory.put(np.array([[page, -1]])), workspace=None), near)
    assert_same_bits(memory.get_all(cache.gather(slots)), memory.get_all(call["cache"].gather(slots - (page - 1) * 64)))


@pytest.mark.sparse
@each([*UNIFORM_FORMATS, INT4.but("_fp16_rope_first", dtype=FP16, rope_first=True, page_size=5)])
def test_sparse_attention_reads_them_too(target, storage):
    case = random_quantised(storage, (200, 130), 16)
    size, memory = storage.page_size, target.memory
    positions = np.random.default_rng(0).integers(-10, 130, (2, 1, 150))
    indices = np.where(positions < 0, -1, case.page_table[[[[0]], [[1]]], positions // size] * size + positions % size)
    cache = lt.LatentCache.empty(
        len(case.stored.data),
        size,
        storage.format,
        like=memory.put(case.q),
        scale=case.stored.scale,
        rope_first=storage.rope_first,
    )
    memory.write(cache.data, case.stored.data)
    try:
        result = lt.sparse_mla(
            *map(memory.put, case.split(case.q)),
            cache,
            memory.put(indices),
            scale=case.options["scale"],
            kernel=target.kernel,
        )
    except NotImplementedError as refusal:
        if target.kernel is None:
            raise
        pytest.skip(str(refusal))
    expect_sparse(case, indices).check(*memory.get_all(result))


@pytest.mark.parametrize(
    ("e4m3", "storage", "out_dtype", "dtype"),
    [(True, FP8, None, BF16), (True, FP8, "fp16", FP16), (False, FP8, None, BF16), (False, FP8_584, None, BF16)],
    ids=str,
)
def test_output_that_the_call_allocates(memory, e4m3, storage, out_dtype, dtype):
    case = random_quantised(storage, (70,), 16, e4m3=e4m3)
    out, lse = QuantisedCall(Target(None, memory), case).run(out=None, lse=None, workspace=None, out_dtype=out_dtype)
    assert out.dtype == dtype
    case.expected.check(out, lse)


@pytest.mark.parametrize(
    ("storage", "e4m3", "name", "value"),
    [
        (INT8, False, "q_latent", np.zeros((1, 1, 16, 512), FP16)),
        (INT8, False, "q_latent", np.zeros((1, 1, 16, 512), E4M3)),
        (FP8, False, "q_scale", 2.0),
        (FP8, True, "q_scale", 0.0),
        (FP8, True, "q_scale", np.ones(2, FP32)),
        (FP8, True, "q_scale", np.ones(1, FP16)),
        (FP8, True, "q_rope", np.zeros((1, 1, 16, 64), BF16)),
        (FP8, True, "out", np.zeros((1, 1, 16, 512), E4M3)),
    ],
    ids=lambda value: str(getattr(value, "dtype", value)),
)
def test_bad_query_is_named(memory, storage, e4m3, name, value):
    call = QuantisedCall(Target(None, memory), random_quantised(storage, (70,), 16, e4m3=e4m3))
    with refused(call, ValueError, name):
        call.launch(**{name: memory.put(value) if isinstance(value, np.ndarray) else value})
