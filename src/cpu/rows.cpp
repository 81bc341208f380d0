#include "cpu/rows.h"

#include <algorithm>
#include <cmath>
#include <cstddef>
#include <cstring>

namespace latentia::cpu {
namespace {

float sink_logit(const Routines& routines, const core::SinkLogits& sinks, std::int64_t head) {
  float logit = -core::kInf;
  if (sinks.data != nullptr) {
    routines.widen(static_cast<const std::byte*>(sinks.data) + head * size_of(sinks.dtype), sinks.dtype, 1, &logit);
  }
  return logit;
}

}  // namespace

void PartialRow::absorb(const Routines& routines, core::Softmax other_state, const float* other_sums) {
  if (other_state.mass == 0) return;
  if (state.mass == 0) std::fill_n(sums, width, 0.0F);
  const core::Merged merged = core::merge(state, other_state);
  routines.blend(merged, sums, other_sums, width);
  state = merged.state;
}

void PartialRow::write(const Routines& routines, const core::Results& results, const RowIndex& index,
                       float gain) const {
  const core::Finished row = core::finish(state, sink_logit(routines, results.sinks, index.head), results.sinks.in_lse);
  if (state.mass == 0) std::fill_n(sums, width, 0.0F);
  routines.narrow(sums, state.mass == 0 ? 0 : row.factor * gain, width, results.dtype, index.in(results.out));
  std::memcpy(index.in(results.lse), &row.lse, sizeof row.lse);
  if (results.max_logits.data == nullptr) return;
  // On the CPU a peak is never approximate, but it passes over NaN.
  const float largest = std::isnan(state.mass) ? core::kNaN : state.peak * core::kLn2;
  std::memcpy(index.in(results.max_logits), &largest, sizeof largest);
}

}  // namespace latentia::cpu
