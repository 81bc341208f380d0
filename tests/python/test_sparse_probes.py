"""Lists built to expose the faults that random ones hide: garbage, skipped entries, empty work and huge sizes."""

import math

import numpy as np
import pytest
from calls import EVERY_SCHEDULE
from cases import PROBE_SCALE, assert_rows, normal
from memory import BF16, FP32, assert_same_bits
from sparse_cases import Draw, KeyList, Ragged, check_probe, probe, random_case
from storage import FORMATS, FP8_584, FP8_640_BLOCKS, FP8_656, PLAIN_BF16, each

import latentia as lt
from latentia import reference

pytestmark = pytest.mark.sparse

# NaN; infinity in fp32 and bf16; infinity in fp16; and the largest codes, which make huge scales and values too.
GARBAGE_WORDS = (0xFFFFFFFF, 0x7F800000, 0x7C007C00, 0x7E7E7E7E)


@each(FORMATS)
def test_garbage_in_unused_slots_and_scales_changes_no_bit(target, storage):
    case = random_case(storage, (4,), 20, Draw(130, (1, 13, 63, 65)), Draw(3, (3, 0, 1, 2)))
    clean = target.check(case.but_lists(garbage=0))
    for word in GARBAGE_WORDS:
        assert_same_bits(target.run(case.but_lists(garbage=word)), clean)


@each(FORMATS)
def test_skipped_and_repeated_entries(target, storage):
    picks = np.full((4, 256), -1)
    picks[0, 128:130] = 0, 1
    picks[1, [0, 63, 255]] = 0, 0, 1
    picks[2, 255] = 1
    case = probe(storage, [3, 9], picks)
    for options in EVERY_SCHEDULE.values():
        check_probe(target, case, [[6], [5], [9], [0]], [[math.log(2)], [math.log(3)], [0], [-np.inf]], **options)


@each(FORMATS)
def test_first_and_last_slots_are_read_and_nothing_beyond(target, storage):
    """Two of the indices would wrap round to slot 0 in 32 bits."""
    case, end = probe(storage, [3, 9], [[0]]), 3 * storage.page_size
    indices = np.array([[end, 0, -1, 2**32, end - 1, -(2**32), 2**31, 2**63 - 1, -(2**63)]])
    listed = KeyList(storage, case.lists[0].keys, np.array([0, end - 1]), 3, indices)
    check_probe(target, case.but(lists=(listed,)), 6, math.log(2), index_dtype=np.int64)


def test_counts_are_clamped(target):
    case = probe(FP8_656, [3, 9], [[0, 1]] * 6).but_lists(counts=np.array([1, 3, 2**32 + 1, -1, -(2**32) + 1, 2**31]))
    lses = np.reshape([0, math.log(2), math.log(2), -np.inf, -np.inf, math.log(2)], (6, 1))
    check_probe(target, case, np.reshape([3, 6, 6, 0, 0, 6], (6, 1)), lses, index_dtype=np.int64)


@each(FORMATS)
def test_rows_without_keys(target, storage):
    sinks = np.array([-np.inf, 0, 5], FP32)
    case = probe(storage, [3, 7], [[0] * 70, [0] * 70, [-1] * 70, [1] * 70], counts=[0, 5, 70, 70])
    lses = np.array([[-np.inf], [math.log(5)], [-np.inf], [math.log(70)]])
    for options in EVERY_SCHEDULE.values():
        check_probe(target, case, [[0], [3], [0], [7]], lses, **options)
    _, _, max_logits = target.run(case, sink_logits=sinks, max_logits=True)
    np.testing.assert_array_equal(max_logits, np.broadcast_to([[-np.inf], [0], [-np.inf], [0]], (4, 3)))
    for empty in (probe(storage, [3], [[0], [0]], counts=[0, 0]), probe(storage, [3], np.zeros((2, 0), int))):
        check_probe(target, empty, 0, -np.inf)
        check_probe(target, empty, 0, sinks, sink_logits=sinks)


@each([PLAIN_BF16, FP8_584])
def test_cache_of_no_pages(target, storage):
    call = target.call(probe(storage, [3], [[0, 0]]))
    assert_rows(call.run(cache=lt.LatentCache(call["cache"].data[:0], storage.format)), 0, -np.inf)


@pytest.mark.parametrize("tokens", [(0, 2), (2, 0), (0,)], ids=str)
def test_no_query_tokens(target, tokens):
    out, lse = target.run(random_case(FP8_656, tokens, 16, Draw(70, "tokens")))
    assert (out.shape, lse.shape) == ((*tokens, 16, 512), (*tokens, 16))


@each(FORMATS)
def test_splits_without_keys_leave_no_stale_partials(target, storage):
    picks = np.zeros((3, 8192), int)
    picks[2, :-1] = -1
    check_probe(target, probe(storage, [1], picks, counts=[1, 8192, 8192]), 1, np.log([[1], [8192], [1]]), splits=32)


@each(FORMATS)
def test_sink_logit_counts_once_over_splits_and_lists(target, storage):
    """Every head has a sink of its own. One of +inf takes all the weight."""
    masses = np.array([4096, 3 * 4096, 0, np.inf])
    half = np.zeros((1, 2048), int)
    with np.errstate(divide="ignore"):
        case = probe(storage, [1], half, 4, extra=([1], half), sink_logits=np.log(masses).astype(FP32))
    for options in ({"splits": 1}, {"splits": 2}, {"splits": 8}, {"batch_invariant": True}):
        check_probe(target, case, 4096 / (4096 + masses), np.log(4096 + masses), **options)
    check_probe(target, case, 4096 / (4096 + masses), math.log(4096), lse_includes_sink=False)


@each(FORMATS)
def test_each_list_is_read_from_its_own_cache(target, storage):
    case = probe(storage, [2], [[0, 0, 0], [-1, -1, -1], [0, -1, -1]], extra=([10], [[0], [0], [-1]]))
    check_probe(target, case, [[4], [10], [2]], np.log([[4], [1], [1]]))
    no_entries = probe(storage, [2], np.zeros((1, 0), int), extra=([10], [[0]]))
    check_probe(target, no_entries, 10, 0)


@each(FORMATS)
def test_extreme_logits(target, storage):
    """Every raw score is 131072 in size, which no finite stand-in for -inf survives. The third key is not counted."""
    for logit in (-131072 * PROBE_SCALE, 131072 * PROBE_SCALE):
        case = probe(storage, [1, 3, 8], [[0, -1, 1, 2]], logits=logit, counts=[3])
        check_probe(target, case, 2, logit + math.log(2))


def test_each_call_uses_its_own_scale(target):
    cases = [random_case(FP8_656, (2,), 16, Draw(100), scale=scale) for scale in (0.05, 0.15)]
    call = target.call(cases[0])
    for case in cases:
        case.expected.check(*call.run(scale=case.options["scale"], plan=call.plan))


@each(FORMATS)
@pytest.mark.parametrize("extra", [False, True], ids=["main", "extra"])
def test_selected_page_outside_the_cache(target, extra, storage):
    """One token selects a position on the table's last column, which the others leave alone."""
    lists = Draw(300, paged=True), Draw(70, paged=True, page_size=2)
    case = random_case(storage, Ragged((2, 0, 3)), 20, *lists, sinks=FP32).but_lists(garbage=0)
    listed = case.lists[extra]
    for page, options in zip((-1, listed.pages, 2**31 - 1, 2**32 + 1), (*EVERY_SCHEDULE.values(), {}), strict=True):
        call = target.call(case, index_dtype=np.int32 if page < 2**31 else np.int64, **options)
        indices, table = call.index_tensors[2 * extra :][:2]
        indices[3, 66] = listed.end - 1
        table[2, -1] = page
        if target.memory.checks_values:
            with pytest.raises(ValueError, match="page_table"):
                call.launch()
            call.assert_nothing_written()
        else:
            call.check_nan_rows(case.expected, 3)


def test_environment_variable_makes_every_device_raise(target, monkeypatch):
    monkeypatch.setenv("LATENTIA_CHECK", "1")
    case = random_case(FP8_656, (3, 2), 4, Draw(100, "tokens", paged=True))
    target.check(case, layout="padded")
    call = target.call(case, layout="padded")
    call["counts"][...] = 100
    with pytest.raises(ValueError, match="page_table"):
        call.launch()
    call.assert_nothing_written()


@pytest.mark.parametrize("tokens", [(65537, 1), (65537,)], ids=["requests", "packed"])
def test_more_tokens_than_a_grid_dimension_holds(target, tokens):
    memory, codes = target.memory, np.arange(65537).reshape(tokens) % 13
    case = probe(FP8_656, range(13), [[0]], heads=1)
    q = memory.put_broadcast(np.zeros(576, BF16), (*tokens, 1, 576))
    out, lse = target.call(case).launch(
        q_latent=q[..., :512],
        q_rope=q[..., 512:],
        indices=memory.put(case.lists[0].slots[codes, None]),
        out=memory.blank((*tokens, 1, 512), BF16),
        lse=memory.blank((*tokens, 1), FP32),
        workspace=None,
    )
    assert_rows(memory.get_all((out[..., ::73], lse)), codes[..., None] * FP8_656.unit, 0)


@pytest.mark.gigabytes
def test_pages_past_32_bit_offsets(target):
    """In each format, the first pages past 2^31, 2^32 and 2^33 bytes. The rest of the pool is never touched."""
    memory = target.memory
    pool = memory.uninitialised((2**33 + 2**18,), np.uint8)
    for storage in (PLAIN_BF16, FP8_656, FP8_584.but(page_size=64), FP8_640_BLOCKS.but(page_size=64, groups=2)):
        check_far_pages(target, storage, pool)


def check_far_pages(target, storage, pool):
    memory = target.memory
    case = random_case(storage, (2,), 16, Draw(50))
    rows = normal(np.random.default_rng(0), (64, sum(storage.widths)), BF16)
    held = reference.Cache(rows[None])
    if storage.format:
        held = reference.encode(storage.format, *case.split(rows), 64, scale_block=256)
    indices = np.arange(100, dtype=np.int32).reshape(2, 50) % 64
    expected = reference.expect_sparse_mla(*case.split(case.q), held, indices, **case.options)

    pages = len(pool) // held.data.nbytes
    data = pool[: pages * held.data.nbytes].view(memory.dtype(held.data.dtype)).reshape(pages, 64, -1)
    scale = None if held.scale is None else memory.uninitialised((pages, 64, 2), FP32)
    cache = lt.LatentCache(data, storage.format, scale)
    call, results = target.call(case), []
    for page in (1, *(2**bits // held.data.nbytes + 1 for bits in (31, 32, 33))):
        slots = memory.put(page * 64 + np.arange(64, dtype=np.int32))
        cache.append(*map(memory.put, case.split(rows)), slots)
        assert_same_bits([memory.get(data[page])], held.data)
        results.append(
            call.run(cache=cache, indices=memory.put(page * 64 + indices)) + memory.get_all(cache.gather(slots))
        )
        table, offsets = memory.put(np.array([[page]], np.int32)), memory.put(np.array([0, 2], np.int32))
        expected.check(
            *call.run(cache=cache, indices=memory.put(indices), page_table=table, q_offsets=offsets, workspace=None)
        )
        data[page] = 0  # an offset that wrapped must not find the same keys
    expected.check(*results[0][:2])
    for result in results[1:]:
        assert_same_bits(result, results[0])
