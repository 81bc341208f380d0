"""The table that `latentia bench` adds for Q8_0 products: each arithmetic against the device's peaks."""

from collections.abc import Iterator, Sequence
from typing import NamedTuple

from latentia.bench.cases import RECORDED_DEVICE, Case, Result
from latentia.bench.labels import q8_label
from latentia.bench.runner import FLOAT_YARDSTICK, peer_times, q8_variants
from latentia.bench.shapes import Q8Shape


class Peaks(NamedTuple):
    tflops: float  # of dense 16-bit tensor cores. int8 has twice that
    terabytes_per_second: float


# From NVIDIA's data sheets. `latentia roofline` measures what any device attains.
PEAKS = {RECORDED_DEVICE: Peaks(989.4, 3.35), "NVIDIA H200": Peaks(989.4, 4.8)}
NUMERIC = ("us", "Of tensor peak", "Of memory peak", "Ratio to peer", "Ratio to bf16 cuBLAS")


def _cells(shape: Q8Shape, kernel: str, us: float, case: Case, result: Result) -> dict[str, str]:
    cells = {"Case": q8_label(shape), "Kernel": kernel, "us": f"{us:.1f}"}
    if peaks := PEAKS.get(str(result.device)):
        tflops = peaks.tflops * (2 if shape.arithmetic == "int8" else 1)
        cells["Of tensor peak"] = f"{shape.flops() / us / 1e6 / tflops:.0%}"
        cells["Of memory peak"] = f"{shape.bytes_moved() / us / 1e6 / peaks.terabytes_per_second:.0%}"
    if result.best_peer_us:
        cells["Ratio to peer"] = f"{result.best_peer_us / us:.2f}x"
    if yardstick_us := peer_times(case, result).get(FLOAT_YARDSTICK):
        is_live = FLOAT_YARDSTICK in (result.live_us or {})
        cells["Ratio to bf16 cuBLAS"] = f"{yardstick_us / us:.2f}x{'' if is_live else '*'}"
    return cells


def q8_rows(outcomes: Sequence[tuple[Case, Result]]) -> Iterator[dict[str, str]]:
    for case, result in outcomes:
        if not isinstance(case.shape, Q8Shape) or result.us is None or result.bound:  # a ranking has floors
            continue
        yield _cells(case.shape, str(result.kernel), result.us, case, result)
        for name, timed in (result.variants or {}).items():
            yield _cells(q8_variants(case.shape)[name], timed["kernel"], timed["us"], case, result)
