"""Any axis of any tensor may span more than 8 GB, so no stride or offset is held in 32 bits."""

import copy

import attention_cases
import cases
import numpy as np
import pytest
import q8_cases
import sparse_cases
from calls import Target
from dual_path_cases import DualCall, dual_case
from memory import FP16, FP32, assert_same_bits
from operators import append, append_kv, gather, inputs_of, merge, on_host
from quantised_cases import QuantisedCall, random_quantised
from storage import FP8, FP8_640_BLOCKS, INT8, PLAIN_FP16, each

import latentia as lt

pytestmark = pytest.mark.gigabytes

REACH = 2**33  # bytes


class Stretcher:
    """Moves tensors into one large buffer, of which only their own bytes are touched."""

    def __init__(self, memory):
        self.memory, self._buffer = memory, memory.uninitialised((REACH + 2**26,), np.uint8)

    def versions(self, value):
        """Each way to stretch one axis of a tensor, or of one that a cache or a tuple holds."""
        if isinstance(value, lt.LatentCache):
            options = {"rope_dim": value.rope_dim, "rope_first": value.rope_first, "dtype": value.dtype}
            for data, scale, rope in self.versions((value.data, value.scale, value.rope)):
                try:
                    yield lt.LatentCache(data, value.format, scale, rope, **options)
                except ValueError:
                    assert value.format in ("int8", "int4", "fp8_584"), "only these need packed pages"
        elif isinstance(value, lt.ExpandedCache):
            for k, v in self.versions((value.k, value.v)):
                moved = copy.copy(value)
                moved.k, moved.v = k, v
                yield moved
        elif isinstance(value, tuple):
            for index, part in enumerate(value):
                yield from ((*value[:index], moved, *value[index + 1 :]) for moved in self.versions(part))
        elif hasattr(value, "__dlpack__"):
            yield from (self._stretched(value, axis) for axis, size in enumerate(value.shape[:-1]) if size > 1)

    def _stretched(self, tensor, axis):
        shape, size = tuple(tensor.shape), tensor.itemsize
        strides = [int(np.prod(shape[inner:])) for inner in range(1, len(shape) + 1)]
        strides[axis] = (REACH // (shape[axis] - 1) // 256 + 1) * 256 // size
        moved = self.memory.view(self._buffer, f"i{size}", shape, strides).view(tensor.dtype)
        moved[...] = tensor
        return moved


def check_each_axis(call, check):
    stretcher, given, checked = Stretcher(call.memory), call.arguments | {"workspace": None}, 0
    for name, value in given.items():
        for moved in stretcher.versions(value):
            call.arguments = given | {name: moved}
            call.fill_results(np.nan)
            try:
                call.launch()
                check()
            except Exception as error:
                error.add_note(f"with {name} stretched, in check {checked}")
                raise
            checked += 1
    assert checked


def check_attention(call, case):
    check_each_axis(call, lambda: call.check_result(case))


@pytest.mark.parametrize("tokens", [2, (3, 1)], ids=["batched", "ragged"])
def test_mla(target, tokens):
    case = cases.random_case((70, 130), 3, tokens, dtype=target.dtypes[0])
    check_attention(target.call(case, separate_rope=tokens == 2, splits=2), case)


@each([FP8, INT8, FP8_640_BLOCKS])
def test_mla_on_a_quantised_cache(target, storage):
    case = random_quantised(storage if storage is FP8_640_BLOCKS else storage.but(dtype=target.dtypes[0]), (70, 130), 3)
    check_attention(QuantisedCall(target, case), case)


@pytest.mark.sparse
@each([PLAIN_FP16, FP8_640_BLOCKS])
def test_sparse_mla(target, storage):
    lists = sparse_cases.Draw(70, "tokens", paged=True), sparse_cases.Draw(9)
    case = sparse_cases.random_case(storage, (2, 2), 3, *lists)
    check_attention(target.call(case, max_logits=True), case)


@pytest.mark.parametrize("division", [{"prefix": 40, "shared_prefix": 70}, {"newest": 20}], ids=cases.id_of)
def test_dual_path_mla_and_its_expansion(memory, division):
    case = dual_case((90, 75), heads=2, tokens=2, prefix=70, dtype=FP16)
    call = DualCall(Target(None, memory), case, **division)

    def check():
        call.check_result(case)
        if "newest" in division:
            call["expanded"].k[...] = call["expanded"].v[...] = np.nan
            call.extend(20)
            case.expected.check(*call.run())

    check_each_axis(call, check)


@pytest.mark.attention
@pytest.mark.parametrize(
    "shape",
    [
        {"tokens": 2, "form": "paged"},
        {"tokens": 70, "form": "batched"},
        {"tokens": (70, 1), "form": "packed"},
        {"tokens": 20, "form": "paged", "e4m3": "request", "alibi": "request", "bias": ("BHSN",)},
    ],
    ids=["decode", "prefill", "packed", "e4m3_and_bias"],
)
def test_attention(target, shape):
    case = attention_cases.random_case((70, 130), **shape)
    check_attention(target.call(case), case)


@pytest.mark.q8
@pytest.mark.parametrize("dtype", [FP16, FP32], ids=str)
def test_q8_matmul(target, dtype):
    for call in target.calls([q8_cases.random_case(tokens, 40, 96, dtype) for tokens in (3, (2, 2), 40)]):
        check_each_axis(call, lambda call=call: call.check_result(call.case))


@pytest.mark.parametrize("operator", [merge, append, gather, append_kv])
def test_copies_and_merge(memory, operator):
    inputs = [memory.put(values) for values in on_host(inputs_of(operator, "cpu"))]
    expected = memory.get_all(operator(*[memory.put(memory.get(tensor)) for tensor in inputs]))
    for moved in Stretcher(memory).versions(tuple(inputs)):
        given = [memory.put(memory.get(new)) if new is old else new for new, old in zip(moved, inputs, strict=True)]
        assert_same_bits(memory.get_all(operator(*given)), expected)
