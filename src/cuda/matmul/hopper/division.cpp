#include "cuda/matmul/hopper/division.h"

#include <algorithm>
#include <bit>
#include <cmath>

#include "cuda/matmul/costs.h"

namespace latentia::gpu {
namespace {

using core::ceil_div;

// The times are fitted to 52 shapes on an H100.
constexpr float kCallUs = 0.7F;
constexpr float kBytesPerUs = 2.65e6F;
constexpr float kGatherSlowdown = 1.12F;
constexpr float kListUsPerPair = 0.0004F;  // a list of one tile's tokens reads all the expert ids

// A cluster lies within one group of 16 or so multiprocessors, so large and odd ones leave some unused.
int usable_processors(const core::Device& device, int splits) {
  if (splits <= 2) return device.processors;
  return device.processors - (std::has_single_bit(static_cast<unsigned>(splits)) ? 12 : 36);
}

float slice_us(float tokens) { return 0.2F + 0.0017F * tokens; }
float results_us(float tokens, int splits) { return 0.013F * tokens + (splits > 1 ? 1.5F + 0.012F * tokens : 0); }

// `ways` is the number of splits, or with experts that of the row tiles in a group.
Q8Division divide_by(const Q8Config& config, const core::Q8Problem& problem, const core::Device& device, int ways) {
  const int row_tiles = ceil_div(problem.weights.rows, kTileRows);
  Q8Division division{.blocks = device.processors, .steps = ceil_div(problem.weights.cols, config.stage_columns())};
  if (problem.expert_ids) {
    division.group_tiles = std::min(ways, row_tiles);
    division.row_groups = ceil_div(row_tiles, division.group_tiles);
    return division;
  }
  division.splits = std::min({ways, kMostSplits, division.steps});
  division.row_groups = row_tiles;
  division.token_tiles = ceil_div(problem.tokens, config.tokens);
  const int tiles = row_tiles * division.token_tiles;
  division.blocks = division.splits > 1 ? tiles * division.splits : std::min(tiles, device.processors);
  return division;
}

}  // namespace

float estimated_us(const Q8Config& config, const core::Q8Problem& problem, const core::Device& device,
                   const Q8Division& division) {
  const ExpectedTiles routing = expected_tiles(problem, config.tokens);
  const auto pairs = static_cast<float>(problem.tokens * problem.slots);
  const auto tokens = static_cast<float>(config.tokens);
  const int processors = usable_processors(device, division.splits);
  const auto clusters = static_cast<float>(std::max(processors / division.splits, 1));
  const float waves = std::ceil(routing.token_tiles * static_cast<float>(division.row_groups) / clusters);

  const auto slices = static_cast<float>(ceil_div(division.steps, division.splits) * config.slices);
  const float tile_us = slices * slice_us(tokens) + results_us(tokens, division.splits);
  const float group_us = static_cast<float>(division.group_tiles) * tile_us * kGatherSlowdown + pairs * kListUsPerPair;
  const float block_us = waves * (problem.expert_ids ? group_us : tile_us);

  const core::Q8Weights& weights = problem.weights;
  const float memory_us = (routing.matrices * static_cast<float>(weights.expert_bytes()) +
                           2 * pairs * (static_cast<float>(weights.rows) + static_cast<float>(weights.cols))) /
                          kBytesPerUs;
  // Each hides most of the other, unless they are nearly equal.
  return kCallUs + preparation_us(problem) + std::sqrt(std::hypot(block_us * block_us, memory_us * memory_us));
}

Q8Division divide(const Q8Config& config, const core::Q8Problem& problem, const core::Device& device, int splits) {
  if (splits > 0 && !problem.expert_ids) return divide_by(config, problem, device, splits);
  Q8Division best = divide_by(config, problem, device, 1);
  float best_us = estimated_us(config, problem, device, best);
  for (const int ways : {2, 3, 4, 6, 8}) {
    const Q8Division division = divide_by(config, problem, device, ways);
    if (division.blocks > usable_processors(device, division.splits)) break;  // a second wave starts too late
    const float us = estimated_us(config, problem, device, division);
    if (us < best_us) {
      best = division;
      best_us = us;
    }
  }
  return best;
}

}  // namespace latentia::gpu
