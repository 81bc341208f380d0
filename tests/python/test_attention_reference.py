"""The reference of `lt.attention` agrees with PyTorch and with the definitions, worked one weight at a time."""

import itertools
import math

import numpy as np
import pytest
from attention_cases import MIX, random_case
from memory import BF16, FP32, bits
from storage import E4M3

from latentia import reference
from latentia.reference._dropout import philox

pytestmark = pytest.mark.attention

BATCH, TOKENS, LENGTH, HEADS, KV_HEADS = 2, 70, 96, 6, 2


@pytest.fixture
def qkv():
    generator = np.random.default_rng(0)
    shapes = [(TOKENS, HEADS, 8), (LENGTH, KV_HEADS, 8), (LENGTH, KV_HEADS, 5)]
    return [generator.standard_normal((BATCH, *shape)) for shape in shapes]


def assert_equal(actual, expected):
    for one, other in zip(actual, expected, strict=True):
        np.testing.assert_allclose(one.reshape(other.shape), other, atol=1e-12)


@pytest.mark.parametrize("causal", [False, True])
def test_agrees_with_pytorch(qkv, causal):
    torch = pytest.importorskip("torch")
    q, k, v = (torch.from_numpy(values).transpose(1, 2) for values in qkv)
    attended = torch.nn.functional.scaled_dot_product_attention(q, k, v, is_causal=causal, enable_gqa=True)
    out, _ = reference.attention(*qkv, causal=causal, align="top_left")
    assert_equal([out], [attended.transpose(1, 2).numpy()])


def test_every_option_at_once_by_the_definitions(qkv):
    generator = np.random.default_rng(1)
    q, k, v = qkv[0], qkv[1].astype(E4M3), qkv[2].astype(E4M3)
    slopes, bias = generator.random((BATCH, HEADS)), generator.standard_normal((HEADS, TOKENS, LENGTH))
    sinks, k_scale, v_scale = generator.random(HEADS), generator.random((BATCH, KV_HEADS)), generator.random(KV_HEADS)
    lengths, starts, seed, offset = np.array([96, 80]), np.array([3, 0]), 5 << 32 | 6, 7 << 32 | 8
    mask = {"causal": True, "window": 9, "sink_tokens": 2, "kv_lengths": lengths, "kv_starts": starts}
    changes = {"scale": 0.7, "softcap": 2.0, "alibi_slopes": slopes, "bias": bias, "sink_logits": sinks}
    dropout = {"dropout": 0.25, "dropout_seed": seed, "dropout_offset": offset}
    out, lse = reference.attention(q, k, v, k_scale=k_scale, v_scale=v_scale, **mask, **changes, **dropout)

    for request, token, head in itertools.product(range(BATCH), (0, 30, 69), range(HEADS)):
        own, kv_head, start = token + lengths[request] - TOKENS, head // 3, starts[request]
        numerator, denominator = 0, math.exp(sinks[head])
        for key in {start, start + 1, *range(own - 8, own + 1)}:
            product = q[request, token, head] @ k[request, key, kv_head].astype(float) * k_scale[request, kv_head]
            logit = 2 * math.tanh(0.7 * product / 2) - slopes[request, head] * (own - key) + bias[head, token, key]
            denominator += math.exp(logit)
            words = philox((key // 16 * 4 + key // 2 % 4, token, request * HEADS + head, 8), (6, 5 + 7))
            if words[key // 8 % 2 * 2 + key % 2] >= 2**30:
                numerator += math.exp(logit) / 0.75 * v[request, key, kv_head].astype(float) * v_scale[kv_head]
        np.testing.assert_allclose(out[request, token, head], numerator / denominator, atol=1e-12)
        assert lse[request, token, head] == pytest.approx(math.log(denominator), abs=1e-12)


def test_packed_and_paged_forms_are_the_batch(qkv):
    q, k, v = qkv
    bias = np.random.default_rng(2).standard_normal((BATCH, HEADS, TOKENS, LENGTH))
    expected = reference.attention(q, k, v, causal=True, bias=bias)
    ragged = {"causal": True, "q_offsets": np.array([0, 70, 140]), "bias": np.concatenate(bias, axis=1)}
    q, k, v = map(np.concatenate, qkv)
    assert_equal(reference.attention(q, k, v, kv_offsets=np.array([0, 96, 192]), **ragged), expected)
    pages = [rows.reshape(8, 24, KV_HEADS, -1)[::-1] for rows in (k, v)]
    paging = {"page_table": np.arange(8)[::-1].reshape(2, 4), "kv_lengths": np.array([96, 96])}
    assert_equal(reference.attention(q, *pages, **paging, **ragged), expected)


def test_keys_that_tie_at_a_huge_logit_share_the_weight():
    out, _ = reference.attention(np.ones((1, 1, 1, 1)), np.full((1, 2, 1, 1), 1e20), np.reshape([1.0, 3], (1, 2, 1, 1)))
    assert out.item() == 2


@pytest.mark.parametrize(
    ("counter", "key", "words"),
    [
        ((0,) * 4, (0,) * 2, [0x6627E8D5, 0xE169C58D, 0xBC57AC4C, 0x9B00DBD8]),
        ((2**32 - 1,) * 4, (2**32 - 1,) * 2, [0x408F276D, 0x41C83B0E, 0xA20BC7C6, 0x6D5451FD]),
    ],
    ids=["zeros", "ones"],
)
def test_philox_gives_its_authors_known_answers(counter, key, words):
    assert philox(counter, key).tolist() == words


def test_dropout_keeps_its_share():
    keeps = reference.dropout_keeps(0.3, 1, 0, request=0, heads=4, tokens=np.arange(100), positions=np.arange(500))
    assert keeps.mean() == pytest.approx(0.7, abs=0.005)


def test_failure_says_where_the_result_is_wrong():
    expected = random_case(**MIX).expected
    out, lse = expected.out.astype(BF16), expected.lse.astype(FP32)
    expected.check(out, lse)
    out[9:17, 2:, 32:] = np.nan
    bits(out)[-1, 1] = -1
    lse[0, 3] += 1e-3
    with pytest.raises(AssertionError) as failure:
        expected.check(out, lse)
    for words in [
        "out: 576 of 47104 are wrong, in requests 1,6",
        "request 1 (q 140, kv 330) tokens 8-15, heads 2-3, channels 32-63: 512 wrong, 512 NaN;",
        "request 6 (q 37, kv 37) tokens 36, heads 1, channels 0-63: 64 wrong, 64 unwritten",
        "request 0 (q 1, kv 450) tokens 0, heads 3: 1 wrong;",
    ]:
        assert words in str(failure.value)
