"""Inputs whose answers are known by hand, at each way in which a call can divide its keys among paths."""

import math

import ml_dtypes
import numpy as np
import pytest
from calls import Call, Target
from cases import PROBE_SCALE, id_of, probe
from dual_path_cases import DualCall, DualCase, dual_case
from memory import BF16, FP16, FP32, assert_same_bits, bits

import latentia as lt

WIDTH = 64  # of a head's keys and values
SHARED = 100  # keys, by every request that has any
WAYS = [{}, {"prefix": 64, "shared_prefix": SHARED}, {"prefix": SHARED}, {"newest": 70}]
EVERY_WAY = pytest.mark.parametrize("way", WAYS, ids=lambda way: id_of(way) or "latent")
WITH_MLA_TOO = pytest.mark.parametrize("way", [*WAYS, {"mla": SHARED}], ids=lambda way: id_of(way) or "latent")


def call_of(memory, case, way, gains=1, **options):
    """Of a probe of `lt.mla`. Head h's value is the first latent channel times `gains[h]`."""
    if way.keys() & {"mla", "shared_prefix"}:
        options.setdefault("splits", 2)  # a GPU would otherwise find the prefix too short for a path of its own
    if "mla" in way:
        return Call(Target(None, memory), case, shared_prefix=way["mla"], **options)
    w_k, w_v = np.zeros((2, case.q.shape[-2], 512, WIDTH), case.q.dtype)
    w_v[:, 0] = np.reshape(gains, (-1, 1))
    dual = DualCase(**vars(case.but(queries=[q[..., 512 - WIDTH :] for q in case.queries])), w_k=w_k, w_v=w_v)
    return DualCall(Target(None, memory), dual, **way, **options)


def assert_rows(result, values, lses):
    """Each path's part is rounded before the parts are merged, so an output may be two units off."""
    out, lse = result
    expected = np.broadcast_to(np.asarray(values)[..., None], out.shape)
    np.testing.assert_allclose(out.astype(FP32), expected, rtol=2 * float(ml_dtypes.finfo(out.dtype).eps))
    np.testing.assert_allclose(lse, np.broadcast_to(lses, lse.shape), rtol=2e-6, atol=1e-5)


@EVERY_WAY
def test_garbage_in_unused_slots_changes_no_bit(memory, way):
    case = dual_case((101, 113, 0, 191), tokens=2, prefix=SHARED, garbage=0, unused_entry=0)
    clean = DualCall(Target(None, memory), case, **way).run()
    case.expected.check(*clean)
    for garbage, entry in [(math.nan, -1), (math.inf, 2**31 - 1), (ml_dtypes.finfo(BF16).max, -(2**31))]:
        call = DualCall(Target(None, memory), case.but(garbage=garbage, unused_entry=entry), **way)
        assert_same_bits(call.run(), clean)


@WITH_MLA_TOO
@pytest.mark.parametrize("empty_lse", [-np.inf, np.inf])
def test_empty_requests_and_splits_leave_nothing_stale(memory, way, empty_lse):
    case = probe([np.ones(SHARED), [], np.ones(4000)], capacity=200)
    result = call_of(memory, case, way, splits=32, empty_lse=empty_lse).run()
    assert_rows(
        result, np.reshape([1, 0, 1], (3, 1, 1)), np.reshape([np.log(SHARED), empty_lse, np.log(4000)], (3, 1, 1))
    )


@WITH_MLA_TOO
def test_every_request_empty_and_none_at_all(memory, way):
    call = call_of(memory, probe([np.ones(SHARED)] * 2), way)
    call["kv_lengths"][...] = 0
    assert_rows(call.run(), 0, -np.inf)
    if "newest" not in way:  # a ring has a group for each request
        batched = call.arguments.keys() & {"q", "q_latent", "q_rope", "page_table", "kv_lengths", "out", "lse"}
        out, lse = call.run(**{name: call[name][:0] for name in batched})
        assert out.size == lse.size == 0


@WITH_MLA_TOO
@pytest.mark.parametrize("dtype", [BF16, FP16], ids=str)
@pytest.mark.parametrize("sign", [-1, 1])
def test_extreme_logits_and_sums(memory, way, sign, dtype):
    """Every raw score is 131072 in size, and every sum passes the range of fp16."""
    case = probe([np.full(200, 1024)] * 2, dtype=dtype)
    for queries, keys in zip(case.queries, case.keys, strict=True):
        queries[..., 512:], keys[:, 512:] = 32, 64 * sign
    assert_rows(call_of(memory, case, way).run(), 1024, sign * 131072 * PROBE_SCALE + math.log(200))


@WITH_MLA_TOO
@pytest.mark.parametrize("splits", [1, 8])
def test_sink_logit_counts_once_over_all_paths(memory, way, splits):
    sinks = np.array([math.log(512), math.log(1536), -np.inf, np.inf], FP32)
    result = call_of(memory, probe([np.ones(512)] * 2, 4, sink_logits=sinks), way, splits=splits).run()
    assert_rows(result, [0.5, 0.25, 1, 0], np.log([1024, 2048, 512, np.inf]))


@pytest.mark.parametrize("span", ["prefix", "shared_prefix", "newest", "mla"])
def test_the_keys_on_both_sides_of_a_boundary_count_once(memory, span):
    """Only those two have a value, so one that is lost or repeated changes the output by a third or more."""
    for edge in (63, 64, 65, 127, 128, 129):
        first_after = 200 - edge if span == "newest" else edge
        values = 200 * np.eye(200)[first_after - 1] + 400 * np.eye(200)[first_after]
        assert_rows(call_of(memory, probe([values] * 2), {span: edge}).run(), 3, math.log(200))


@EVERY_WAY
@pytest.mark.parametrize("heads", [1, 10, 65])
def test_each_head_has_its_own_weights(memory, way, heads):
    gains = np.arange(1, heads + 1)
    result = call_of(memory, probe([np.ones(130)] * 2, heads, 3), way, gains, splits=2).run()
    assert_rows(result, gains, np.log([[128], [129], [130]]))


@WITH_MLA_TOO
def test_each_call_uses_its_own_scale(memory, way):
    is_hot = np.arange(200) % 2
    call = call_of(memory, probe([is_hot] * 2, logits=[is_hot] * 2), way)
    for gain in (1, 3):
        weight = math.exp(gain)
        assert_rows(call.run(scale=gain * PROBE_SCALE), weight / (weight + 1), math.log(100 * weight + 100))


@pytest.mark.parametrize("name", ["q", "q_rope", "w_k", "w_v", "out"])
def test_misaligned_tensor_is_served_or_refused(memory, name):
    case = dual_case((150, 120), prefix=SHARED)
    call = DualCall(Target(None, memory), case, prefix=64)
    call.arguments[name] = memory.put(memory.get(call[name]), shift=1)
    if memory.on_gpu:
        with pytest.raises((ValueError, NotImplementedError), match=name):
            call.launch()
        call.assert_nothing_written()
    else:
        case.expected.check(*call.run())


def test_expansion_writes_only_the_positions_that_it_holds(memory):
    call = DualCall(Target(None, memory), dual_case((30, 0, 5)), newest=16, spare=4)
    assert memory.get(call["expanded"].held).tolist() == [[10, 30], [0, 0], [0, 5]]
    for rows in memory.get_all([call["expanded"].k, call["expanded"].v]):
        assert (bits(rows) != -1).any(axis=(2, 3)).sum(axis=1).tolist() == [20, 0, 5]


@pytest.mark.parametrize(("batch", "tokens"), [(65537, 1), (1, 65537)])
@pytest.mark.parametrize("span", ["prefix", "shared_prefix", "newest"])
def test_more_work_than_a_grid_dimension_holds(gpu_memory, span, batch, tokens):
    """A request has two keys: one of value 0 that all share, and one whose value is twice its number."""
    memory, numbers = gpu_memory, np.arange(batch, dtype=np.int32) % 120
    cache = lt.LatentCache(memory.put(np.broadcast_to(2 * np.arange(120).astype(FP16)[:, None, None], (120, 1, 576))))
    table, lengths = memory.put(np.stack([0 * numbers, numbers + (batch == 1)], 1)), memory.put(np.full(batch, 2))
    w = memory.put(np.full((1, 512, WIDTH), 1 / 512, FP16))
    q = memory.put(np.zeros((batch, tokens, 1, 2 * WIDTH), FP16))
    expanded = None
    if span == "prefix":
        expanded = lt.ExpandedCache.of_prefix(cache, table[0], 1, w, w)
    elif span == "newest":
        expanded = lt.ExpandedCache.of_newest(cache, table, lengths, 1, w, w, capacity=1)
    inputs = q[..., :WIDTH], q[..., WIDTH:], w, w, cache, table, lengths, expanded
    result = lt.dual_path_mla(*inputs, scale=1, causal=False, shared_prefix=int(span == "shared_prefix"))
    assert_rows(memory.get_all(result), (numbers + (batch == 1))[:, None, None], math.log(2))
