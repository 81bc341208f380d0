#include "runtime/rope.h"

#include "runtime/errors.h"

namespace latentia::runtime {
namespace {

core::RopeTable checked_table(const Tensor& table) {
  table.require_contiguous_rows();
  return {.data = table.data(), .position_stride = table.stride(0)};
}

}  // namespace

core::Rope checked_rope(const Rope& rope, const Tensor& rows) {
  if (rope.cos == nullptr && rope.sin == nullptr) {
    if (rope.positions != nullptr) reject("positions is given without cos and sin; only a rotation takes it");
    if (rope.interleaved) reject("interleaved is set without cos and sin; only a rotation takes it");
    return {};
  }
  const Tensor cosines({"cos"}, rope.cos, rows);
  const Tensor sines({"sin"}, rope.sin, rows);
  cosines.require_rank(2, "[positions, rotary width / 2]");
  const std::int64_t most_pairs = rows.shape().last() / 2;
  if (cosines.empty() || cosines.shape()[1] > most_pairs) {
    reject("cos has shape ", cosines.shape(), "; it must have at least one row, of 1 to ", most_pairs,
           " columns, half the width of ", rows.name());
  }
  sines.require_shape(cosines.shape(), "cos");
  sines.require_dtype(cosines.float_dtype(), "cos");
  return {.cosines = checked_table(cosines),
          .sines = checked_table(sines),
          .dtype = cosines.float_dtype(),
          .positions = cosines.count(0),
          .pairs = cosines.count(1),
          .is_interleaved = rope.interleaved};
}

}  // namespace latentia::runtime
