"""A bad argument to `lt.attention` raises an exception that names it, before anything is written."""

import math

import numpy as np
import pytest
from appends import E4M3
from calls import refused
from memory import BF16, FP16, FP32, NumpyMemory, TorchMemory, assert_same_bits, bits

import latentia as lt
from latentia import reference

INT32 = np.dtype(np.int32)
FORMS = ["contiguous", "packed", "paged"]


class Arguments:
    """Two requests of 3 query tokens and 16 positions, 4 heads on 2, and widths 64 and 32. Packed, q is packed too."""

    def __init__(self, memory, form="contiguous", *, key_dtype=BF16, positions=16, **given):
        rng = np.random.default_rng(0)
        tokens = (6,) if form == "packed" else (2, 3)
        keys = {"contiguous": (2, positions), "packed": (2 * positions,), "paged": (positions // 4, 8)}[form]
        shapes = {"q": (*tokens, 4, 64), "k": (*keys, 2, 64), "v": (*keys, 2, 32)}
        self.memory = memory
        self.given = {n: rng.standard_normal(s).astype(BF16 if n == "q" else key_dtype) for n, s in shapes.items()}
        if form == "packed":
            self.given |= {"q_offsets": np.array([0, 3, 6]), "kv_offsets": np.arange(3) * positions}
        elif form == "paged":
            table = np.arange(keys[0]).reshape(2, positions // 8)
            self.given |= {"page_table": table, "kv_lengths": np.full(2, positions)}
        self.given |= given
        self.placed = {
            n: memory.put(value) if isinstance(value, np.ndarray) else value for n, value in self.given.items()
        }
        self.placed |= {"out": memory.blank((*tokens, 4, 32), BF16), "lse": memory.blank((*tokens, 4), FP32)}
        if form == "packed":
            self.placed["max_q_len"] = 3

    def launch(self, **changes):
        return lt.attention(**self.placed | changes)

    def check(self, **changes):
        result = self.memory.get_all(self.launch(**changes))
        reference.expect_attention(**self.given).check(*result)
        return result

    def assert_nothing_written(self):
        assert all((bits(self.memory.get(self.placed[name])) == -1).all() for name in ("out", "lse"))


@pytest.mark.parametrize("form", FORMS)
def test_the_good_arguments_are_good(memory, form):
    Arguments(memory, form).check()


@pytest.mark.parametrize(
    ("form", "argument", "shape", "dtype"),
    [
        ("contiguous", "q", (2, 3, 4, 32), BF16),
        ("contiguous", "q", (2, 3, 3, 64), BF16),
        ("contiguous", "q", (3, 3, 4, 64), BF16),
        ("contiguous", "q", (6, 4, 64), BF16),
        ("contiguous", "q", (), BF16),
        ("contiguous", "q", (2, 3, 4, 64), FP16),
        ("contiguous", "q", (2, 3, 4, 64), np.uint8),
        ("packed", "q", (2, 3, 4, 64), BF16),
        ("contiguous", "k", (32, 2, 64), BF16),
        ("contiguous", "k", (2, 16, 2, 0), BF16),
        ("contiguous", "k", (2, 16, 2, 64), np.int8),
        ("contiguous", "k", (2, 16, 2, 64), np.uint8),
        ("contiguous", "k", (2, 16, 2, 64), np.float64),
        ("packed", "k", (2, 16, 2, 64), BF16),
        ("paged", "k", (32, 2, 64), BF16),
        ("contiguous", "v", (2, 15, 2, 32), BF16),
        ("contiguous", "v", (2, 16, 4, 32), BF16),
        ("contiguous", "v", (2, 16, 2, 0), BF16),
        ("contiguous", "v", (32, 2, 32), BF16),
        ("contiguous", "v", (), BF16),
        ("contiguous", "v", (2, 16, 2, 32), FP16),
        ("contiguous", "v", (2, 16, 2, 32), np.uint8),
        ("paged", "page_table", (3, 2), INT32),
        ("paged", "page_table", (4,), INT32),
        ("paged", "page_table", (2, 2), np.int16),
        ("packed", "page_table", (2, 2), INT32),
        ("contiguous", "kv_lengths", (3,), INT32),
        ("paged", "kv_lengths", (2,), FP32),
        ("contiguous", "kv_starts", (2, 1), INT32),
        ("contiguous", "kv_offsets", (3,), INT32),
        ("packed", "kv_offsets", (2,), INT32),
        ("packed", "kv_offsets", (3,), FP32),
        ("packed", "q_offsets", (4,), INT32),
        ("contiguous", "sink_logits", (2,), FP32),
        ("contiguous", "alibi_slopes", (2,), FP32),
        ("contiguous", "alibi_slopes", (4, 2), FP32),
        ("contiguous", "alibi_slopes", (1,), FP32),
        ("contiguous", "alibi_slopes", (4,), BF16),
        ("contiguous", "bias", (), FP32),
        ("contiguous", "bias", (2, 4, 3, 1), FP32),
        ("contiguous", "bias", (2, 4, 3, 17), FP32),
        ("contiguous", "bias", (2, 2, 3, 16), FP32),
        ("contiguous", "bias", (2, 3, 4, 16), FP32),
        ("contiguous", "bias", (3, 1, 1, 16), FP32),
        ("contiguous", "bias", (3, 16), FP16),
        ("contiguous", "bias", (3, 16), np.bool_),
        ("packed", "bias", (4, 3, 16), FP32),
        ("packed", "bias", (1, 4, 6, 16), FP32),
        ("contiguous", "k_scale", (1,), FP32),
        ("contiguous", "out", (2, 3, 4, 64), BF16),
        ("contiguous", "out", (2, 3, 4, 32), FP16),
        ("contiguous", "lse", (2, 4, 3), FP32),
        ("contiguous", "workspace", (2**20,), FP32),
    ],
    ids=str,
)
@pytest.mark.parametrize("function", [lt.attention, lt.plan_attention], ids=["run", "plan"])
def test_wrong_shape_or_dtype(memory, function, form, argument, shape, dtype):
    if (function, argument) == (lt.plan_attention, "workspace"):
        pytest.skip("a plan comes before its workspace")
    call = Arguments(memory, form)
    wrong = memory.put(np.zeros(shape or (1,), dtype)).reshape(shape)
    with refused(call, ValueError, argument):
        function(**call.placed | {argument: wrong})


@pytest.mark.parametrize(("form", "pages"), [("contiguous", (2, 16, 0)), ("paged", (4, 0, 2))])
def test_cache_without_heads_or_with_empty_pages(memory, form, pages):
    call = Arguments(memory, form)
    with refused(call, ValueError, "k"):
        call.launch(k=memory.blank((*pages, 64), BF16), v=memory.blank((*pages, 32), BF16))


@pytest.mark.parametrize(
    ("argument", "value", "error"),
    [
        *((name, None, TypeError) for name in "qkv"),
        *((name, [1, 2], TypeError) for name in ("q", "k", "v", "kv_offsets", "alibi_slopes", "bias", "plan")),
        *((name, value, ValueError) for name in ("scale", "softcap") for value in (0, -1.0, math.nan, math.inf, 1e300)),
        ("scale", "0.1", TypeError),
        ("softcap", "30", TypeError),
        ("causal", "yes", TypeError),
        ("align", "left", ValueError),
        ("window", 0, ValueError),
        ("window", 2.5, TypeError),
        ("sink_tokens", -1, ValueError),
        *(("dropout", value, ValueError) for value in (-0.1, 1, math.nan)),
        ("dropout", None, TypeError),
        *((name, value, ValueError) for name in ("dropout_seed", "dropout_offset") for value in (-1, 2**64)),
        *((name, value, TypeError) for name in ("dropout_seed", "dropout_offset") for value in (1.5, True)),
        ("dropout_offset", None, TypeError),
        ("k_scale", 1.0, ValueError),
        ("v_scale", 2, ValueError),
        ("v_scale", "2", TypeError),
        ("max_q_len", 3, ValueError),
        ("splits", 0, ValueError),
        ("kernel", "cpu_portable", ValueError),
        ("out_dtype", "fp16", ValueError),
    ],
    ids=str,
)
def test_bad_option(memory, argument, value, error):
    call = Arguments(memory, dropout_seed=1)
    with refused(call, error, argument):
        call.launch(**{argument: value})


@pytest.mark.parametrize(
    ("form", "changes", "argument"),
    [
        ("paged", {"kv_lengths": None}, "kv_lengths"),
        ("packed", {"kv_offsets": None}, "kv_offsets"),
        ("packed", {"q_offsets": None}, "q_offsets"),
        ("packed", {"max_q_len": None}, "max_q_len"),
        ("contiguous", {"dropout": 0.1}, "dropout_seed"),
        ("contiguous", {"dropout": 0.1, "dropout_seed": 1, "batch_invariant": True}, "batch_invariant"),
    ],
    ids=str,
)
def test_options_that_need_or_exclude_each_other(memory, form, changes, argument):
    call = Arguments(memory, form)
    with refused(call, ValueError, argument):
        call.launch(**changes)


@pytest.mark.parametrize("argument", ["k_scale", "v_scale"])
@pytest.mark.parametrize(
    "value", [0, -1.0, math.inf, np.ones(4, FP32), np.ones((3, 2), FP32), np.ones(1, BF16)], ids=repr
)
def test_bad_scale_of_an_e4m3_cache(memory, argument, value):
    call = Arguments(memory, key_dtype=E4M3, **{argument: value})
    with refused(call, ValueError, argument):
        call.launch()


@pytest.mark.parametrize("argument", ["q", "k", "v", "bias", "out", "kv_offsets"])
def test_gaps_in_the_last_dimension(memory, argument):
    call = Arguments(memory, "packed", bias=np.zeros(16, FP32))
    doubled = memory.put(np.repeat(memory.get(call.placed[argument]), 2, axis=-1))
    with refused(call, ValueError, argument):
        call.launch(**{argument: doubled[..., ::2]})


@pytest.mark.parametrize("form", ["packed", "paged"])
def test_request_longer_than_its_bias(memory, monkeypatch, form):
    monkeypatch.setenv("LATENTIA_CHECK", "1")
    call = Arguments(memory, form, bias=np.zeros(15, FP32))
    with refused(call, ValueError, "bias"):
        call.launch()


@pytest.mark.parametrize("has_sinks", [False, True])
@pytest.mark.parametrize("form", FORMS)
def test_rows_are_written_when_there_are_no_keys_at_all(memory, form, has_sinks):
    sinks = np.arange(4, dtype=FP32) if has_sinks else None
    call = Arguments(memory, form, positions=0, sink_logits=sinks)
    out, lse = memory.get_all(call.launch())
    assert (out == 0).all()
    np.testing.assert_allclose(lse, np.broadcast_to(sinks if has_sinks else -np.inf, lse.shape), atol=1e-6)


def test_numbers_may_be_numpy_scalars(memory):
    options = {"scale": 0.25, "softcap": 4.0, "dropout": 0.5, "dropout_seed": 2**64 - 1, "dropout_offset": 2**63}
    call = Arguments(memory, key_dtype=E4M3, k_scale=2, **options)
    scalars = {name: (np.float32 if type(value) is float else np.uint64)(value) for name, value in options.items()}
    assert_same_bits(call.check(), call.check(k_scale=np.float16(2), **scalars))


class OnlyDlpack:
    def __init__(self, array):
        self.__dlpack__, self.__dlpack_device__ = array.__dlpack__, array.__dlpack_device__

    def __dlpack__(self, **options): ...  # the class must show that it has one


def test_values_need_no_shape_attribute():
    q, v = np.zeros((1, 1, 1, 8), FP32), np.ones((1, 2, 1, 3), FP32)
    out, _ = lt.attention(q, np.zeros((1, 2, 1, 8), FP32), OnlyDlpack(v))
    assert out.tolist() == [[[[1, 1, 1]]]]


@pytest.mark.parametrize("argument", ["q", "k", "v", "bias", "alibi_slopes", "sink_logits"])
def test_tensor_that_requires_grad(argument):
    torch = pytest.importorskip("torch")
    extras = {"bias": np.zeros(16, FP32), "alibi_slopes": np.ones(4, FP32), "sink_logits": np.ones(4, FP32)}
    call = Arguments(TorchMemory(torch, "cpu"), **extras)
    needy = {argument: call.placed[argument].detach().requires_grad_()}
    with refused(call, ValueError, argument):
        call.launch(**needy)
    with torch.no_grad():
        call.check(**needy)


def test_frameworks_may_be_mixed():
    torch = pytest.importorskip("torch")
    call = Arguments(TorchMemory(torch, "cpu"), "paged", key_dtype=E4M3, v_scale=np.full(2, 0.5, FP32))
    call.check(out=None, lse=None, **{name: call.given[name] for name in ("v", "v_scale", "page_table")})


def test_read_only_output():
    call = Arguments(NumpyMemory())
    call.placed["out"].flags.writeable = False
    with refused(call, ValueError, "out"):
        call.launch()


def test_plan_takes_no_unknown_option(memory):
    with pytest.raises(TypeError, match=r"plan_attention.*softcapp"):
        lt.plan_attention(**Arguments(memory).placed, softcapp=1.0)


@pytest.mark.parametrize("argument", ["k", "v", "kv_offsets", "alibi_slopes", "bias", "k_scale"])
def test_tensor_on_another_device(gpu_memory, argument):
    extras = {"bias": np.zeros(16, FP32), "alibi_slopes": np.ones(4, FP32), "k_scale": np.ones(1, FP32)}
    call = Arguments(gpu_memory, "packed", key_dtype=E4M3, **extras)
    with refused(call, ValueError, argument):
        call.launch(**{argument: call.given[argument]})


@pytest.mark.parametrize("names", ["q", "qkv"])
def test_fp32_is_for_the_cpu(memory, names):
    call = Arguments(memory)
    call.given |= {name: call.given[name].astype(FP32) for name in names}
    changes = {name: memory.put(call.given[name]) for name in names} | {"out": None}
    if not memory.on_gpu:
        call.check(**changes)
        return
    with refused(call, NotImplementedError, "float32"):
        call.launch(**changes)
