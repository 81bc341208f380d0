"""A million keys, of one page read over and over. Sums must not drift, and light keys must outweigh one heavy key."""

import math

import attention_cases
import cases
import numpy as np
import pytest
import sparse_cases
from attention_calls import AttentionTarget
from calls import Target
from memory import FP32
from storage import E4M3, FP8_584, FP8_656, PLAIN_BF16, each

import latentia as lt

PAGE = 64
HOT_LOGIT = 14
VALUES = np.where(np.arange(2 * PAGE) == PAGE, 0, 1.125)  # the second page starts with the heavy key
LOGITS = np.where(VALUES == 0, HOT_LOGIT, 0)
SPLITS = pytest.mark.parametrize("splits", [None, 1])


def orders_of_pages(memory):
    """Without the heavy key, and with it first and last. The CPU takes an eighth as many keys."""
    pages = np.arange(2**20 // PAGE // (1 if memory.on_gpu else 8))
    return [(pages == place).astype(np.int32) for place in (-1, 0, pages[-1])]


def check(result, order, unit=1):
    out, lse = result
    heavy = order.sum()
    light = len(order) * PAGE - heavy
    mass = light + heavy * math.exp(HOT_LOGIT)
    np.testing.assert_allclose(out[..., 0], unit * 1.125 * light / mass, rtol=2**-6)
    np.testing.assert_allclose(lse, math.log(mass), atol=2**-7)


def check_paged(call, case):
    memory = call.memory
    for order in orders_of_pages(memory):
        table, lengths = case.page_table[:, order], np.array([PAGE * len(order)], np.int32)
        check(call.run(page_table=memory.put(table), kv_lengths=memory.put(lengths), workspace=None), order)


@SPLITS
def test_mla(gpu_memory, splits):
    case = cases.probe([VALUES], 16, logits=[LOGITS])
    check_paged(Target(None, gpu_memory).call(case, out_dtype=FP32, splits=splits), case)


@pytest.mark.parametrize("span", ["prefix", "newest"])
def test_dual_path_mla(memory, span):
    """Half of the keys are expanded, so the heavy key lies on each path in turn."""
    case = cases.probe([VALUES], 1, logits=[LOGITS])
    cache, q = lt.LatentCache(memory.put(case.pool)), memory.put(case.q[..., -128:])
    w_k, w_v = np.zeros((2, 1, 512, 64), case.q.dtype)
    w_v[:, 0] = 1
    weights = memory.put(w_k), memory.put(w_v)
    for order in orders_of_pages(memory):
        keys = PAGE * len(order)
        table, lengths = memory.put(case.page_table[:, order]), memory.put(np.array([keys], np.int32))
        if span == "prefix":
            expanded = lt.ExpandedCache.of_prefix(cache, table[0], keys // 2, *weights)
        else:
            expanded = lt.ExpandedCache.of_newest(cache, table, lengths, keys // 2, *weights)
        inputs = q[..., :64], q[..., 64:], *weights, cache, table, lengths, expanded
        check(memory.get_all(lt.dual_path_mla(*inputs, scale=cases.PROBE_SCALE, out_dtype="fp32")), order)


@SPLITS
@pytest.mark.parametrize("tokens", [1, 70], ids=["decode", "prefill"])
@pytest.mark.parametrize("e4m3", [False, True], ids=["bf16", "e4m3"])
def test_attention(memory, e4m3, tokens, splits):
    case = attention_cases.probe([VALUES], tokens, heads=(1, 1), logits=[LOGITS], causal=False)
    case = case.but(keys=[case.keys[0].astype(E4M3)]) if e4m3 else case
    check_paged(AttentionTarget(None, memory).call(case, out_dtype=FP32, splits=splits), case)


@SPLITS
@each([PLAIN_BF16, FP8_656, FP8_584])
def test_sparse_mla(memory, storage, splits):
    for order in orders_of_pages(memory):
        picks = (PAGE * order[:, None] + np.arange(PAGE)).reshape(1, -1)
        case = sparse_cases.probe(storage, VALUES, picks, 1, logits=LOGITS)
        check(Target(None, memory).run(case, out_dtype=FP32, splits=splits), order, storage.unit)
