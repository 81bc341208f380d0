// Views of the caller's tensors, as kernels see them. Every stride is in bytes and 64 bits wide.
#pragma once

#include <cstddef>
#include <cstdint>

#include "core/portable.h"

namespace latentia::core {

enum class Dtype : std::uint8_t { kFloat16, kBfloat16, kFloat32 };

LATENTIA_HD constexpr int size_of(Dtype dtype) { return dtype == Dtype::kFloat32 ? 4 : 2; }

// One vector per (request, token, head). Packed queries have request_stride 0 and number their tokens across requests.
struct Rows {
  std::byte* data = nullptr;
  std::int64_t request_stride = 0;
  std::int64_t token_stride = 0;
  std::int64_t head_stride = 0;

  LATENTIA_HD std::byte* at(std::int64_t request, std::int64_t token, std::int64_t head) const {
    return data + request * request_stride + token * token_stride + head * head_stride;
  }
};

// Contiguous int32 or int64 values. An absent optional argument has no data.
struct Indices {
  const void* data = nullptr;
  bool is_64_bit = false;

  LATENTIA_HD explicit operator bool() const { return data != nullptr; }

  LATENTIA_HD std::int64_t operator[](std::int64_t index) const {
    return is_64_bit ? read<std::int64_t>(index) : read<std::int32_t>(index);
  }

  // The value as an int. One that does not fit stays out of every valid range instead of wrapping into it.
  LATENTIA_HD int saturated(std::int64_t index) const {
    if (!is_64_bit) return read<std::int32_t>(index);
    return static_cast<int>(clamped<std::int64_t>(read<std::int64_t>(index), -1, INT32_MAX));
  }

 private:
  template <class T>
  LATENTIA_HD T read(std::int64_t index) const {
#ifdef __CUDA_ARCH__
    // Kernels peek at indices while the previous kernel still runs; L1 must not keep what they saw then.
    return __ldcg(static_cast<const T*>(data) + index);
#else
    return static_cast<const T*>(data)[index];
#endif
  }
};

// One contiguous sink logit per head, or no data.
struct SinkLogits {
  const void* data = nullptr;
  Dtype dtype = Dtype::kFloat32;
  bool in_lse = true;
};

// Where attention results go: a vector and a natural-log fp32 LSE per row.
struct Results {
  Rows out;
  Rows lse;
  Dtype dtype = Dtype::kBfloat16;
  SinkLogits sinks;
};

}  // namespace latentia::core
