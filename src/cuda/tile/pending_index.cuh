// An index on its way from memory. A branch round its read, or any arithmetic on it, would wait for it at once.
#pragma once

#include <cstdint>

#include "core/arrays.h"

namespace latentia::gpu {

class PendingIndex {
 public:
  __device__ __forceinline__ PendingIndex(const core::Indices& indices, std::int64_t entry, bool exists) {
    const auto* halves = static_cast<const int*>(indices.data) + (entry << indices.is_64_bit);
    read(low_, halves, exists);
    read(high_, halves + 1, exists & indices.is_64_bit);
  }

  // -1 if there is none, or if it does not fit an int.
  __device__ __forceinline__ int get(const core::Indices& indices) const {
    return !indices.is_64_bit || high_ == low_ >> 31 ? low_ : -1;
  }

 private:
  __device__ __forceinline__ static void read(int& value, const int* from, bool exists) {
    asm volatile(
        "{\n"
        ".reg .pred exists;\n"
        "setp.ne.s32 exists, %2, 0;\n"
        "@exists ld.global.s32 %0, [%1];\n"
        "}"
        : "+r"(value)
        : "l"(from), "r"(int{exists}));
  }

  int low_ = -1;
  int high_ = -1;
};

}  // namespace latentia::gpu
