"""What the CPU kernels serve beyond the GPU ones, and the lists of kernels and devices."""

import pytest
from cases import random_case
from memory import BF16, FP16, FP32

import latentia as lt


@pytest.mark.parametrize("dtype", [BF16, FP16, FP32], ids=str)
@pytest.mark.parametrize("widths", [(7, 3), (33, 1), (128, 64), (448, 64), (512, 64), (1030, 130)], ids=str)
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
