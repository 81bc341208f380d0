#include "cpu/rows.h"

#include <algorithm>
#include <cmath>
#include <cstddef>
#include <cstring>

namespace latentia::cpu {

void PartialRow::absorb(const Routines& routines, core::Softmax other_state, const float* other_sums) {
  if (other_state.mass == 0) return;
  if (state.mass == 0) std::fill_n(sums, width, 0.0F);
  const core::Merged merged = core::merge(state, other_state);
  routines.blend(merged, sums, other_sums, width);
  state = merged.state;
}

RowWriter::RowWriter(const Routines& routines, const core::Results& results, int heads)
    : routines_(routines), results_(results) {
  if (results.sinks.data == nullptr) return;
  sink_logits_.resize(heads);
  routines.widen(static_cast<const std::byte*>(results.sinks.data), results.sinks.dtype, heads, sink_logits_.data());
}

void RowWriter::write(const PartialRow& row, const RowIndex& index) const {
  store({row, index}, core::finish(row.state, sink_logit(index), results_.sinks.in_lse));
}

void RowWriter::write(std::span<const WholeRow> rows) const {
  constexpr float kLargestSinkLogit = 1e38F;  // finite in base 2
  FinishedRows all;
  for (const WholeRow& row : rows) {
    all.peaks[all.count] = row.values.state.peak;
    all.masses[all.count] = row.values.state.mass;
    all.sink_logits[all.count++] = sink_logit(row.index);
  }
  routines_.finish(all, results_.sinks.in_lse);
  for (int row = 0; row < all.count; ++row) {
    const core::Softmax state = rows[row].values.state;
    const bool is_ordinary =
        std::isfinite(state.peak) && std::isnormal(state.mass) && all.sink_logits[row] < kLargestSinkLogit;
    store(rows[row], is_ordinary ? core::Finished{all.factors[row], all.lses[row]}
                                 : core::finish(state, all.sink_logits[row], results_.sinks.in_lse));
  }
}

void RowWriter::store(const WholeRow& whole, core::Finished finished) const {
  const auto& [row, index, gain] = whole;
  const core::Softmax state = row.state;
  const auto [factor, lse] = finished;
  if (state.mass == 0) std::fill_n(row.sums, row.width, 0.0F);
  routines_.narrow(row.sums, state.mass == 0 ? factor : factor * gain, row.width, results_.dtype,
                   index.in(results_.out));
  const float stored_lse = results_.stored_lse(lse);
  std::memcpy(index.in(results_.lse), &stored_lse, sizeof stored_lse);
  if (results_.max_logits.data == nullptr) return;
  // On the CPU a peak is never approximate, but it passes over NaN.
  const float largest = std::isnan(state.mass) ? core::kNaN : state.peak * core::kLn2;
  std::memcpy(index.in(results_.max_logits), &largest, sizeof largest);
}

}  // namespace latentia::cpu
