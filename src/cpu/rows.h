// Unnormalised result rows: how they are joined, and how they leave the library.
#pragma once

#include <cstdint>

#include "core/arrays.h"
#include "core/softmax.h"
#include "cpu/routines.h"

namespace latentia::cpu {

struct RowIndex {
  std::int64_t request = 0;
  std::int64_t token = 0;
  std::int64_t head = 0;

  std::byte* in(const core::Rows& rows) const { return rows.at(request, token, head); }
};

// Attention over some of a row's keys.
struct PartialRow {
  core::Softmax state;
  float* sums = nullptr;
  int width = 0;

  // Takes in other keys. The sums of a side that has none may hold anything.
  void absorb(const Routines& routines, core::Softmax other_state, const float* other_sums);

  // Applies the sink logit, normalises, and stores the output, the LSE and, if asked for, the largest logit.
  // The gain multiplies the output.
  void write(const Routines& routines, const core::Results& results, const RowIndex& index, float gain = 1) const;
};

}  // namespace latentia::cpu
