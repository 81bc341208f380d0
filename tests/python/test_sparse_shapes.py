"""`lt.sparse_mla` on random values, over every way to store keys and every size and layout of its tensors."""

import numpy as np
import pytest
from calls import EVERY_SCHEDULE, SCHEDULES
from memory import BF16, FP16, FP32, assert_same_bits
from sparse_cases import Draw, Ragged, random_case
from storage import FORMATS, FP8_584, FP8_640_BLOCKS, FP8_656, FP8_FORMATS, PLAIN_BF16, PLAIN_FP16, VARIANTS, each

import latentia as lt

pytestmark = pytest.mark.sparse


@each(VARIANTS)
def test_every_way_to_store_keys(target, storage):
    case = random_case(storage, (2, 2), 20, Draw(150), Draw(70, "tokens", page_size=2), sinks=FP32)
    target.check(case, max_logits=True)


@each(FORMATS)
def test_head_counts(target, storage):
    """The formats share out the counts from 1 to 130."""
    for heads in {1, 8, 16, 64, 128, *range(1 + FORMATS.index(storage), 131, len(FORMATS))}:
        target.check(random_case(storage, (2,), heads, Draw(70), sinks=FP32), splits=1 + heads % 2, max_logits=True)


@each(FORMATS)
def test_list_lengths(target, storage):
    for top_k in (0, 1, 63, 65, 192, 2048):
        target.check(random_case(storage, (2, 1), 16, Draw(top_k, skipped=0)), max_logits=True)


@each(FORMATS)
def test_every_schedule_finishes_round_tile_boundaries(target, storage):
    case = random_case(storage, (6,), 8, Draw(1025, (255, 256, 0, 257, 1025, 0)), Draw(65, (0, 64, 65, 1, 63, 0)))
    for options in ({"splits": 2}, {"splits": 32}, *EVERY_SCHEDULE.values()):
        target.check(case, max_logits=True, **options)


@pytest.mark.parametrize(
    "shape",
    [
        pytest.param((FP8_656, (401,), 40, Draw(130, "tokens")), id="401_tokens"),
        pytest.param((FP8_584, (230, 2), 4, Draw(70, "requests", True), Draw(100, "tokens")), id="460_tokens"),
        pytest.param(
            (PLAIN_BF16, (420,), 3, Draw(2048, (3, 0, 70, 1) * 52 + (2048,) * 2 + (9, 0) * 105)), id="two_long"
        ),
        pytest.param((FP8_656, Ragged((2600, 0, 1, 2500)), 1, Draw(70, "tokens", True)), id="5101_tokens"),
    ],
)
def test_many_query_tokens_with_uneven_counts(target, shape):
    case = random_case(*shape, sinks=FP32)
    for options in ({}, {"batch_invariant": True}):
        target.check(case, max_logits=True, **options)


@each([PLAIN_BF16, FP8_656, FP8_584])
@pytest.mark.parametrize("layout", ["fused", "padded", "transposed"])
def test_strides_and_64_bit_indices(target, storage, layout):
    case = random_case(storage, (3, 2), 10, Draw(100, "tokens", True), Draw(9, "requests"))
    target.check(case, layout=layout, index_dtype=np.int64, max_logits=True)


@pytest.mark.parametrize("rope_dim", [0, 8, 40])
def test_narrower_rotary_part(target, rope_dim):
    case = random_case(PLAIN_BF16.but(widths=(512, rope_dim)), (3,), 20, Draw(100))
    target.check(case)
    target.check(case, separate_rope=True)


@pytest.mark.parametrize("shared", [(1, 1), (3, 1), (1, 2)], ids=["by_all", "by_tokens", "by_requests"])
def test_indices_and_counts_may_be_broadcast(target, shared):
    case = random_case(FP8_656, (3, 2), 10, Draw(100, "tokens"))
    listed = case.lists[0]
    given = {name: getattr(listed, name)[: shared[0], : shared[1]] for name in ("indices", "counts")}
    whole = {name: np.broadcast_to(values, getattr(listed, name).shape) for name, values in given.items()}
    tensors = {name: target.memory.put_broadcast(values, whole[name].shape) for name, values in given.items()}
    case = case.but_lists(**whole)
    case.expected.check(*target.call(case).run(**tensors))


def test_fp8_584_takes_its_query_whole(target):
    case = random_case(FP8_584, (2, 2), 20, Draw(100))
    call = target.call(case)
    case.expected.check(*call.run(q_latent=target.memory.put(case.q), q_rope=None))


@each(FORMATS)
def test_cache_may_have_a_head_axis(target, storage):
    call = target.call(random_case(storage, (3,), 4, Draw(70)))
    cache = call["cache"]
    assert_same_bits(call.run(cache=lt.LatentCache(cache.data[:, :, None], cache.format, cache.scale)), call.run())


@pytest.mark.parametrize(("groups", "shape"), [(4, (-1, 4)), (1, (-1,)), (1, (-1, 16))], ids=str)
def test_block_scales_may_be_flat(target, groups, shape):
    case = random_case(FP8_640_BLOCKS.but(groups=groups), (3,), 4, Draw(70))
    call = target.call(case)
    cache = call["cache"]
    case.expected.check(*call.run(cache=lt.LatentCache(cache.data, cache.format, cache.scale.reshape(shape))))


@SCHEDULES
def test_tokens_outside_every_request_are_not_written(target, options):
    case = random_case(FP8_656, (7,), 10, Draw(300, "tokens")).but(q_offsets=np.array([1, 3, 3, 5]))
    result = target.run(case, max_logits=True, **options)
    for array, exact in zip(result, (case.expected.out, case.expected.lse, case.expected.max_logits), strict=True):
        assert (array[[0, 5, 6]].view(np.int8) == -1).all()
        array[[0, 5, 6]] = exact[[0, 5, 6]]
    case.expected.check(*result)


@pytest.mark.parametrize("out_dtype", [None, FP32], ids=str)
@each([PLAIN_FP16, FP8_584])
def test_call_makes_its_own_outputs(target, storage, out_dtype):
    case = random_case(storage, Ragged((1, 0, 3)), 5, Draw(300, paged=True))
    asked = None if out_dtype is None else target.memory.dtype(out_dtype)
    out, lse = target.call(case).run(out=None, lse=None, workspace=None, out_dtype=asked, max_q_len=3)
    assert (out.dtype, lse.dtype) == (case.q.dtype if out_dtype is None else out_dtype, FP32)
    case.expected.check(out, lse)


@each(FP8_FORMATS)
@pytest.mark.parametrize("dtype", [FP16, FP32], ids=str)
def test_cpu_takes_any_query_over_fp8(cpu_target, storage, dtype):
    cpu_target.check(random_case(storage.but(dtype=dtype), (3,), 19, Draw(150)), splits=2, max_logits=True)


@pytest.mark.parametrize("dtype", [BF16, FP16, FP32], ids=str)
@pytest.mark.parametrize("widths", [(7, 3), (256, 32), (1030, 130)], ids=str)
def test_cpu_takes_any_plain_width(cpu_target, widths, dtype):
    storage = PLAIN_BF16.but(dtype=dtype, widths=widths, groups=1)
    cpu_target.check(random_case(storage, (3,), 19, Draw(150), Draw(5)), splits=2)
