// A description of each GPU that the library supports, for testing selection without one.
#pragma once

#include <gtest/gtest.h>

#include <string>
#include <vector>

#include "runtime/selection.h"

namespace latentia {

struct Gpu {
  core::Device device;
  std::string family;  // of the mma.sync MLA kernels that suit it
};

inline Gpu described(int capability, int processors, int shared_kb, const char* family) {
  return {{.compute_capability = capability, .processors = processors, .shared_bytes = shared_kb << 10}, family};
}

inline std::vector<Gpu> gpus() {
  return {described(75, 40, 64, "sm75"),  described(80, 108, 163, "sm80"), described(86, 82, 99, "sm86"),
          described(89, 128, 99, "sm86"), described(90, 132, 227, "sm80"), described(100, 148, 227, "sm80"),
          described(120, 170, 99, "sm86")};
}

// The kernel's name, or the reasons why there is none.
std::string choice(const auto& problem, const core::Device& device) {
  try {
    return std::string(runtime::best_kernel(problem, {&runtime::cuda_backend(), {.device = device}}).name);
  } catch (const Error& error) {
    EXPECT_EQ(error.kind(), Error::Kind::kUnsupported);
    return error.what();
  }
}

inline bool refuses_bf16(const std::string& choice) {
  return choice.starts_with("no cuda kernel") && choice.find("bfloat16") != std::string::npos;
}

}  // namespace latentia
