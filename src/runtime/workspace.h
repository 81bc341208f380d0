// Workspace sizes include the room to align it, so callers may pass any bytes.
#pragma once

#include <cstddef>
#include <cstdint>

#include "core/kernel.h"

namespace latentia::runtime {

constexpr std::size_t with_room_to_align(std::size_t bytes) {
  return bytes == 0 ? 0 : bytes + core::kWorkspaceAlignment;
}

inline std::byte* align_workspace(std::byte* memory) {
  return memory + -reinterpret_cast<std::uintptr_t>(memory) % core::kWorkspaceAlignment;
}

}  // namespace latentia::runtime
