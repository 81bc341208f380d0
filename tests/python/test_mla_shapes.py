"""Random inputs of every shape, type and layout, against the float64 reference."""

import numpy as np
import pytest
from calls import Call
from cases import WIDTHS, random_case
from memory import BF16, FP16, FP32, assert_same_bits

import latentia as lt

UNEVEN = (1, 64, 333, 130)
DTYPES = pytest.mark.parametrize("dtype", [BF16, FP16], ids=str)


@pytest.mark.parametrize("heads", [1, 2, 5, 8, 10, 16, 20, 32, 40, 64, 65, 128])
def test_any_head_count(target, heads):
    target.check(random_case(UNEVEN, heads))


@pytest.mark.parametrize(
    ("heads", "tokens"),
    [(1, 3), (1, 150), (5, 7), (8, 4), (10, 2), (16, 2), (16, 3), (16, 33), (20, 3), (28, 2), (65, 3), (128, 2)],
)
def test_several_query_tokens(target, heads, tokens):
    case = random_case((tokens, 2, 257, 192), heads, tokens)
    target.check(case)
    target.check(case, splits=3)


@pytest.mark.parametrize("heads", [5, 16, 128])
@pytest.mark.parametrize("tokens", [(1, 1, 1, 1, 1), (0, 3, 0, 1, 0), (2, 5, 1, 4, 3)], ids=str)
def test_ragged_queries(target, heads, tokens):
    target.check(random_case((70, 3, 0, 300, 128), heads, tokens))


@pytest.mark.parametrize("heads", [2, 16])
def test_long_prefill_among_decodes(target, heads):
    target.check(random_case((900, 260, 65, 9, 500, 1), heads, (1, 200, 1, 0, 37, 1)))


def test_max_q_len_may_overstate(target):
    target.check(random_case((70, 200), 16, (2, 1), max_q_len=3))


@pytest.mark.parametrize("heads", [16, 128])
@pytest.mark.parametrize("page_size", [1, 2, 8, 16, 53, 64, 256])
def test_any_page_size(target, page_size, heads):
    target.check(random_case((1, 53, 256, 531), heads, page_size=page_size))


@DTYPES
@pytest.mark.parametrize("widths", [*WIDTHS, (512, 16), (256, 24)], ids=str)
@pytest.mark.parametrize(("heads", "tokens", "page_size"), [(16, 1, 64), (40, 2, 8)])
def test_every_width(target, heads, tokens, page_size, widths, dtype):
    case = random_case(UNEVEN, heads, tokens, widths=widths, dtype=dtype, page_size=page_size)
    target.check(case, splits=1)
    target.check(case, splits=3)


def test_rotary_query_may_be_zero_wide(target):
    case = random_case(UNEVEN, widths=(512, 0))
    call = Call(target, case)
    case.expected.check(*call.run(q_rope=call["q_latent"][..., :0]))


@DTYPES
@pytest.mark.parametrize("splits", [1, 4])
def test_fp32_output_is_not_rounded_on_the_way(target, splits, dtype):
    out, _ = target.check(random_case(UNEVEN, 20, 2, dtype=dtype), out_dtype=FP32, splits=splits)
    assert (out[1:].astype(dtype).astype(FP32) != out[1:]).mean() > 0.9


@pytest.mark.parametrize("page_size", [1, 16, 64])
@pytest.mark.parametrize("layout", ["fused", "padded", "transposed"])
def test_strided_tensors(target, layout, page_size):
    case = random_case(UNEVEN, 10, 3, page_size=page_size)
    target.check(case, layout=layout, splits=1)
    target.check(case, layout=layout, splits=2, out_dtype=FP32)


@pytest.mark.parametrize("layout", ["fused", "padded", "transposed"])
def test_strided_ragged_queries(target, layout):
    target.check(random_case(UNEVEN, 64, (1, 0, 3, 2)), layout=layout)


def test_requests_may_share_one_query_and_one_page_table(target):
    first = random_case((300,), 10, 2)
    case = first.but(queries=first.queries * 3, keys=[first.keys[0][:length] for length in (300, 2, 129)])
    q_latent, q_rope = case.split(target.memory.put_broadcast(first.q, case.q.shape))
    table = target.memory.put_broadcast(first.page_table, case.page_table.shape)
    cache = lt.LatentCache(target.memory.put(first.pool))
    case.expected.check(*Call(target, case).run(q_latent=q_latent, q_rope=q_rope, cache=cache, page_table=table))


def test_lse_with_the_heads_outermost(target):
    case = random_case(UNEVEN, 10, 3)
    call = Call(target, case)
    for splits in (1, 2):
        lse = target.memory.blank((4, 10, 3), FP32).swapaxes(1, 2)
        case.expected.check(*call.run(lse=lse, splits=splits, workspace=None))


@pytest.mark.parametrize("page_size", [1, 64])
@pytest.mark.parametrize("widths", [(512, 64), (256, 32)], ids=str)
def test_rotary_values_in_a_tensor_of_their_own(target, widths, page_size):
    case = random_case(UNEVEN, 16, 2, widths=widths, page_size=page_size)
    target.check(case, separate_rope=True)
    target.check(case, separate_rope=True, layout="padded")


@pytest.mark.parametrize("page_size", [2, 64])
def test_int64_indices_give_the_bits_of_int32(target, page_size):
    case = random_case(UNEVEN, 16, (1, 2, 0, 3), starts=(0, 5, 70, 64), page_size=page_size)
    assert_same_bits(target.run(case, index_dtype=np.int64), target.check(case))


@pytest.mark.parametrize("heads", [16, 128])
@pytest.mark.parametrize("splits", [1, 2, 7, 32, 200])
def test_forced_splits(target, heads, splits):
    target.check(random_case((1100, 0, 65, 640), heads), splits=splits)


@pytest.mark.parametrize(("heads", "length"), [(8, 20_001), (16, 9000), (128, 4097)])
def test_one_long_request(target, heads, length):
    target.check(random_case((length,), heads))


@pytest.mark.parametrize(("batch", "heads", "tokens"), [(131, 128, 1), (300, 16, 1), (517, 5, 2)])
def test_large_uneven_batch(target, batch, heads, tokens):
    lengths = 3000 // np.random.default_rng(batch).permutation(np.arange(1, batch + 1))
    lengths[::17] = 0
    target.check(random_case(tuple(lengths.tolist()), heads, tokens, page_size=16))


def test_large_ragged_batch(target):
    generator = np.random.default_rng(0)
    lengths, tokens = (tuple(generator.integers(0, limit, 270).tolist()) for limit in (90, 4))
    target.check(random_case(lengths, 10, tokens, page_size=16))


@DTYPES
@pytest.mark.parametrize("scale", [1e-4, 0.5])
def test_flat_and_peaked_weights(target, scale, dtype):
    target.check(random_case((700, 90), 32, dtype=dtype, scale=scale))


def test_inputs_are_left_unchanged(target):
    call = Call(target, random_case(UNEVEN, 16, 2, sinks=FP32))
    inputs = [call[name] for name in ("q_latent", "q_rope", "page_table", "kv_lengths", "sink_logits")]
    inputs.append(call["cache"].data)
    before = target.memory.get_all(inputs)
    call.run()
    assert_same_bits(target.memory.get_all(inputs), before)
