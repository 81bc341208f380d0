// Reasons to refuse a call that several operators' kernels give.
#pragma once

#include <string>
#include <string_view>

#include "core/kernel.h"

namespace latentia::gpu {

inline constexpr int kChunkBytes = 16;

inline std::string misaligned(std::string_view name, int bytes = kChunkBytes) {
  return std::string(name) + " has rows that are not aligned to " + std::to_string(bytes) +
         " bytes; check its offset and strides";
}

// Empty on Hopper.
inline std::string needs_hopper(const core::Device& device) {
  if (device.compute_capability == 90) return {};
  return "it needs a GPU of compute capability 9.0, and this one has " +
         std::to_string(device.compute_capability / 10) + "." + std::to_string(device.compute_capability % 10);
}

}  // namespace latentia::gpu
