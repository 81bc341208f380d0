#include "cpu/schedule.h"

#include <algorithm>
#include <cstdint>

#include "cpu/threads.h"

namespace latentia::cpu {
namespace {

// Costs are rough times in nanoseconds.
constexpr int kCostToReadKey = 60;
constexpr int kCostToStartRow = 160;
constexpr std::int64_t kCostPerThread = 20'000;
// Enough splits that threads end close together, but none so short that starting and merging it shows.
constexpr std::int64_t kSplitsPerThread = 16;
constexpr std::int64_t kEfficientSplitCost = 160'000;
constexpr int kInvariantSplitKeys = 512;

std::int64_t cost_of(const Block& block, const Blocking& blocking) {
  const std::int64_t rows = block.rows.size();
  const auto per_key = static_cast<std::int64_t>(rows * blocking.product_ns) + kCostToReadKey;
  return per_key * block.tiles.count() * blocking.tile_keys + rows * kCostToStartRow;
}

int blocks_in(const core::Request& request, int heads, const Blocking& blocking) {
  const std::int64_t rows = std::int64_t{request.sequence.queries} * heads;
  return static_cast<int>(core::ceil_div<std::int64_t>(rows, blocking.block_rows));
}

std::vector<Block> make_blocks(const core::MlaProblem& problem, const Blocking& blocking) {
  std::vector<Block> blocks;
  blocks.reserve(problem.batch);
  for (int index = 0; index < problem.batch; ++index) {
    const core::Request request = problem.request(index);
    const int count = blocks_in(request, problem.heads, blocking);
    for (int block = 0; block < count; ++block) {
      const core::Range rows = even_share(request.sequence.queries * problem.heads, block, count);
      const core::Range queries{rows.begin / problem.heads, (rows.end - 1) / problem.heads + 1};
      const core::KeySet keys = problem.mask.visible_to_any(request.sequence, queries);
      blocks.push_back({index, request, rows, queries, keys, core::KeyTiles(keys, core::Divisor(blocking.tile_keys))});
    }
  }
  return blocks;
}

// Enough for a request that runs alone to fill a large machine.
int invariant_splits(const Block& block, int heads, const Blocking& blocking) {
  return std::min(core::ceil_div(block.tiles.count(), kInvariantSplitKeys / blocking.tile_keys),
                  kMaxSplits / blocks_in(block.request, heads, blocking));
}

std::int64_t balanced_splits(std::int64_t cost, std::int64_t total_cost, int threads) {
  if (threads == 1) return 1;
  const std::int64_t share = core::ceil_div<std::int64_t>(total_cost, threads);
  const std::int64_t splits_per_thread = std::clamp<std::int64_t>(share / kEfficientSplitCost, 1, kSplitsPerThread);
  return core::ceil_div(cost, core::ceil_div(share, splits_per_thread));
}

}  // namespace

core::Range Block::tiles_of_split(int split) const { return even_share(tiles.count(), split, splits); }

RowIndex Block::index_of(int row_in_block, int heads) const {
  const int row = rows.begin + row_in_block;
  return {request_index, request.first_token + row / heads, row % heads};
}

Schedule make_schedule(const core::MlaProblem& problem, const core::Launch& launch, const Blocking& blocking) {
  Schedule schedule{.blocks = make_blocks(problem, blocking)};
  std::int64_t total_cost = 0;
  for (const Block& block : schedule.blocks) total_cost += cost_of(block, blocking);
  schedule.threads = threads_for(total_cost, kCostPerThread, launch.device.processors);
  for (Block& block : schedule.blocks) {
    std::int64_t wanted = launch.splits;
    if (problem.batch_invariant) {
      wanted = invariant_splits(block, problem.heads, blocking);
    } else if (wanted == 0) {
      wanted = balanced_splits(cost_of(block, blocking), total_cost, schedule.threads);
    }
    block.splits =
        static_cast<int>(std::clamp<std::int64_t>(wanted, 1, std::clamp(block.tiles.count(), 1, kMaxSplits)));
  }
  return schedule;
}

}  // namespace latentia::cpu
