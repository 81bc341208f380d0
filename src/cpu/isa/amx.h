// The tile instructions of AMX. GCC's intrinsics for them take no template arguments, and do not tell the compiler what
// memory they read, so it may drop or delay the stores that fill an operand or the configuration.
#pragma once

#include <array>
#include <cstddef>
#include <cstdint>

namespace latentia::cpu::tmm {

inline constexpr int kRows = 16;
inline constexpr int kRowBytes = 64;

struct alignas(64) Configuration {
  std::uint8_t palette = 1;
  std::array<std::uint8_t, 15> reserved{};
  std::array<std::uint16_t, 16> row_bytes{};
  std::array<std::uint8_t, 16> rows{};
};

inline constexpr Configuration kEightFullRegisters = [] {
  Configuration configuration;
  for (int index = 0; index < 8; ++index) {
    configuration.row_bytes[index] = kRowBytes;
    configuration.rows[index] = kRows;
  }
  return configuration;
}();

inline void configure() { asm volatile("ldtilecfg %0" : : "m"(kEightFullRegisters)); }

inline void release() { asm volatile("tilerelease"); }

template <int kRegister>
inline void zero() {
  asm volatile("tilezero %%tmm%c0" : : "i"(kRegister));
}

template <int kRegister>
inline void load(const void* source, std::ptrdiff_t stride) {
  asm volatile("tileloadd (%0,%1,1), %%tmm%c2" : : "r"(source), "r"(stride), "i"(kRegister) : "memory");
}

// A load that hints that its lines need not stay in L1.
template <int kRegister>
inline void stream(const void* source, std::ptrdiff_t stride) {
  asm volatile("tileloaddt1 (%0,%1,1), %%tmm%c2" : : "r"(source), "r"(stride), "i"(kRegister) : "memory");
}

template <int kRegister>
inline void store(void* target, std::ptrdiff_t stride) {
  asm volatile("tilestored %%tmm%c2, (%0,%1,1)" : : "r"(target), "r"(stride), "i"(kRegister) : "memory");
}

// sum[m][n] += left[m][k] . right[k][n], where a sum is fp32 and the others are pairs of bf16.
template <int kSum, int kLeft, int kRight>
inline void add_product() {
  asm volatile("tdpbf16ps %%tmm%c2, %%tmm%c1, %%tmm%c0" : : "i"(kSum), "i"(kLeft), "i"(kRight));
}

}  // namespace latentia::cpu::tmm
