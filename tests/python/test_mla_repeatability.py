"""The same call gives the same bits, and with `batch_invariant` so does a request in any batch."""

import functools

import pytest
from calls import Call
from cases import random_case
from memory import FP16, FP32, assert_same_bits

SUBJECTS = range(4)
PREFILL, NO_QUERIES, LONGER_QUERY, FILLER = 4, 5, 6, 7
SHAPES = {
    "5_heads": {"heads": 5, "tokens": 1, "longest": 4097},
    "16_heads": {"heads": 16, "tokens": 1, "longest": 8192},
    "16_heads_2_tokens": {"heads": 16, "tokens": 2, "longest": 2500, "dtype": FP16},
    "16_heads_3_tokens": {"heads": 16, "tokens": 3, "longest": 1500, "page_size": 1},
    "128_heads": {"heads": 128, "tokens": 1, "longest": 2100},
    "window_and_sinks": {"heads": 20, "tokens": 2, "longest": 2500, "window": 900, "sink_tokens": 4, "sinks": FP32},
}


@functools.lru_cache(maxsize=2)
def requests_of(shape):
    """Four subjects, from short to long, and then the company that they are given."""
    options = dict(SHAPES[shape])
    tokens, longest = options.pop("tokens"), options.pop("longest")
    lengths = (3, 64, 777, longest, 200, 90, 333, 21)
    return random_case(lengths, tokens=(tokens,) * 4 + (13, 0, tokens + 1, tokens), **options)


@functools.lru_cache(maxsize=12)
def batch_of(shape, requests):
    return requests_of(shape).select(requests)


@pytest.mark.parametrize("shape", SHAPES)
@pytest.mark.parametrize(
    "batches",
    [
        [(subject,) for subject in SUBJECTS],
        [(3, 2, 1, 0), (FILLER, 2, 2, 0, 1)],
        [(FILLER,) * 70 + (2, 0, 3) + (FILLER,) * 70 + (1,)],
        [(PREFILL, 3, NO_QUERIES, 0, 2, 1), (1, LONGER_QUERY, 2, 0)],
    ],
    ids=["alone", "at_other_positions", "in_a_large_batch", "among_other_query_lengths"],
)
def test_batch_invariant_request_has_the_same_bits(target, batches, shape):
    """The output is fp32 so that a rounding to 16 bits cannot hide another order of summation."""
    options = {"batch_invariant": True, "out_dtype": FP32}
    first = batch_of(shape, tuple(SUBJECTS))
    expected = target.run(first, **options)
    for requests in batches:
        batch = batch_of(shape, requests)
        result = target.run(batch, **options)
        for position, request in enumerate(requests):
            if request in SUBJECTS:
                assert_same_bits(batch.rows_of(position, result), first.rows_of(request, expected))


@pytest.mark.parametrize("out_dtype", [None, FP32], ids=["16_bit", "fp32"])
@pytest.mark.parametrize("shape", SHAPES)
def test_batch_invariant_result_is_right_and_ignores_splits(target, shape, out_dtype):
    case = batch_of(shape, tuple(SUBJECTS))
    expected = target.check(case, batch_invariant=True, out_dtype=out_dtype)
    for splits in (1, 3, 32):
        assert_same_bits(target.run(case, batch_invariant=True, out_dtype=out_dtype, splits=splits), expected)


def test_batch_invariant_result_ignores_the_width_of_the_page_table(target):
    case = random_case((1300, 70))
    options = {"batch_invariant": True, "out_dtype": FP32}
    assert_same_bits(target.run(case.but(capacity=9000), **options), target.run(case, **options))


@pytest.mark.parametrize("heads", [16, 128])
def test_same_call_gives_the_same_bits_whatever_the_workspace_holds(target, heads):
    call = Call(target, random_case((1500, 3, 0, 700), heads), out_dtype=FP32)
    first = call.run()
    assert_same_bits(call.run(), first)
    for byte in (0, 0x7F):
        call["workspace"][...] = byte
        assert_same_bits(call.run(), first)


@pytest.mark.parametrize("splits", [1, 4])
def test_output_can_be_the_next_query_without_a_wait(target, splits):
    """Consecutive GPU kernels overlap, so each must wait before it reads its inputs or reuses the workspace."""
    case = random_case((900, 65, 300))
    call = Call(target, case, splits=splits)
    outs = [target.memory.blank((3, 1, 16, 512), case.q.dtype) for _ in range(8)]

    def chain(after_each):
        for query, out in zip([call["q_latent"], *outs], outs, strict=False):
            after_each(call.launch(q_latent=query, out=out))
        return target.memory.get_all(outs)

    without_waits = chain(after_each=lambda result: None)
    assert_same_bits(without_waits, chain(after_each=target.memory.get_all))
