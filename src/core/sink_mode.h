// Which of the two kinds of sink a kernel is compiled with.
#pragma once

#include <cstdint>

#include "core/portable.h"

namespace latentia::core {

enum class SinkMode : std::uint8_t { kNone = 0, kTokens = 1, kLogits = 2, kBoth = 3 };

LATENTIA_HD constexpr bool covers(SinkMode mode, SinkMode needed) {
  return (static_cast<int>(needed) & ~static_cast<int>(mode)) == 0;
}

LATENTIA_HD constexpr bool has_sink_tokens(SinkMode mode) { return covers(mode, SinkMode::kTokens); }
LATENTIA_HD constexpr bool has_sink_logits(SinkMode mode) { return covers(mode, SinkMode::kLogits); }

constexpr SinkMode sink_mode(bool tokens, bool logits) {
  return static_cast<SinkMode>((tokens ? 1 : 0) + (logits ? 2 : 0));
}

}  // namespace latentia::core
