"""The least time that a case can take on a device, and how far a measured time is from it."""

import dataclasses
import math
from dataclasses import dataclass

import numpy as np

from latentia.bench.cases import RECORDED_DEVICE, Case, Result
from latentia.bench.machines import Machine
from latentia.bench.shapes import DTYPES, AnyShape, DualPathShape, MlaShape, SparseShape
from latentia.roofline.model import Roof, Roofs
from latentia.roofline.probes import measure_roofs


@dataclass(frozen=True)
class Limits:
    roofs: Roofs
    start_us: float = 0  # what the smallest call takes
    cache_bytes: float = math.inf  # how much of a pool stays cached while lists read it again
    cached_bytes_per_second: float = math.inf


_RECORDED_LIMITS = Limits(
    Roofs(
        Roof(3.11e12, "a cold read"),
        {"16-bit": Roof(800e12, "cuBLAS"), "fp8": Roof(1520e12, "cuBLAS"), "int8": Roof(1175e12, "Triton")},
    ),
    start_us=1.4,
    cache_bytes=40e6,
    cached_bytes_per_second=7.3e12,
)


def device_limits(machine: Machine) -> Limits:
    """Those behind the shipped floors on their device, and measured ones on any other."""
    return _RECORDED_LIMITS if machine.name == RECORDED_DEVICE else Limits(measure_roofs(machine))


def _best_division(shape: DualPathShape, roofs: Roofs, rate: str) -> tuple[float, float]:
    """Bytes and operations when the best shares of the prefix and of the requests' own keys are expanded."""
    shares = np.meshgrid(*[np.linspace(0, 1, 33)] * 2)
    rows, head_width = shape.batch * shape.q_len * shape.heads, shape.dim + shape.dim_v
    prefix_pairs = rows * shape.prefix
    pairs = prefix_pairs, shape.query_key_pairs() * shape.heads - prefix_pairs
    expanded_keys = shares[0] * shape.prefix + shares[1] * shape.batch * shape.kv_len
    extra_values = expanded_keys * (shape.heads * head_width - shape.latent_dim)
    size = shape.least_bytes() + extra_values * DTYPES[shape.dtype].itemsize
    latent_pairs = sum((1 - share) * count for share, count in zip(shares, pairs, strict=True))
    projections = (latent_pairs > 0) * rows * shape.latent_dim * head_width
    flops = shape.flops() + 2 * (latent_pairs * (2 * shape.latent_dim - head_width) + projections)
    best = np.maximum(size / roofs.memory.per_second, flops / roofs.rates[rate].per_second).argmin()
    return np.take(size, best), np.take(flops, best)


def floor_of(shape: AnyShape, limits: Limits) -> tuple[float, str]:
    """In microseconds, with the resource that sets it."""
    roofs = limits.roofs
    has_fp8_products = isinstance(shape, MlaShape) and shape.q_dtype == "e4m3" and "fp8" in roofs.rates
    rate = "fp8" if has_fp8_products else roofs.rate_for(shape.arithmetic)
    size: float = shape.least_bytes()
    flops: float = shape.flops()
    if isinstance(shape, DualPathShape):
        size, flops = _best_division(shape, roofs, rate)
    if isinstance(shape, SparseShape):
        pool_bytes = shape.pool_slots * shape.key_bytes() / shape.query_key_pairs()
        size += (shape.bytes_moved() - size) * max(1 - limits.cache_bytes / pool_bytes, 0)
    seconds = {
        "memory": size / roofs.memory.per_second,
        "cache": shape.bytes_moved() / limits.cached_bytes_per_second,
        rate: flops / roofs.rates[rate].per_second,
    }
    bound = max(seconds, key=seconds.__getitem__)
    return limits.start_us + 1e6 * float(seconds[bound]), bound


def allowed_us(floor_us: float) -> float:
    """A case that takes longer is worth a look."""
    return 2 * floor_us + 6


def with_floor(case: Case, result: Result, limits: Limits) -> tuple[Case, Result]:
    if case.shape is None or result.us is None:
        return case, result
    floor_us, bound = floor_of(case.shape, limits)
    return (
        dataclasses.replace(case, line=case.line | {"floor_us": max(round(floor_us, 2), 0.01)}),
        dataclasses.replace(result, bound=bound, of_allowed=round(result.us / allowed_us(floor_us), 3)),
    )
