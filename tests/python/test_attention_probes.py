"""Inputs for `lt.attention` that expose what random ones hide: garbage, empty work, extreme values and huge sizes."""

import math

import ml_dtypes
import numpy as np
import pytest
from attention_cases import DTYPES, MIX, PHASES, TOKENS, each_form, probe, random_case
from cases import assert_rows
from memory import BF16, FP16, FP32, assert_same_bits

import latentia as lt

pytestmark = pytest.mark.attention

HIDDEN = {
    "tails": {"lengths": (1, 13, 63, 65, 200), "tokens": (1, 2, 1, 1, 70)},
    "before_the_window": {"lengths": (300, 400), "tokens": (1, 70), "window": 100},
    "after_the_sinks": {"lengths": (300, 400), "tokens": (2, 70), "window": 100, "sink_tokens": 3},
    "left_padding": {"lengths": (300, 64, 300), "tokens": (1, 1, 70), "starts": (70, 63, 131)},
    "future_keys": {"lengths": (300, 300), "tokens": (2, 70), "align": "top_left"},
}


@pytest.mark.parametrize(
    "storage",
    [{"form": "paged"}, {"form": "batched", "dtype": FP16}, {"form": "spaced", "widths": (128, 128)}, {"e4m3": "head"}],
    ids=["paged", "batched_fp16", "spaced_width_128", "e4m3"],
)
@pytest.mark.parametrize("hidden", HIDDEN)
def test_garbage_in_unused_memory_changes_no_bit(target, hidden, storage):
    case = random_case(**HIDDEN[hidden], **storage, garbage=0, unused_entry=0)
    call = target.call(case)
    clean = call.check()
    for garbage, entry in [(math.nan, -1), (math.inf, 2**31 - 1), (ml_dtypes.finfo(case.key_dtype).max, -(2**31))]:
        call.load(case.but(garbage=garbage, unused_entry=entry))
        assert_same_bits(call.check(), clean)


@each_form(["packed", "batched"])
def test_nan_in_one_request_stays_there(target, form):
    """A tile that runs past the end of a packed request holds the next one's rows."""
    case = random_case((100, 50, 33, 50, 200), (70, 1, 1, 40, 2), form=form)
    call = target.call(case)
    clean = call.check()
    queries, keys = (
        [rows * np.nan if index % 2 else rows for index, rows in enumerate(part)] for part in (case.queries, case.keys)
    )
    call.load(case.but(queries=[rows.astype(BF16) for rows in queries], keys=[rows.astype(BF16) for rows in keys]))
    result = call.run()
    for request in (0, 2, 4):
        assert_same_bits(case.rows_of(request, result), case.rows_of(request, clean))


@PHASES
def test_nan_in_one_query_stays_in_its_row(target, phase):
    call = target.call(random_case(**phase))
    row, expected = (1, 0, 3), call.case.expected
    call["q"][row] = math.nan
    out, lse = call.run()
    out[row], lse[row] = expected.out[row], expected.lse[row]
    expected.check(out, lse)


@TOKENS
@each_form()
def test_empty_requests_give_zero_and_minus_infinity(target, form, tokens):
    case = probe([[], [3] * 5, [], [7] * 70], tokens, form=form, causal=False)
    lses = [-np.inf, math.log(5), -np.inf, math.log(70)]
    target.check_rows(case, np.reshape([0, 3, 0, 7], (4, 1, 1)), np.reshape(lses, (4, 1, 1)))


@TOKENS
@each_form()
def test_every_request_empty(target, form, tokens):
    """In the forms "batched" and "packed", k and v have no elements."""
    target.check_rows(probe([[], [], []], tokens, form=form), 0, -np.inf)


@TOKENS
def test_padding_that_covers_every_key(target, tokens):
    target.check_rows(probe([[1] * 70, [1] * 5], tokens, kv_starts=np.array([70, 9])), 0, -np.inf)


def test_batch_of_no_requests(target):
    call = target.call(random_case((5,)))
    out, lse = call.run(**{name: call[name][:0] for name in ("q", "page_table", "kv_lengths", "out", "lse")})
    assert (out.shape, lse.shape) == ((0, 1, 4, 64), (0, 1, 4))
    call.assert_nothing_written()


@pytest.mark.parametrize(("tokens", "rows"), [(0, (2, 0, 4)), ((0, 0), (0, 4))], ids=["batched", "ragged"])
def test_no_query_tokens(target, tokens, rows):
    out, lse = target.run(random_case((5, 70), tokens))
    assert (out.shape, lse.shape) == ((*rows, 64), rows)


def test_ragged_batch_whose_requests_have_no_tokens(target):
    call = target.call(random_case((5, 70), (1, 2)), q_offsets=np.array([1, 1, 1], np.int32))
    call.launch(workspace=None)
    call.assert_nothing_written()


@TOKENS
def test_splits_without_keys_leave_no_stale_partials(target, tokens):
    case = probe([[1], np.ones(8192)], tokens, heads=(2, 1), causal=False)
    target.check_rows(case, 1, np.log([[[1]], [[8192]]]), splits=[None, 32])


@DTYPES
@pytest.mark.parametrize("width", [64, 128])
@pytest.mark.parametrize("sign", [-1, 1])
def test_extreme_raw_scores(target, sign, width, dtype):
    """Every raw score is 131072 in size, which no finite stand-in for -inf survives. The third key is masked."""
    case = probe([[1, 3, 8]], 2, widths=(width, width), dtype=dtype)
    case.queries[0][...] = 32
    case.keys[0][..., :width] = sign * 4096 / width
    target.check_rows(case, [[2], [4]], sign * 131072 / 8 + np.log([[2], [3]]))


@pytest.mark.parametrize("sign", [-1, 1])
@pytest.mark.parametrize(
    ("dtype", "size", "scale"), [(FP16, 15000, 47.0), (BF16, 2e5, 0.3), (BF16, 3e15, 0.7), (FP16, 30000, 1e11)], ids=str
)
def test_logits_of_1e10_and_more(target, dtype, size, scale, sign):
    """Two keys tie far above the rest. A rounding between a logit and its row's peak is hundreds in the exponent."""
    size = float(dtype.type(size))
    values, levels = np.full(400, 100), np.full(400, 1.0 if sign > 0 else -2.0)
    values[[5, 290]], levels[[5, 290]] = (1, 3), 2 if sign > 0 else -1
    case = probe([values] * 2, (1, 70), logits=[size * levels] * 2, dtype=dtype, scale=scale)
    for queries in case.queries:
        queries[..., 0] = size
    target.check_rows(case, 2, levels[5] * size * size * scale)


@TOKENS
@pytest.mark.parametrize(
    ("dtype", "value"), [(FP16, 1024), (FP16, 65504), (BF16, 2.0**100), (BF16, 2.0**-100)], ids=str
)
def test_sums_have_the_range_of_fp32(target, dtype, value, tokens):
    target.check_rows(probe([np.full(1024, value)], tokens, dtype=dtype, causal=False), value, math.log(1024))


@DTYPES
@pytest.mark.parametrize("position", [0, 1000, 2047])
def test_many_light_keys_weigh_against_one_heavy_key(target, position, dtype):
    heavy = np.arange(2048) == position
    mass = 2047 + math.exp(8)
    case = probe([~heavy] * 2, (1, 70), heads=(2, 1), logits=[8 * heavy] * 2, dtype=dtype, causal=False)
    target.check_rows(case, 2047 / mass, math.log(mass))


@DTYPES
@pytest.mark.parametrize("slope", [-0.25, 1 / 64, 0.25])
def test_peak_that_moves_in_every_tile(target, slope, dtype):
    """A kernel that puts off rescaling must not let the weights leave the range of fp16."""
    positions = np.arange(1000)
    case = probe([1 + positions % 7] * 2, (1, 70), heads=(2, 1), logits=[slope * positions] * 2, dtype=dtype)
    target.check_splits(case)


@pytest.mark.parametrize("heads", [(1, 1), (10, 2), (28, 4), (20, 1), (65, 1), (128, 2)], ids=str)
def test_each_head_reads_its_own_group(target, heads):
    groups = 1 + np.arange(heads[1])
    values = np.broadcast_to(groups[:, None], (300, heads[1], 1))
    case = probe([values] * 3, (1, 2, 3), heads=heads, causal=False)
    target.check_rows(case, groups.repeat(heads[0] // heads[1]), math.log(300))


@pytest.mark.parametrize("name", ["q", "k", "v", "out"])
def test_misaligned_tensor_is_served_or_refused(target, name):
    call = target.call(random_case(**MIX))
    call.arguments[name] = target.memory.put(target.memory.get(call[name]), shift=1)
    if target.memory.on_gpu:
        with pytest.raises((ValueError, NotImplementedError), match=rf"\b{name}\b"):
            call.launch()
        call.assert_nothing_written()
    else:
        call.check()


@pytest.mark.gigabytes
def test_offsets_past_32_bits(target):
    """The three requests' keys, queries and outputs lie 2^31 elements apart, in a pool that is otherwise untouched."""
    memory, step = target.memory, 2**31 // (64 * 2 * 128)
    pool = memory.uninitialised((2 * step + 3, 64, 2, 128), BF16)
    for tokens in (1, 50):
        case = random_case((50, 64, 60), tokens, heads=(2, 2), form="batched")
        call = target.call(case)
        pool[::step], pool[1::step], pool[2::step] = 0, 0, math.nan
        far = {"q": pool[1::step, :tokens, :, :64], "out": pool[2::step, :tokens, :, :64], "workspace": None}
        memory.write(pool[::step], case.kv)
        memory.write(far["q"], case.q)
        pages = np.arange(4, dtype=np.int32) * step
        rows = pool.reshape(-1, 2, 128)
        forms = [
            (pool[::step], {}),
            (pool, {"page_table": pages[:3, None]}),
            (rows[:, None], {"page_table": 64 * pages[:3, None] + np.arange(64, dtype=np.int32)}),
            (rows, {"kv_offsets": np.minimum(64 * pages, len(rows))}),
        ]
        for kv, indices in forms:
            if "kv_offsets" in indices and "sliding" in (target.kernel or ""):
                continue  # packed keys could all be one request's, which is more than its window holds
            far["out"][...] = math.nan
            k, v = case.split(kv)
            call.check(k=k, v=v, **far, **{name: memory.put(values) for name, values in indices.items()})


@pytest.mark.parametrize(("batch", "tokens"), [(65537, 1), (1, 65537)])
def test_more_work_than_a_grid_dimension_holds(target, batch, tokens):
    """Each query sees one key, its own, on a page whose values are its number."""
    memory, width = target.memory, target.least_width
    pages = np.arange(batch * tokens, dtype=np.int32).reshape(batch, tokens) % 251
    pool = memory.put(np.broadcast_to(np.arange(251).astype(BF16)[:, None, None, None], (251, 1, 1, width)))
    q = memory.put(np.zeros((batch, tokens, 1, width), BF16))
    indices = {"page_table": memory.put(pages), "kv_lengths": memory.put(np.full(batch, tokens, np.int32))}
    results = {"out": memory.blank(q.shape, BF16), "lse": memory.blank(q.shape[:-1], FP32)}
    result = lt.attention(q, pool, pool, causal=True, window=1, kernel=target.kernel, **indices, **results)
    assert_rows(memory.get_all(result), pages[..., None], 0)


@DTYPES
@pytest.mark.parametrize(
    "mask", [(None, 0), (1, 0), (1, 4), (128, 0), (512, 4)], ids="window={0[0]}-sinks={0[1]}".format
)
def test_every_mask_and_split_finishes_round_tile_boundaries(target, mask, dtype):
    window, sink_tokens = mask
    shape = {"lengths": (255, 256, 0, 257, 1025), "tokens": (2, 70, 1, 1, 2)}
    target.check_splits(random_case(**shape, dtype=dtype, window=window, sink_tokens=sink_tokens), [1, 2, 5])
