"""The reference agrees with PyTorch and with hand calculation, and its tolerance rejects small faults."""

import math

import numpy as np
import pytest
import sparse_cases
from cases import assert_rows, probe, random_case
from memory import BF16, FP16, FP32
from storage import FP8_584, FP8_656, FP8_656_ANY, PLAIN_BF16, each

from latentia import reference


def exact(case):
    return reference.mla(*case.reference_arguments, **case.all_options)


def test_mla_agrees_with_pytorch():
    torch = pytest.importorskip("torch")
    case = random_case((150,), 3, 4, page_size=7)
    q, keys = (torch.from_numpy(values.astype(np.float64)) for values in (case.queries[0], case.keys[0]))
    mask = torch.ones(4, 150, dtype=torch.bool).tril(146)
    attended = torch.nn.functional.scaled_dot_product_attention(
        q.transpose(0, 1), keys[None], keys[None, :, :512], mask, scale=case.options["scale"]
    )
    np.testing.assert_allclose(exact(case)[0][0], attended.transpose(0, 1).numpy(), atol=1e-12)


@pytest.mark.parametrize(
    ("options", "picture"),
    [
        ({}, "1111.. 11111. 111111"),
        ({"align": "top_left", "start": 1}, ".1.... .11... .111.."),
        ({"window": 2}, "..11.. ...11. ....11"),
        ({"window": 1, "sink_tokens": 1, "start": 1}, ".1.1.. .1..1. .1...1"),
        ({"window": 1, "sink_tokens": 5}, "1111.. 11111. 111111"),
        ({"window": (0, 1), "causal": False}, "...11. ....11 .....1"),
        ({"window": (1, None), "causal": False}, "..1111 ...111 ....11"),
    ],
    ids=str,
)
def test_masks_drawn_by_hand(options, picture):
    rows = reference.visible_keys(3, 6, **options)
    assert " ".join("".join(".1"[int(seen)] for seen in row) for row in rows) == picture


def test_sink_logit_and_empty_rows():
    case = probe([[2, 4], []], heads=2, sink_logits=np.array([-np.inf, math.log(4)]))
    assert_rows(exact(case), [[[3, 1]], [[0, 0]]], [[np.log([2, 6])], [[-np.inf, math.log(4)]]])


def test_merging_the_halves_of_a_context_gives_the_whole():
    whole = random_case((100,), 3)
    halves = [exact(whole.but(keys=[keys])) for keys in np.split(whole.keys[0], [30])]
    for merged, expected in zip(reference.merge(halves), exact(whole), strict=True):
        np.testing.assert_allclose(merged, expected, atol=1e-12)


@pytest.mark.parametrize("dtype", [BF16, FP16, FP32], ids=str)
def test_tolerance_passes_a_rounding_and_rejects_small_faults(dtype):
    case = random_case((2, 3000), dtype=dtype)
    out, lse = case.expected.out.astype(dtype), case.expected.lse.astype(FP32)
    assert case.expected.compare(out, lse).passed

    long_row_scaled, one_nan = out.copy(), out.copy()
    long_row_scaled[1, 0, 0] *= dtype.type(1.1)
    one_nan[1, 0, 5, 7] = np.nan
    _, lse_without_a_key = exact(case.but(keys=[case.keys[0], case.keys[1][1:]]))
    for faulty in [(long_row_scaled, lse), (one_nan, lse), (out, lse_without_a_key), (out, lse * np.nan)]:
        with pytest.raises(AssertionError, match="differs from the float64 reference"):
            case.expected.check(*faulty)


def test_sparse_mla_over_every_position_is_dense_mla():
    case = random_case((100, 7), 3, 2, page_size=16, causal=False, sinks=FP32)
    positions = np.broadcast_to(np.arange(200), (2, 2, 200))
    options = {name: case.options[name] for name in ("scale", "sink_logits")}
    lists = {"counts": case.kv_lengths, "page_table": case.page_table}
    *sparse, _ = reference.sparse_mla(*case.split(case.q), reference.Cache(case.pool), positions, **lists, **options)
    for actual, expected in zip(sparse, exact(case), strict=True):
        np.testing.assert_allclose(actual, expected, atol=1e-12)


@each([PLAIN_BF16, FP8_656_ANY, FP8_584])
def test_sparse_mla_by_hand(storage):
    """Key 0 weighs 1 each time, key 1 weighs e, and the extra key 1. The last entry is past the count."""
    case = sparse_cases.probe(storage, [3, 9], [[0, -1, 1, 0, 1]], logits=[0, 1], counts=[4], extra=([2], [[0]]))
    out, lse, max_logits = case.solve(reference.sparse_mla)
    assert_rows((out[..., :-1], lse), storage.unit * (8 + 9 * math.e) / (3 + math.e), math.log(3 + math.e))
    assert (max_logits == 1).all()


def test_sparse_tolerance_rejects_small_faults():
    case = sparse_cases.random_case(FP8_656, (2,), 16, sparse_cases.Draw(2048, skipped=0))
    right = [case.expected.out.astype(BF16), case.expected.lse.astype(FP32), case.expected.max_logits.astype(FP32)]
    assert case.expected.compare(*right).passed
    without_a_key = case.but_lists(counts=np.array([2048, 2047])).solve(reference.sparse_mla)
    for part, faulty in enumerate([right[0] * BF16.type(1.1), without_a_key[1], right[2] + 1e-3]):
        assert not case.expected.compare(*right[:part], faulty, *right[part + 1 :]).passed
