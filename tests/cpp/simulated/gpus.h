// GPUs that run nothing. The linker sends the library's CUDA calls here, where each is checked against the rules that
// CUDA documents for it, so shapes too large for any machine, and GPUs that we lack, can be tested without one.
#pragma once

#include <array>
#include <cstddef>
#include <cstdint>
#include <set>
#include <string_view>
#include <vector>

namespace latentia::tests {

struct SimulatedGpu {
  std::string_view name;
  int compute_capability;
  int processors;
  int shared_kilobytes;  // that a block may ask for
};

inline constexpr std::array<SimulatedGpu, 6> kGpus{{{"H100", 90, 132, 227},
                                                    {"H100 slice", 90, 16, 227},
                                                    {"T4", 75, 40, 64},
                                                    {"A100", 80, 108, 163},
                                                    {"L40", 89, 142, 99},
                                                    {"B200", 100, 148, 227}}};

struct Simulation {
  int current_device = 0;
  int launches = 0;
  int last_launch_device = -1;
  int live_allocations = 0;
  int calls_until_failure = -1;                 // counts the calls that need memory. At 0, one of them finds none
  std::set<const void*> unjoined_streams = {};  // their last launch is not ordered before the caller's later work
  std::vector<std::size_t> reserved_bytes = {};

  // Addresses, with no memory behind them.
  void* reserve(std::size_t bytes);
  // How many reserved bytes start at an address.
  std::size_t bytes_from(const void* address) const;
};

inline Simulation simulation;

}  // namespace latentia::tests
