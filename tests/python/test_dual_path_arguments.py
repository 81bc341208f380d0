"""What `lt.dual_path_mla`, an expanded cache and the planner refuse, and what the planner chooses."""

import numpy as np
import pytest
from calls import Target
from cases import random_case
from dual_path_cases import DualCall, dual_case, with_prefix
from memory import BF16, FP16, bits

import latentia as lt

CASE = dual_case((100, 120, 90), prefix=64)


def call_in(memory, **options):
    return DualCall(Target(None, memory), CASE, **options)


def assert_refused(call, message, error=ValueError, **changes):
    with pytest.raises(error, match=message):
        call.launch(**changes)
    assert all((bits(array) == -1).all() for array in call.result())


def assert_bad_requests(call, requests, message):
    """Where values are checked the call raises. Elsewhere those requests are NaN."""
    if call.memory.checks_values:
        assert_refused(call, message)
    else:
        call.check_nan_rows(CASE.expected, requests)


@pytest.mark.parametrize(
    ("part", "shape", "dtype"),
    [
        ("k", (1, 64, 4, 128), BF16),
        ("k", (1, 64, 3, 192), BF16),
        ("k", (64, 4, 192), BF16),
        ("k", (1, 64, 4, 192), FP16),
        ("v", (1, 64, 4, 192), BF16),
        ("v", (1, 65, 4, 128), BF16),
        ("held", (2, 2), np.int32),
        ("held", (1, 2), np.int64),
        ("group_offsets", (3,), np.int32),
    ],
)
def test_an_expanded_cache_of_other_shapes(memory, part, shape, dtype):
    call = call_in(memory, prefix=64)
    setattr(call["expanded"], part, memory.blank(shape, dtype))
    assert_refused(call, rf"expanded\.{part} has")


@pytest.mark.parametrize(
    ("name", "shape", "dtype", "message"),
    [
        ("w_k", (4, 256, 128), BF16, "w_k has shape"),
        ("w_k", (4, 512, 64), BF16, "q has shape .* to match w_k"),
        ("w_v", (3, 512, 128), BF16, "w_v has shape"),
        ("w_v", (512, 128), BF16, "w_v has shape"),
        ("w_v", (4, 512, 128), FP16, "w_v has dtype"),
        ("q_rope", (3, 1, 4, 32), BF16, "q_rope has shape"),
        ("out", (3, 1, 4, 512), BF16, "out has shape"),
        ("workspace", (100,), np.uint8, "workspace has 100 bytes"),
    ],
)
def test_other_tensors(memory, name, shape, dtype, message):
    assert_refused(call_in(memory, prefix=64), message, **{name: memory.blank(shape, dtype)})


def test_options(memory):
    call = call_in(memory, newest=30)
    assert_refused(call, "shared_prefix is -1", shared_prefix=-1)
    assert_refused(call, "shared_prefix is 64; with expanded", shared_prefix=64)
    assert_refused(call, "context is -5", context=-5)
    assert_refused(call, "expanded is of type tuple", TypeError, expanded=(1, 2))
    assert_refused(call, "w_k has strides", w_k=memory.blank((4, 512, 256), BF16)[..., ::2])
    call["expanded"].span = "prefix"
    assert_refused(call, "expanded.k has 3 groups")
    call["expanded"].length = 31
    assert_refused(call, "expanded.length is 31")


def test_newest_positions_that_were_not_extended(memory):
    call = call_in(memory, newest=30)
    call["expanded"].held[1, 1] -= 1
    assert_bad_requests(call, 1, "expanded holds the positions from 90 to 119 for request 1")


def test_an_extension_that_leaves_a_gap(memory):
    call = call_in(memory, newest=30)
    call["expanded"].held[1, 1] -= 5
    call.extend(4)
    assert_bad_requests(call, 1, "expanded holds the positions from 116 to 120 for request 1")


@pytest.mark.parametrize("division", [{"prefix": 64}, {"shared_prefix": 64}])
@pytest.mark.parametrize("bad", [0, 1])
@pytest.mark.parametrize("length", [63, -1, 10**6])
def test_a_length_outside_the_prefix_or_the_table(memory, division, bad, length):
    call = call_in(memory, **division)
    call["kv_lengths"][bad] = length
    assert_bad_requests(call, bad, rf"kv_lengths\[{bad}\] is {length}")


def test_a_prefix_that_was_never_filled(memory):
    call = call_in(memory, prefix=64)
    call["expanded"].held[...] = -1
    assert_bad_requests(call, slice(None), "expanded holds the positions from -1")


@pytest.mark.parametrize("offsets", [(0, 4, 3), (1, 2, 3), (0, 1, 2), (0, -1, 3)])
def test_unruly_group_offsets(memory, offsets):
    call = call_in(memory, prefix=64, groups=(0, 1, 3))
    memory.write(call["expanded"].group_offsets, np.array(offsets, np.int32))
    assert_bad_requests(call, slice(None), "expanded.group_offsets gives group")


@pytest.mark.parametrize(("name", "index", "value"), [("page_table", (1, 1), 99), ("kv_lengths", 1, 10**6)])
def test_extending_from_bad_values(memory, name, index, value):
    call = call_in(memory, newest=30)
    good = int(call[name][index])
    call[name][index] = value
    if not memory.on_gpu:
        with pytest.raises(ValueError, match=name.removeprefix("kv_")):
            call.extend(4)
        call[name][index] = good
        CASE.expected.check(*call.run())
        return
    call.extend(4)
    call[name][index] = good
    if name == "page_table" or not memory.checks_values:
        call.check_nan_rows(CASE.expected, 1)


def test_the_helpers_check_their_sizes(memory):
    call = call_in(memory)
    cache, pages, weights = call["cache"], call["page_table"][0], (call["w_k"], call["w_v"])
    with pytest.raises(ValueError, match="length is 1000; it must be from 0 to 192"):
        lt.ExpandedCache.of_prefix(cache, pages, 1000, *weights)
    with pytest.raises(ValueError, match="capacity is 10"):
        lt.ExpandedCache.of_prefix(cache, pages, 64, *weights, capacity=10)
    with pytest.raises(ValueError, match="prefix is 200; it must be at most context"):
        lt.plan_expansion(cache, *weights, batch=4, context=100, prefix=200)
    with pytest.raises(ValueError, match="budget_bytes is -1"):
        lt.plan_expansion(cache, *weights, batch=4, context=100, budget_bytes=-1)


def test_mla_checks_its_shared_prefix(memory):
    case = with_prefix(random_case((100, 120), heads=8), 64)
    call = Target(None, memory).call(case, shared_prefix=64, splits=1)
    assert_refused(call, "shared_prefix is 100000", shared_prefix=100000)
    call["kv_lengths"][1] = 10
    if memory.checks_values:
        assert_refused(call, r"kv_lengths\[1\] is 10; it must be 0 or at least 64, the shared_prefix")
    else:
        call.check_nan_rows(case.expected, 1)


def test_the_planner(memory):
    weights = memory.put_broadcast(np.zeros((512, 128), BF16), (128, 512, 128))
    cache = lt.LatentCache.empty(1, 64, like=weights)

    def plan(**needs):
        return lt.plan_expansion(cache, weights, weights, **needs)

    decode = plan(batch=64, context=4096)
    assert (decode.length, decode.shared_prefix, decode.nbytes) == (0, 0, 0)
    assert decode.estimated_us == decode.latent_us
    assert plan(batch=2, q_len=512, context=16384).length >= 8192

    shared = {"batch": 256, "context": 8704, "prefix": 8192}
    free, bound = plan(**shared), plan(**shared, budget_bytes=200 << 20)
    assert free.length > 4096
    assert free.nbytes == free.length * 128 * 320 * 2
    assert bound.nbytes <= 200 << 20
    assert free.estimated_us < bound.estimated_us
    # A budget may leave too little gain to expand anything.
    assert (bound.nbytes > 0) == (bound.estimated_us < bound.latent_us)
    assert plan(**shared, budget_bytes=0).length == 0
