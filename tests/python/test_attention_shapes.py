"""`lt.attention` on random inputs of every width, head count, form and layout, against the float64 reference."""

import numpy as np
import pytest
from attention_calls import LAYOUTS
from attention_cases import (
    COMMON_WIDTHS,
    DECODE,
    DTYPES,
    FORMS,
    MIX,
    NATIVE_WIDTHS,
    PADDED_WIDTHS,
    PHASES,
    PREFILL,
    each_form,
    each_width,
    random_case,
    sinks_of,
)
from memory import BF16, FP16, FP32, assert_same_bits, bits

pytestmark = pytest.mark.attention

HEADS = [(1, 1), (3, 3), (9, 3), (10, 2), (12, 2), (28, 4), (32, 2), (20, 1), (65, 1), (71, 1), (128, 2), (128, 1)]
MANY_KV_HEADS = [(40, 40), (80, 40), (140, 140)]


@pytest.mark.every_sink_mode
@DTYPES
@each_width(NATIVE_WIDTHS + PADDED_WIDTHS)
def test_every_width(target, widths, dtype):
    """Each compiled instance runs here, with the sinks that its kernel has."""
    target.check_splits(random_case(**MIX, widths=widths, dtype=dtype, window=300, **sinks_of(target.sinks)))


@pytest.mark.parametrize("dtype", [BF16, FP16, FP32], ids=str)
@each_width([(3, 7), (33, 5), (64, 64), (300, 270)])
def test_any_width_on_the_cpu(cpu_target, widths, dtype):
    cpu_target.check_splits(random_case((1, 200, 77), (1, 40, 2), widths=widths, dtype=dtype, page_size=16))


@pytest.mark.parametrize(
    "options",
    [{"tokens": 1}, {"tokens": 3, "widths": (128, 128)}, {"tokens": (19, 1, 2), "window": 100, "form": "packed"}],
    ids=["decode", "3_tokens_width_128", "ragged_window"],
)
@pytest.mark.parametrize("heads", HEADS + MANY_KV_HEADS, ids=lambda heads: "heads_{}_{}".format(*heads))
def test_any_head_counts(target, heads, options):
    lengths = (70, 0, 3) if heads in MANY_KV_HEADS else (200, 0, 33)
    target.check_splits(random_case(lengths, heads=heads, sinks=FP32, page_size=16, **options))


@pytest.mark.parametrize("tokens", [2, 4, 8, 9, 16, 17, 32, 33, 64, 65, 128, 129, 192, 193])
def test_rows_round_the_size_of_a_block(target, tokens):
    target.check_splits(random_case((tokens, 290), tokens, heads=(2, 2)))


@COMMON_WIDTHS
@each_form()
@pytest.mark.parametrize("queries", [DECODE, PREFILL, MIX], ids=["decode", "prefill", "mix"])
def test_every_form_of_queries_and_keys(target, queries, form, widths):
    target.check_splits(random_case(**queries, form=form, widths=widths))


@pytest.mark.parametrize("causal", [False, True], ids=["full", "causal"])
@each_width(NATIVE_WIDTHS)
def test_fixed_batch_without_index_tensors(target, widths, causal):
    target.check(random_case((300, 300), 300, heads=(2, 1), widths=widths, form="batched", causal=causal))


@each_width([(40, 40), (64, 64), (128, 128), (256, 256)])
@pytest.mark.parametrize("page_size", [1, 8, 16, 24, 64, 256])
def test_any_page_size(target, page_size, widths):
    target.check_splits(random_case(**MIX, widths=widths, page_size=page_size))


@pytest.mark.parametrize(
    "shape",
    [
        {"lengths": (200, 70), "tokens": 70, "form": "batched"},
        {"lengths": (200, 70), "tokens": 2, "form": "paged", "page_size": 16, "widths": (128, 128)},
        {**MIX, "form": "spaced", "widths": (40, 56)},
        {**MIX, "form": "paged", "page_size": 24, "widths": (192, 128)},
    ],
    ids=["batched_prefill", "paged_decode", "spaced_mix", "paged_mix"],
)
@pytest.mark.parametrize("layout", LAYOUTS[1:])
def test_strided_tensors(target, layout, shape):
    target.check_splits(random_case(**shape, heads=(6, 2)), layout=layout)


@PHASES
def test_tensors_with_strides_of_zero(target, phase):
    """Every request shares one query and one context, and every KV head one row."""
    first = random_case(phase["lengths"][-1:], phase["tokens"], heads=(4, 1), form="batched")
    case = first.but(queries=first.queries * 3, keys=[first.keys[0].repeat(2, axis=1)] * 3)
    call = target.call(case)
    arrays = zip("qkv", [first.q, *first.split(first.kv)], strict=True)
    call.arguments |= {name: target.memory.put_broadcast(values, call[name].shape) for name, values in arrays}
    for schedule in call.with_splits([1, 3]):
        schedule.check()


@PHASES
def test_lse_with_the_heads_outermost(target, phase):
    call = target.call(random_case(**phase))
    batch, tokens, heads = call["lse"].shape
    call.arguments["lse"] = target.memory.blank((batch, heads, tokens), FP32).swapaxes(1, 2)
    for schedule in call.with_splits([1, 3]):
        schedule.check()


@each_form(FORMS[2:])
def test_int64_indices_give_the_bits_of_int32(target, form):
    case = random_case(**MIX, form=form, page_size=8, starts=(70, 5, 0, 0, 1, 64, 0))
    assert_same_bits(target.run(case, index_dtype=np.int64), target.check(case))


@each_width([(40, 40), (64, 64), (128, 128), (256, 256)])
def test_fp32_output_is_not_rounded_on_the_way(target, widths):
    for call in target.call(random_case(**MIX, widths=widths), out_dtype=FP32, layout="padded").with_splits([1, 3]):
        out, _ = call.check()
        assert (out.astype(BF16).astype(FP32) != out).mean() > 0.9


def test_max_q_len_may_overstate(target):
    target.check_splits(random_case((70, 200) * 20, (2, 1) * 20, max_q_len=1000))


def test_tokens_outside_every_request_are_not_written(target):
    case = random_case(**MIX)
    inner = case.select(range(1, 6))
    indices = {name: case.all_options[name][1:-1] for name in ("q_offsets", "page_table", "kv_lengths")}
    tokens = slice(*indices["q_offsets"][[0, -1]])
    for call in target.call(case, **indices).with_splits([1, 3]):
        result = call.run()
        inner.expected.check(*(array[tokens] for array in result))
        assert all((bits(np.delete(array, tokens, axis=0)) == -1).all() for array in result)


@pytest.mark.parametrize("splits", [2, 7, 32, 200])
def test_forced_splits(target, splits):
    target.check(random_case((1100, 0, 65, 640), 2, heads=(8, 2)), splits=splits)


@pytest.mark.parametrize(("heads", "tokens", "length"), [((8, 1), 1, 20_001), ((4, 2), 40, 4097)], ids=str)
def test_one_long_request(target, heads, tokens, length):
    target.check(random_case((length,), tokens, heads=heads))


@DTYPES
@pytest.mark.parametrize("scale", [1e-4, 0.6])
def test_flat_and_peaked_weights(target, scale, dtype):
    target.check_splits(random_case(**MIX, dtype=dtype, scale=scale))


def test_inputs_are_left_unchanged(target):
    case = random_case(**MIX, sinks=FP32)
    call = target.call(case)
    call.check()
    tensors, arrays = zip(*call.inputs(case), strict=True)
    assert_same_bits(target.memory.get_all(tensors), arrays)
