// Multiplies a block of tokens by one head's weights, with attention's two products.
#pragma once

#include <cstddef>

#include "core/dual_path.h"
#include "cpu/reusable.h"
#include "cpu/routines.h"
#include "cpu/tile.h"

namespace latentia::cpu {

class HeadProduct {
 public:
  static constexpr int kMostTokens = 64;

  HeadProduct(const core::HeadWeights& weights, core::Dtype dtype, Reusable<float>& memory);

  void load(int token, const std::byte* input);
  // Uses up the tokens that were loaded.
  void multiply(int head, int tokens);
  float* output(std::ptrdiff_t token) const { return sums_ + token * outputs_; }

 private:
  // Each is named after what the weights stand for. Only as values do they have contiguous outputs.
  void multiply_as_values(int head, int tokens);
  void multiply_as_keys(int head, int tokens);
  void multiply_as_queries(int head, int tokens);

  // Points the tile at the rows of weights from `first` on, or at copies, and gives their dtype.
  core::Dtype list_weights(int head, int first, bool must_copy);
  std::byte* operand_row(float* rows, std::ptrdiff_t row, int width) const;

  const core::HeadWeights& weights_;
  core::Dtype dtype_;
  const Routines& routines_;
  core::Dtype operand_dtype_;
  const StepChoice& steps_;
  bool are_values_;
  int tile_rows_;  // of weights
  int inputs_;     // these two are padded
  int outputs_;

  float* tokens_;
  float* copies_;
  float* packed_;
  float* scores_;
  float* sums_;
  KeyTile tile_;
};

}  // namespace latentia::cpu
