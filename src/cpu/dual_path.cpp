#include "cpu/dual_path.h"

#include <algorithm>
#include <array>
#include <vector>

#include "cpu/head_product.h"
#include "cpu/routines.h"
#include "cpu/rows.h"
#include "cpu/threads.h"

namespace latentia::cpu {
namespace {

using core::Passage;

constexpr int kBlockTokens = HeadProduct::kMostTokens;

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
    product.load(rows, row_at(projection.from, passage.from, head));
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
    thread_local std::vector<Reusable<float>> memories;
    if (std::ssize(memories) < threads) memories.resize(threads);
    std::vector<HeadProduct> products;
    products.reserve(threads);
    for (int thread = 0; thread < threads; ++thread) products.emplace_back(weights, projection.dtype, memories[thread]);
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
