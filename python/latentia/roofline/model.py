"""A device's roofs, and the place of a timed case under them."""

from dataclasses import dataclass

from latentia.bench.shapes import OperatorShape

# The rates at which a kernel could do a case's arithmetic. A CPU widens what it cannot multiply.
_RATES_FOR = {"bf16": ("16-bit", "fp32"), "fp16": ("16-bit", "fp32"), "int8": ("int8", "16-bit", "fp32")}


@dataclass(frozen=True)
class Roof:
    per_second: float  # bytes, or operations, of which a multiply-add is two
    method: str


@dataclass(frozen=True)
class Roofs:
    memory: Roof
    rates: dict[str, Roof]  # "fp32", "16-bit", "fp8" and "int8", where the device and its libraries have them

    def rate_for(self, arithmetic: str) -> str:
        """A GPU has no fp32 roof, because its kernels narrow fp32 activations."""
        able = [name for name in _RATES_FOR.get(arithmetic, ("fp32",)) if name in self.rates]
        return max(able, key=lambda name: self.rates[name].per_second, default="16-bit")

    def ridge(self, rate: str) -> float:
        """The operations a byte from which that rate is the bound."""
        return self.rates[rate].per_second / self.memory.per_second


@dataclass(frozen=True)
class Point:
    flops_per_byte: float
    tflops: float
    bound: str  # "memory", or the name of a rate
    roof_us: float
    of_roof: float


def place(shape: OperatorShape, us: float, roofs: Roofs) -> Point:
    flops, size = shape.flops(), shape.least_bytes()
    rate = roofs.rate_for(shape.arithmetic)
    seconds = {"memory": size / roofs.memory.per_second, rate: flops / roofs.rates[rate].per_second}
    bound = max(seconds, key=seconds.__getitem__)
    roof_us = 1e6 * seconds[bound]
    return Point(flops / size, flops / us / 1e6, bound, roof_us, roof_us / us)
