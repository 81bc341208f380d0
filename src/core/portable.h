// What lets one definition serve the host and the device.
#pragma once

#include <cstdint>
#include <limits>

#ifdef __CUDACC__
#define LATENTIA_HD __host__ __device__ __forceinline__
#else
#define LATENTIA_HD inline
#endif

namespace latentia::core {

inline constexpr float kInf = std::numeric_limits<float>::infinity();
inline constexpr float kNaN = std::numeric_limits<float>::quiet_NaN();

// std::min, max and clamp return references, which can force their arguments into a GPU's local memory.
template <class T>
LATENTIA_HD constexpr T smaller(T a, T b) {
  return b < a ? b : a;
}

template <class T>
LATENTIA_HD constexpr T larger(T a, T b) {
  return a < b ? b : a;
}

template <class T>
LATENTIA_HD constexpr T clamped(T value, T low, T high) {
  return smaller(larger(value, low), high);
}

template <class T>
LATENTIA_HD constexpr T ceil_div(T value, T divisor) {
  return value / divisor + (value % divisor > 0 ? 1 : 0);
}

// The half-open interval [begin, end). It is empty when end <= begin.
struct Range {
  int begin = 0;
  int end = 0;

  LATENTIA_HD constexpr bool empty() const { return end <= begin; }
  LATENTIA_HD constexpr int size() const { return empty() ? 0 : end - begin; }
  LATENTIA_HD constexpr bool contains(int index) const {
    return static_cast<unsigned>(index) - static_cast<unsigned>(begin) < static_cast<unsigned>(size());
  }
  LATENTIA_HD constexpr bool covers(Range other) const { return begin <= other.begin && other.end <= end; }
  constexpr bool operator==(const Range&) const = default;
};

}  // namespace latentia::core
