"""What the CPU kernels serve beyond the GPU ones, and the lists of kernels and devices."""

import pytest
from calls import Call, Target
from cases import random_case
from memory import BF16, FP16, FP32, NumpyMemory

import latentia as lt

NEEDS_AMX = pytest.mark.skipif(
    not any(kernel.name == "cpu_amx" and kernel.available for kernel in lt.kernels()),
    reason="cpu_amx cannot run on this machine",
)


@pytest.mark.parametrize("dtype", [BF16, FP16, FP32], ids=str)
@pytest.mark.parametrize(
    "widths", [(7, 3), (33, 1), (32, 32), (96, 32), (128, 64), (448, 64), (512, 64), (1030, 130), (1088, 160)], ids=str
)
def test_any_width(cpu_target, widths, dtype):
    case = random_case((1, 200, 77), 19, 2, widths=widths, dtype=dtype, page_size=16)
    cpu_target.check(case, splits=1)
    cpu_target.check(case, splits=3, separate_rope=True)


@pytest.mark.parametrize("dtype", [BF16, FP16, FP32], ids=str)
def test_one_channel(cpu_target, dtype):
    """Errors are relative to a row's largest value, so a row of one value must not cancel to nearly zero."""
    case = random_case((1, 200, 77), 19, 2, widths=(1, 0), dtype=dtype, page_size=16)
    cpu_target.check(case.but(keys=[abs(keys) for keys in case.keys]), splits=3)


@pytest.mark.parametrize("dtype", [BF16, FP16], ids=str)
def test_fp32_query_keeps_its_precision_over_a_16_bit_cache(cpu_target, dtype):
    case = random_case((300, 65), dtype=FP32)
    cpu_target.check(case.but(keys=[keys.astype(dtype) for keys in case.keys]))


@NEEDS_AMX
@pytest.mark.parametrize("batch_invariant", [False, True])
@pytest.mark.parametrize(("lengths", "heads"), [((1,), 1), ((900,) * 9, 128)], ids=["small", "large"])
def test_amx_is_chosen_for_bf16_in_any_batch(lengths, heads, batch_invariant):
    call = Call(Target(None, NumpyMemory()), random_case(lengths, heads), batch_invariant=batch_invariant)
    assert call.plan.kernel == "cpu_amx"


@NEEDS_AMX
@pytest.mark.parametrize(
    ("q_dtype", "cache_dtype", "widths"),
    [(FP16, FP16, (512, 64)), (FP32, BF16, (512, 64)), (BF16, BF16, (80, 64)), (BF16, BF16, (512, 16))],
    ids=str,
)
def test_amx_leaves_other_dtypes_and_widths_to_other_kernels(q_dtype, cache_dtype, widths):
    case = random_case((70,), dtype=q_dtype, widths=widths)
    case = case.but(keys=[keys.astype(cache_dtype) for keys in case.keys])
    call = Call(Target(None, NumpyMemory()), case)
    with pytest.raises(NotImplementedError, match="must be bf16, with latent and rotary widths"):
        call.launch(kernel="cpu_amx")
    call.assert_nothing_written()
    case.expected.check(*call.run())


def test_kernels_have_distinct_names_and_summaries():
    kernels = lt.kernels()
    assert len({kernel.name for kernel in kernels}) == len(kernels)
    assert all(kernel.summary for kernel in kernels)
    assert {kernel.backend for kernel in kernels} == set(lt.backends())
    assert any(kernel.available for kernel in kernels if kernel.backend == "cpu")


def test_the_cpu_is_the_first_device():
    devices = lt.devices()
    assert devices[0].backend == "cpu"
    assert all(device.name and device.processors >= 1 for device in devices)
