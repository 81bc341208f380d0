#include "cpu/dual_path.h"

#include <algorithm>
#include <array>
#include <cstring>
#include <vector>

#include "cpu/routines.h"
#include "cpu/rows.h"
#include "cpu/threads.h"

namespace latentia::cpu {
namespace {

using core::Passage;

constexpr int kBlockTokens = 48;

// Multiplies blocks of tokens by one head's weights, with attention's two products: the weights are its keys where
// their inputs are contiguous, and otherwise its values.
class HeadProduct {
 public:
  HeadProduct(const core::HeadWeights& weights, core::Dtype dtype, const Routines& routines)
      : weights_(weights),
        dtype_(dtype),
        routines_(routines),
        tile_keys_(routines.blocking.tile_keys),
        are_keys_(weights.output_stride != size_of(dtype)),
        inputs_(round_up(weights.inputs, kKeyWidthMultiple)),
        outputs_(round_up(weights.outputs, std::max(kValueWidthMultiple, tile_keys_))),
        rows_(std::size_t{kBlockTokens} * inputs_),
        sums_(std::size_t{kBlockTokens} * outputs_),
        scores_(std::size_t{kBlockTokens} * tile_keys_),
        padded_(is_padded() ? std::size_t{1} * tile_keys_ * padded_width() : 0) {
    decays_.fill(1);
  }

  float* input(int row) { return &rows_[std::size_t{1} * row * inputs_]; }
  float* output(int row) { return &sums_[std::size_t{1} * row * outputs_]; }

  void multiply(int head, int rows) {
    const Steps& steps = routines_.fp32->few_rows;  // NOLINT(bugprone-unchecked-optional-access): only AMX has none
    const core::Dtype stored = is_padded() ? core::Dtype::kFloat32 : dtype_;
    const auto* anywhere = reinterpret_cast<const std::byte*>(this);
    const Lines nothing_ahead{&anywhere, 0};
    RowBlock block{.rows = rows,
                   .widths = {.key = inputs_, .value = outputs_},
                   .queries = reinterpret_cast<std::byte*>(rows_.data()),
                   .row_stride = inputs_,
                   .key_stride = 1,
                   .decays = decays_.data(),
                   .sums = sums_.data()};
    for (int first = 0; first < (are_keys_ ? weights_.outputs : weights_.inputs); first += tile_keys_) {
      list_tile(head, first);
      if (are_keys_) {
        block.scores = scores_.data();
        steps.score(block, tile_, stored, nothing_ahead);
        for (int row = 0; row < rows; ++row) {
          std::copy_n(&scores_[std::size_t{1} * row * tile_keys_], tile_.count, output(row) + first);
        }
      } else {
        block.scores = rows_.data() + first;
        block.has_sums = first > 0;
        steps.accumulate(block, tile_, stored, nothing_ahead);
      }
    }
  }

 private:
  int width() const { return are_keys_ ? weights_.inputs : weights_.outputs; }
  int padded_width() const { return are_keys_ ? inputs_ : outputs_; }
  bool is_padded() const { return width() != padded_width(); }

  void list_tile(int head, int first) {
    tile_.count = std::min(tile_keys_, (are_keys_ ? weights_.outputs : weights_.inputs) - first);
    for (int key = 0; key < round_up(tile_.count, kKeyMultiple); ++key) {
      const int index = first + std::min(key, tile_.count - 1);
      const std::byte* row = are_keys_ ? weights_.at(head, 0, index) : weights_.at(head, index, 0);
      if (is_padded()) {
        float* copy = &padded_[std::size_t{1} * key * padded_width()];
        routines_.widen(row, dtype_, width(), copy);
        row = reinterpret_cast<const std::byte*>(copy);
      }
      tile_.keys[key] = tile_.values[key] = row;
    }
  }

  const core::HeadWeights& weights_;
  core::Dtype dtype_;
  const Routines& routines_;
  int tile_keys_;
  bool are_keys_;
  int inputs_;  // these two are padded, and the padding stays zero
  int outputs_;
  std::vector<float> rows_;
  std::vector<float> sums_;
  std::vector<float> scores_;
  std::vector<float> padded_;
  std::array<float, kBlockTokens> decays_{};
  KeyTile tile_;
};

// Merges the other parts into a row's own normalised values, and writes the results.
class PartMerger {
 public:
  PartMerger(const core::OtherParts& others, const core::Results& results, int heads, int width)
      : others_(others), dtype_(results.dtype), writer_(widest_routines(), results, heads), values_(width) {}

  void finish(const Passage& passage, int head, float* own) {
    const Routines& routines = widest_routines();
    PartialRow row{.state = others_.own_state(passage, head), .sums = own, .width = static_cast<int>(values_.size())};
    for (int part = 0; part < others_.count; ++part) {
      routines.widen(others_.values(passage.to, head, part), dtype_, row.width, values_.data());
      row.absorb(routines, others_.state(passage, head, part), values_.data());
    }
    writer_.write(row, {passage.to.request, passage.to.token, head});
  }

 private:
  const core::OtherParts& others_;
  core::Dtype dtype_;
  RowWriter writer_;
  std::vector<float> values_;
};

void project_block(const core::Projection& projection, int head, int first_token, HeadProduct& product,
                   PartMerger& merger) {
  const Routines& routines = widest_routines();
  std::array<Passage, kBlockTokens> passages;
  int rows = 0;
  for (int token = first_token; token < first_token + kBlockTokens; ++token) {
    const Passage passage = projection.route.passage(token);
    if (!passage.reads()) continue;
    routines.widen(row_at(projection.from, passage.from, head), projection.dtype, projection.weights.inputs,
                   product.input(rows));
    passages[rows++] = passage;
  }
  if (rows > 0) product.multiply(head, rows);
  for (int row = 0; row < rows; ++row) {
    if (projection.others.own_lse.data != nullptr) {
      merger.finish(passages[row], head, product.output(row));
    } else {
      routines.narrow(product.output(row), 1, projection.weights.outputs, projection.results.dtype,
                      row_at(projection.results.out, passages[row].to, head));
    }
  }
}

class CpuSteps final : public core::DualPathSteps {
 public:
  void divide(const core::KeyDivision& division, const core::Launch& /*launch*/) const override {
    for (int group = 0; group < division.expanded.groups; ++group) {
      division.divide(group, 0, 1, [](int value) { return value; });
    }
  }

  void join(const core::RowJoin& join, const core::Launch& /*launch*/) const override {
    const core::Route& route = join.route;
    const int threads = threads_to_move(std::int64_t{route.tokens} * join.heads * (join.left_bytes + join.right_bytes));
    parallel_for(route.tokens, threads, [&](std::int64_t token, int /*thread*/) {
      const Passage passage = route.passage(static_cast<int>(token));
      for (int head = 0; passage.reads() && head < join.heads; ++head) {
        for (int copy = 0; copy < join.copies; ++copy) {
          std::byte* to = row_at(join.to, passage.to, head) + copy * join.copy_stride;
          to = std::copy_n(row_at(join.left, passage.from, head), join.left_bytes, to);
          std::copy_n(row_at(join.right, passage.from, head), join.right_bytes, to);
        }
      }
    });
    for (int group = 0; route.expansion.held != nullptr && group < route.q_len.quotient(route.tokens); ++group) {
      route.expansion.note(group, route.q_len.value());
    }
  }

  void list_slots(const core::Route& route, std::int64_t* slots, const core::Launch& /*launch*/) const override {
    for (int token = 0; token < route.tokens; ++token) slots[token] = route.slot(token);
  }

  void project(const core::Projection& projection, const core::Launch& launch, bool /*follows_wait*/) const override {
    constexpr std::int64_t kMultiplyAddsPerThread = 1 << 20;
    const core::HeadWeights& weights = projection.weights;
    const int blocks = core::ceil_div(projection.route.tokens, kBlockTokens);
    const std::int64_t rows = std::int64_t{projection.route.tokens} * projection.heads;
    const int threads =
        threads_for(rows * weights.inputs * weights.outputs, kMultiplyAddsPerThread, launch.device.processors);
    std::vector products(threads, HeadProduct(weights, projection.dtype, widest_routines()));
    std::vector mergers(threads, PartMerger(projection.others, projection.results, projection.heads, weights.outputs));
    parallel_for(std::int64_t{projection.heads} * blocks, threads, [&](std::int64_t index, int thread) {
      project_block(projection, static_cast<int>(index / blocks), static_cast<int>(index % blocks) * kBlockTokens,
                    products[thread], mergers[thread]);
    });
  }

  void merge(const core::PartMerge& merge, const core::Launch& /*launch*/, bool /*follows_wait*/) const override {
    const core::Results& results = merge.results;
    const int threads =
        threads_to_move(std::int64_t{merge.route.tokens} * merge.heads * merge.width * size_of(results.dtype) * 2);
    std::vector mergers(threads, PartMerger(merge.others, results, merge.heads, merge.width));
    std::vector rows(threads, std::vector<float>(merge.width));
    parallel_for(merge.route.tokens, threads, [&](std::int64_t token, int thread) {
      const Passage passage = merge.route.passage(static_cast<int>(token));
      for (int head = 0; passage.reads() && head < merge.heads; ++head) {
        widest_routines().widen(row_at(results.out, passage.to, head), results.dtype, merge.width, rows[thread].data());
        mergers[thread].finish(passage, head, rows[thread].data());
      }
    });
  }

  std::vector<core::DivisionFault> read_faults(const core::KeyDivision& division,
                                               const core::Launch& /*launch*/) const override {
    return {division.faults, division.faults + division.expanded.groups};
  }

  void* fork(const core::Launch& launch) const override { return launch.stream; }
  void rejoin(const core::Launch& /*launch*/) const override {}

  // Rough figures for a server's cores, of which a few fill the memory bus.
  float bytes_per_us(const core::Device& device) const override {
    return 10e3F * static_cast<float>(std::min(device.processors, 16));
  }
  float multiply_adds_per_us(const core::Device& device) const override {
    return 40e3F * static_cast<float>(device.processors);
  }
};

}  // namespace

const core::DualPathSteps& dual_path_steps() {
  static const CpuSteps steps;
  return steps;
}

}  // namespace latentia::cpu
