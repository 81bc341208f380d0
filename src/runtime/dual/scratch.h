// Memory on any target, for the work that enters its stream during one function.
#pragma once

#include <cstddef>
#include <memory>

#include "runtime/backend.h"
#include "runtime/workspace.h"
#ifdef LATENTIA_WITH_CUDA
#include "cuda/device.h"
#endif

namespace latentia::runtime {

// `bytes` includes the room to align the address that `use` is given.
void with_scratch([[maybe_unused]] const Target& target, std::size_t bytes, auto use) {
#ifdef LATENTIA_WITH_CUDA
  if (target.backend != &cpu_backend()) {
    const gpu::DeviceScope scope(target.launch.device.index);
    const gpu::Scratch scratch(target.launch.device.index, bytes, target.launch.stream);
    return use(align_workspace(scratch.data()));
  }
#endif
  use(align_workspace(std::make_unique_for_overwrite<std::byte[]>(bytes).get()));
}

}  // namespace latentia::runtime
