#include "cpu/head_product.h"

#include <algorithm>
#include <utility>

#include "cpu/operands.h"

namespace latentia::cpu {
namespace {

using core::Dtype;

// From about this many tokens on, transposing the weights costs less than summing across lanes does.
constexpr int kManyTokens = 12;

Lines nothing_ahead() {
  static const std::byte anything{};
  static const std::byte* const line = &anything;
  return {&line, 0};
}

}  // namespace

HeadProduct::HeadProduct(const core::HeadWeights& weights, Dtype dtype, Reusable<float>& memory)
    : weights_(weights),
      dtype_(dtype),
      routines_(fastest_vector_routines()),
      operand_dtype_(dtype == Dtype::kBfloat16 && routines_.bf16 ? dtype : Dtype::kFloat32),
      steps_(steps_of(routines_, operand_dtype_)),
      are_values_(weights.output_stride == size_of(dtype)),
      tile_rows_(routines_.blocking.tile_keys),
      inputs_(round_up(weights.inputs, are_values_ ? tile_rows_ : kWidthMultiple)),
      outputs_(round_up(weights.outputs, kWidthMultiple)) {
  const std::size_t rows = std::max(kMostTokens, tile_rows_);
  const std::size_t room = rows * std::max({inputs_, outputs_, tile_rows_});
  tokens_ = memory.at_least(4 * room + steps_.many_rows.packed_floats(tile_rows_, {.key = inputs_}));
  copies_ = tokens_ + room;
  scores_ = copies_ + room;
  sums_ = scores_ + room;
  packed_ = sums_ + room;
}

void HeadProduct::load(int token, const std::byte* input) {
  const Dtype to = are_values_ ? Dtype::kFloat32 : operand_dtype_;  // scores are always fp32
  copy_padded(routines_, input, dtype_, weights_.inputs, inputs_, to,
              reinterpret_cast<std::byte*>(tokens_) + std::ptrdiff_t{token} * inputs_ * size_of(to));
}

void HeadProduct::multiply(int head, int tokens) {
  if (are_values_) return multiply_as_values(head, tokens);
  const bool is_exact_enough = dtype_ != Dtype::kFloat32 || inputs_ <= kWidestSerialSum;
  if (tokens >= kManyTokens && is_exact_enough) return multiply_as_queries(head, tokens);
  multiply_as_keys(head, tokens);
}

void HeadProduct::multiply_as_values(int head, int tokens) {
  PerRow<float> decays;
  decays.fill(1);
  RowBlock block{.rows = tokens,
                 .widths = {.value = outputs_},
                 .row_stride = inputs_,
                 .key_stride = 1,
                 .decays = decays.data(),
                 .sums = sums_};
  for (int first = 0; first < weights_.inputs; first += tile_rows_) {
    block.scores = tokens_ + first;
    steps_.few_rows.accumulate(block, tile_, list_weights(head, first, false), nothing_ahead());
    block.has_sums = true;
  }
}

void HeadProduct::multiply_as_keys(int head, int tokens) {
  const RowBlock block{
      .rows = tokens, .widths = {.key = inputs_}, .queries = operand_row(tokens_, 0, inputs_), .scores = scores_};
  for (int first = 0; first < weights_.outputs; first += tile_rows_) {
    steps_.few_rows.score(block, tile_, list_weights(head, first, false), nothing_ahead());
    for (std::ptrdiff_t token = 0; token < tokens; ++token) {
      std::copy_n(scores_ + token * tile_rows_, tile_.count, output(token) + first);
    }
  }
}

// With a row of weights in each lane, a key's scores are a token's outputs.
void HeadProduct::multiply_as_queries(int head, int tokens) {
  RowBlock block{
      .widths = {.key = inputs_}, .queries = operand_row(copies_, 0, inputs_), .scores = scores_, .packed = packed_};
  for (int first = 0; first < weights_.outputs; first += tile_rows_) {
    list_weights(head, first, true);
    block.rows = std::exchange(tile_.count, tokens);
    for (int token = 0; token < tokens; ++token) tile_.keys[token] = operand_row(tokens_, token, inputs_);
    steps_.many_rows.open(block);
    steps_.many_rows.score(block, tile_, operand_dtype_, nothing_ahead());
    for (std::ptrdiff_t token = 0; token < tokens; ++token) {
      std::copy_n(scores_ + token * routines_.blocking.block_rows, block.rows, output(token) + first);
    }
  }
}

Dtype HeadProduct::list_weights(int head, int first, bool must_copy) {
  const int width = are_values_ ? weights_.outputs : weights_.inputs;
  const int padded_width = are_values_ ? outputs_ : inputs_;
  const bool copies = must_copy || width != padded_width;
  tile_.count = std::min(tile_rows_, (are_values_ ? weights_.inputs : weights_.outputs) - first);
  for (int key = 0; key < round_up(tile_.count, kKeyMultiple); ++key) {
    const int index = first + std::min(key, tile_.count - 1);
    const std::byte* row = are_values_ ? weights_.at(head, index, 0) : weights_.at(head, 0, index);
    std::byte* copy = operand_row(copies_, key, padded_width);
    if (copies) copy_padded(routines_, row, dtype_, width, padded_width, operand_dtype_, copy);
    tile_.keys[key] = tile_.values[key] = copies ? copy : row;
  }
  return copies ? operand_dtype_ : dtype_;
}

std::byte* HeadProduct::operand_row(float* rows, std::ptrdiff_t row, int width) const {
  return reinterpret_cast<std::byte*>(rows) + row * width * size_of(operand_dtype_);
}

}  // namespace latentia::cpu
