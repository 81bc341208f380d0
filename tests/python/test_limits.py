"""Each stated size limit is served, and one past it is refused by name before anything is allocated or read."""

import math

import attention_cases
import cases
import numpy as np
import pytest
from memory import FP16, FP32

import latentia as lt

MOST_TOKENS, MOST_COUNT, MOST_WIDTH = 2**29, 2**31 - 1, 2**20


def zeros(*shape, dtype=FP16):
    """Only the last dimension takes memory, which is not touched."""
    return np.broadcast_to(np.zeros(shape[-1], dtype), shape)


def mla(batch=1, tokens=1, heads=1, pages=1, page_size=1, row=8):
    cache = lt.LatentCache(zeros(pages, page_size, row), rope_dim=0)
    lengths = zeros(batch, dtype=np.int32)
    return lt.plan_mla(zeros(batch, tokens, heads, row), None, cache, lengths[:, None], lengths, scale=1)


def packed_mla(max_q_len):
    cache, offsets = lt.LatentCache(zeros(1, 1, 8), rope_dim=0), zeros(2, dtype=np.int32)
    packing = {"q_offsets": offsets, "max_q_len": max_q_len}
    return lt.plan_mla(zeros(1, 1, 8), None, cache, offsets[None], offsets[:1], scale=1, **packing)


def sparse_mla(tokens=1, slots=1, top_k=1):
    cache = lt.LatentCache(zeros(slots, 1, 8), rope_dim=0)
    return lt.plan_sparse_mla(zeros(tokens, 1, 8), None, cache, zeros(tokens, top_k, dtype=np.int32), scale=1)


def attention(tokens=1, heads=1, keys=1, width=8):
    k = zeros(1, keys, 1, width)
    return lt.plan_attention(zeros(1, tokens, heads, width), k, k)


def dual_path_mla(tokens=1, heads=1):
    cache, w, lengths = lt.LatentCache(zeros(1, 1, 8), rope_dim=0), zeros(heads, 8, 8), zeros(1, dtype=np.int32)
    return lt.plan_dual_path_mla(zeros(1, tokens, heads, 8), None, w, w, cache, lengths[None], lengths, None, scale=1)


def q8_matmul(tokens=1, blocks=1):
    w = lt.Q8Matrix.from_blocks(np.zeros((1, 34 * blocks), np.uint8))
    return lt.plan_q8_matmul(zeros(tokens, 32 * blocks), w)


@pytest.mark.parametrize(
    ("plan", "size", "most", "message"),
    [
        (mla, "tokens", MOST_TOKENS, f"q_latent .* at most {MOST_TOKENS}"),
        (mla, "heads", MOST_COUNT, f"q_latent .* at most {MOST_COUNT}"),
        (mla, "pages", MOST_COUNT, f"cache.data .* at most {MOST_COUNT}"),
        (mla, "page_size", MOST_TOKENS, f"cache.data .* at most {MOST_TOKENS}"),
        (mla, "row", MOST_WIDTH, f"cache.data .* at most {MOST_WIDTH}"),
        (lambda heads: mla(2**10, 2**10, heads), "heads", 2**11 - 1, f"q_latent .* at most {MOST_COUNT}"),
        (packed_mla, "max_q_len", MOST_TOKENS, f"max_q_len .* to {MOST_TOKENS}"),
        (sparse_mla, "tokens", MOST_COUNT, f"q_latent .* at most {MOST_COUNT}"),
        (sparse_mla, "slots", MOST_COUNT, f"cache.data .* at most {MOST_COUNT}"),
        pytest.param(
            sparse_mla, "top_k", MOST_TOKENS, f"indices .* at most {MOST_TOKENS}", marks=pytest.mark.gigabytes
        ),
        (attention, "tokens", MOST_TOKENS, f"q .* at most {MOST_TOKENS}"),
        (attention, "keys", MOST_TOKENS, f"k .* at most {MOST_TOKENS}"),
        (attention, "width", MOST_WIDTH, f"k .* at most {MOST_WIDTH}"),
        (lambda heads: attention(2**20, heads), "heads", 2**11 - 1, f"q .* at most {MOST_COUNT}"),
        (dual_path_mla, "tokens", MOST_TOKENS, f"q .* at most {MOST_TOKENS}"),
        (lambda heads: dual_path_mla(2**20, heads), "heads", 2**11 - 1, f"q .* at most {MOST_COUNT}"),
        (q8_matmul, "tokens", MOST_COUNT, f"x .* at most {MOST_COUNT}"),
        (q8_matmul, "blocks", MOST_WIDTH // 32, f"columns; .* to {MOST_WIDTH}"),
    ],
    ids=lambda value: getattr(value, "__name__", str(value)).split()[0],
)
def test_limit_is_planned_and_one_more_is_refused(plan, size, most, message):
    assert plan(**{size: most}).kernel.startswith("cpu")
    with pytest.raises(ValueError, match=message):
        plan(**{size: most + 1})


def test_strides_that_overflow_64_bits_are_refused():
    """CuPy exports a negative stride as one like this."""
    lse = np.lib.stride_tricks.as_strided(zeros(1, dtype=FP32), (2, 1), (2**62 - 4, 4))
    with pytest.raises(ValueError, match=r"lse .* must fit in 64 bits"):
        lt.merge([(zeros(2, 1, 8), lse)])


def check_longest_request(call, case):
    """Every entry of the table names the one page, whose key j has the value j."""
    memory, page = call.memory, case.page_table[0, 0]
    table = memory.put(np.full((1, MOST_TOKENS // case.page_size), page, np.int32))
    longest = {"page_table": table, "kv_lengths": memory.put(np.array([MOST_TOKENS])), "workspace": None}
    result = call.run(**longest, window=4, sink_tokens=4)
    cases.assert_rows(result, (sum(range(4)) + sum(range(124, 128))) / 8, math.log(8))


def test_last_position_of_the_longest_request(target):
    case = cases.probe([np.arange(2048) % 128], dtype=target.dtypes[0], page_size=2048)
    check_longest_request(target.call(case), case)


@pytest.mark.attention
def test_last_position_of_the_longest_request_of_attention(target):
    case = attention_cases.probe([np.arange(2048) % 128], page_size=2048)
    check_longest_request(target.call(case), case)
