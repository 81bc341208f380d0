// Conversions between stored values and fp32. Like every header here, it follows an instruction set's primitives.
#pragma once

#include <array>
#include <cstddef>
#include <cstring>

#include "core/arrays.h"
#include "cpu/isa/vector.h"

LATENTIA_BEGIN_TARGET
namespace latentia::cpu::LATENTIA_ISA {

struct Fp32 {
  static constexpr int kBytes = 4;
  static Floats read(const std::byte* source) { return load(source); }
  static void write(std::byte* target, Floats values) { store(target, values); }
};

struct Fp16 {
  static constexpr int kBytes = 2;
  static Floats read(const std::byte* source) { return from_fp16(load<Halves>(source)); }
  static void write(std::byte* target, Floats values) { store(target, to_fp16(values)); }
};

struct Bf16 {
  static constexpr int kBytes = 2;
  static Floats read(const std::byte* source) { return from_bf16(load<Halves>(source)); }

  static void write(std::byte* target, Floats values) {
    const auto bits = bits_as<Words>(values);
    const Words nearest_even = (bits + 0x7fff + (bits >> 16 & 1)) >> 16;
    const Words nan = Words{} + 0x7fc0;
    store(target, __builtin_convertvector((bits & 0x7fffffff) > 0x7f800000 ? nan : nearest_even, Halves));
  }
};

template <class Visitor>
inline void with_format(core::Dtype dtype, Visitor visit) {
  switch (dtype) {
    case core::Dtype::kFloat16:
      return visit(Fp16{});
    case core::Dtype::kBfloat16:
      return visit(Bf16{});
    case core::Dtype::kFloat32:
      return visit(Fp32{});
  }
}

inline void widen(const std::byte* source, core::Dtype dtype, int count, float* target) {
  with_format(dtype, [=]<class Format>(Format) {
    std::ptrdiff_t done = 0;
    for (; done + kLanes <= count; done += kLanes) store(target + done, Format::read(source + done * Format::kBytes));
    if (done == count) return;
    std::array<std::byte, sizeof(Floats)> tail{};
    std::memcpy(tail.data(), source + done * Format::kBytes, (count - done) * Format::kBytes);
    const Floats values = Format::read(tail.data());
    std::memcpy(target + done, &values, (count - done) * sizeof(float));
  });
}

inline void narrow(const float* source, float factor, int count, core::Dtype dtype, std::byte* target) {
  with_format(dtype, [=]<class Format>(Format) {
    std::ptrdiff_t done = 0;
    for (; done + kLanes <= count; done += kLanes) {
      Format::write(target + done * Format::kBytes, load(source + done) * factor);
    }
    if (done == count) return;
    Floats values{};
    std::memcpy(&values, source + done, (count - done) * sizeof(float));
    std::array<std::byte, sizeof(Floats)> tail{};
    Format::write(tail.data(), values * factor);
    std::memcpy(target + done * Format::kBytes, tail.data(), (count - done) * Format::kBytes);
  });
}

}  // namespace latentia::cpu::LATENTIA_ISA
LATENTIA_END_TARGET
