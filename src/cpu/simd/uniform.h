// A token's values to and from the formats in which all of them are codes.
#pragma once

#include <algorithm>
#include <array>
#include <cstddef>
#include <cstdint>
#include <cstring>
#include <utility>

#include "core/formats.h"
#include "core/integer_codes.h"
#include "cpu/isa/vector.h"
#include "cpu/simd/formats.h"
#include "cpu/simd/fp8.h"

LATENTIA_BEGIN_TARGET
namespace latentia::cpu::LATENTIA_ISA {

inline constexpr int kDecodedAtOnce = 32;  // whole vectors of every instruction set, and whole runs

template <class Format>
[[gnu::always_inline]] inline void write_affine(Ints codes, core::Affine affine, std::byte* target) {
  Format::write(target, multiply_add(__builtin_convertvector(codes, Floats), splat(affine.scale), splat(affine.zero)));
}

template <class Format>
inline void decode_int8(const std::byte* codes, int count, core::Affine affine, std::byte* target) {
  for (std::ptrdiff_t index = 0; index < count; index += 2 * kLanes) {
    const Shorts wide = sign_extend(load<Bytes>(codes + index)) & 0xff;
    // from_bf16 is each instruction set's best way to widen halves, which it puts on top.
    write_affine<Format>(bits_as<Ints>(from_bf16(half_of<0>(wide))) >> 16, affine, target + index * Format::kBytes);
    write_affine<Format>(bits_as<Ints>(from_bf16(half_of<1>(wide))) >> 16, affine,
                         target + (index + kLanes) * Format::kBytes);
  }
}

template <class Format, int... kLane>
inline void decode_int4(const std::byte* codes, int count, core::Affine affine, std::byte* target,
                        std::integer_sequence<int, kLane...> /*lanes*/) {
  for (std::ptrdiff_t start = 0; start < count; start += kDecodedAtOnce) {
    LATENTIA_UNROLL
    for (int first = 0; first < kDecodedAtOnce; first += kLanes) {
      const std::byte* run = codes + start / 2 + first / core::kCodeRun * 4;
      auto words = bits_as<Ints>(splat_word(run));
      if constexpr (kLanes > core::kCodeRun) {
        words = Ints{kLane...} < core::kCodeRun ? words : bits_as<Ints>(splat_word(run + 4));
      }
      const Ints shifts{core::int4_shift((first + kLane) % core::kCodeRun)...};
      write_affine<Format>(words >> shifts & 0xf, affine, target + (start + first) * Format::kBytes);
    }
  }
}

template <class Format>
inline void decode_part(const core::PagedCache& cache, const core::PagedRows& part, core::KeyPlace place,
                        std::byte* target) {
  const auto decode_codes = [&](const std::byte* codes, int count, std::byte* values) {
    if (cache.format == core::Format::kFp8) {
      return decode_scaled<Format>(codes, count, core::read_scale(cache, place, 0), values);
    }
    const core::Affine affine = core::read_affine(cache, place);
    if (cache.format == core::Format::kInt8) return decode_int8<Format>(codes, count, affine, values);
    decode_int4<Format>(codes, count, affine, values, std::make_integer_sequence<int, kLanes>{});
  };
  const std::byte* codes = part.at(place.page, place.row);
  const int whole = part.width / kDecodedAtOnce * kDecodedAtOnce;
  decode_codes(codes, whole, target);
  if (whole == part.width) return;

  const int bits = core::code_bits(cache.format);
  std::array<std::byte, kDecodedAtOnce> tail{};
  std::array<std::byte, kDecodedAtOnce * Format::kBytes> values;
  std::memcpy(tail.data(), codes + whole * bits / 8, (part.width - whole) * bits / 8);
  decode_codes(tail.data(), kDecodedAtOnce, values.data());
  std::memcpy(target + whole * Format::kBytes, values.data(), (part.width - whole) * Format::kBytes);
}

inline void decode_uniform(const core::PagedCache& cache, const core::PagedRows& part, core::KeyPlace place,
                           core::Dtype dtype, std::byte* target) {
  with_format(dtype, [&]<class Format>(Format) { decode_part<Format>(cache, part, place, target); });
}

inline core::AffineEncoder encoder_for(const float* values, int count, const core::PagedCache& cache) {
  float lowest = core::kInf;
  float highest = -core::kInf;
  float spoilt = 0;  // becomes NaN with any value that is not finite
#pragma omp simd reduction(min : lowest) reduction(max : highest) reduction(+ : spoilt)
  for (int index = 0; index < count; ++index) {
    lowest = core::smaller(lowest, values[index]);
    highest = core::larger(highest, values[index]);
    spoilt += values[index] * 0;
  }
  return {cache, lowest + spoilt, highest};
}

// From a byte for each code.
inline void pack_int4(const std::byte* codes, int count, std::byte* target) {
#pragma omp simd
  for (std::ptrdiff_t run = 0; run < count / core::kCodeRun; ++run) {
    const auto bytes = load<std::uint64_t>(codes + run * core::kCodeRun);
    std::uint32_t word = 0;
    LATENTIA_UNROLL
    for (int index = 0; index < core::kCodeRun; ++index) word |= (bytes >> 8 * index & 0xf) << core::int4_shift(index);
    store(target + run * sizeof word, word);
  }
}

inline void encode_integers(const float* values, const core::PagedCache& cache, core::KeyPlace place) {
  const int count = cache.latent.width + cache.rope.width;
  const core::AffineEncoder encoder = encoder_for(values, count, cache);
  encoder.write_pair(cache, place);
  std::array<std::byte, core::kMostCodedLatent + core::kMostCodedRope> codes;
#pragma omp simd
  for (int index = 0; index < count; ++index) codes[index] = static_cast<std::byte>(encoder.code(values[index]));

  const std::byte* next = codes.data();
  for (const core::PagedRows* part : {&cache.latent, &cache.rope}) {
    std::byte* target = part->at(place.page, place.row);
    if (cache.format == core::Format::kInt8) {
      std::copy_n(next, part->width, target);
    } else {
      pack_int4(next, part->width, target);
    }
    next += part->width;
  }
}

}  // namespace latentia::cpu::LATENTIA_ISA
LATENTIA_END_TARGET
