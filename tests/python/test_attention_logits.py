"""What `lt.attention` does to logits and weights: the soft cap, ALiBi, bias and dropout."""

import math

import ml_dtypes
import numpy as np
import pytest
from attention_cases import (
    COMMON_WIDTHS,
    DTYPES,
    MIX,
    NATIVE_WIDTHS,
    PHASES,
    TOKENS,
    each_form,
    each_width,
    probe,
    random_case,
    sinks_of,
)
from cases import id_of
from memory import BF16, FP16, FP32, assert_same_bits

from latentia import reference

pytestmark = pytest.mark.attention

EVERY_CHANGE = {"softcap": 3.0, "alibi": "request", "bias": ("HSN",), "dropout": 0.2, "dropout_seed": 7}
STARTS = (131, 1, 0, 0, 44, 64, 5)


@pytest.mark.every_sink_mode
@DTYPES
@each_width([*NATIVE_WIDTHS, (40, 40)])
def test_every_change_at_once(target, widths, dtype):
    options = {"window": 300, **sinks_of(target.sinks), **EVERY_CHANGE}
    target.check_splits(random_case(**MIX, heads=(2, 1), widths=widths, dtype=dtype, **options))


@COMMON_WIDTHS
@pytest.mark.parametrize(("softcap", "scale"), [(0.5, None), (30.0, None), (30.0, 2.0), (50.0, 0.3)])
def test_soft_cap(target, softcap, scale, widths):
    target.check_splits(random_case(**MIX, widths=widths, softcap=softcap, scale=scale))


@TOKENS
def test_soft_cap_saturates_and_comes_before_the_mask(target, tokens):
    """A masked logit that went through the cap would weigh as much as the second key."""
    values, logits = [[8] * 100 + [1, 3]], [[0] * 100 + [1e30, -1e30]]
    case = probe(values, tokens, logits=logits, softcap=1.0, causal=False, kv_starts=np.array([100]), garbage=0)
    mass = math.e + 1 / math.e
    target.check_rows(case, (math.e + 3 / math.e) / mass, math.log(mass))


@pytest.mark.parametrize("alibi", ["head", "request"])
@pytest.mark.parametrize(
    "mask",
    [{}, {"causal": False}, {"align": "top_left", "causal": False, "starts": STARTS}, {"window": 60, "sink_tokens": 4}],
    ids=["causal", "full", "top_left_padded", "window_and_sinks"],
)
def test_alibi(target, mask, alibi):
    """The sink logit and the LSE would show a bias that is right only up to a constant for each row."""
    target.check_splits(random_case(**MIX, heads=(6, 2), alibi=alibi, sinks=FP32, **mask), layout="padded")


@PHASES
@pytest.mark.parametrize("shape", ["BHSN", "B1SN", "1H1N", "B11N", "HSN", "SN", "N"])
def test_bias_broadcasts_over_a_batch(target, shape, phase):
    target.check_splits(random_case(**phase, heads=(6, 2), form="batched", bias=(shape,)))


@each_form()
@pytest.mark.parametrize("shape", ["HSN", "H1N", "SN"])
def test_bias_of_packed_queries(target, shape, form):
    target.check_splits(random_case(**MIX, form=form, starts=STARTS, bias=(shape, BF16)))


@pytest.mark.parametrize("layout", ["packed", "padded"])
@pytest.mark.parametrize(("dtype", "bias_dtype"), [(BF16, BF16), (FP16, FP16), (FP16, FP32)], ids=str)
def test_bias_with_an_odd_number_of_columns(target, dtype, bias_dtype, layout):
    case = random_case((131, 77), 37, dtype=dtype, form="batched", bias=("BHSN", bias_dtype))
    target.check_splits(case, layout=layout)


@PHASES
@pytest.mark.parametrize("sinks", [None, FP32], ids=["no_sink", "sink_logits"])
def test_bias_of_minus_infinity_hides_keys_and_whole_rows(target, sinks, phase):
    case = random_case(**phase, sinks=sinks, bias=("BHSN",))
    bias = case.options["bias"].copy()
    bias[:, 0, ::3] = -np.inf
    bias[:, 1, :, :270] = -np.inf  # the first tiles and splits
    bias[:, 2, :, 1:] = -np.inf
    bias[:, 3, :, 1::2] = -np.inf
    target.check_splits(case.but(bias=bias))


@pytest.mark.parametrize("dtype", [BF16, FP32], ids=str)
def test_bias_of_the_lowest_finite_value_hides_keys(target, dtype):
    """Frameworks mask with it. It overflows when it is turned to base 2."""
    case = random_case((400, 500), (1, 70), bias=("HSN", dtype))
    bias = case.options["bias"].copy()
    bias[..., :270] = ml_dtypes.finfo(dtype).min
    target.check_splits(case.but(bias=bias))


def test_bias_of_masked_keys_does_not_count(target):
    case = random_case(**MIX, window=100, starts=STARTS, bias=("HSN",))
    bias = np.full_like(case.options["bias"], np.nan)
    for request, length in enumerate(case.kv_lengths):
        place = np.s_[:, case.tokens_of(request), :length]
        bias[place] = np.where(case.visible(request), case.options["bias"][place], np.nan)
    target.check_splits(case, bias=bias)


@pytest.mark.parametrize(
    "draw",
    [
        {"dropout": 0.5, "dropout_seed": 0},
        {"dropout": 0.1, "dropout_seed": 2**64 - 1, "dropout_offset": 2**64 - 3},
        {"dropout": 0.9, "dropout_seed": 3 << 32 | 5, "dropout_offset": 7 << 32 | 11},
    ],
    ids=id_of,
)
@pytest.mark.parametrize("tokens", [1, 70, (70, 0, 3)], ids=["decode", "prefill", "ragged"])
def test_dropout_keeps_exactly_the_weights_of_its_definition(target, tokens, draw):
    """Key j's value is channel j, so the output is the mask."""
    lengths, starts = (256, 100, 203), np.array([0, 0, 21])
    values = [np.eye(length, 256) for length in lengths]
    case = probe(values, tokens, heads=(6, 2), widths=(256, 256), kv_starts=starts, page_size=24, **draw)
    seeding = draw["dropout"], draw["dropout_seed"], draw.get("dropout_offset", 0)
    for call in target.call(case).with_splits([1, 3]):
        out, _ = call.check()
        for request, queries in enumerate(case.queries):
            place = {"tokens": np.arange(len(queries)), "positions": np.arange(lengths[request])}
            kept = reference.dropout_keeps(*seeding, request=request, heads=6, **place) & case.visible(request)[:, None]
            np.testing.assert_array_equal(out[case.tokens_of(request)][..., : lengths[request]] != 0, kept)


@COMMON_WIDTHS
@each_form(["batched", "packed"])
def test_dropout_on_random_inputs(target, form, widths):
    options = {"window": 200, "sink_tokens": 5, "sinks": FP32, "dropout": 0.3, "dropout_seed": 1234}
    target.check_splits(random_case(**MIX, heads=(5, 1), widths=widths, form=form, **options))


def test_dropout_of_zero_changes_no_bit(target):
    case = random_case(**MIX)
    assert_same_bits(target.run(case, dropout=0.0), target.check(case))
