#include "cuda/matmul/hopper/kernels.h"

#include <cstdint>
#include <string>
#include <utility>

#include "cuda/matmul/hopper/division.h"
#include "cuda/matmul/narrow.h"
#include "cuda/refusals.h"
#include "cuda/tile/tensor_map.h"

namespace latentia::gpu {
namespace {

std::string refusal(const core::Q8Problem& problem, const core::Device& device) {
  if (std::string reason = needs_hopper(device); !reason.empty()) return reason;
  if (problem.int8_activations) return "activations is 'int8', and it keeps them in 16 bits";
  if (!problem.x.is_aligned(kChunkBytes)) return misaligned("x");
  if (!is_mappable(problem.x)) return "x has a negative stride";
  if (problem.dtype != core::Dtype::kBfloat16 && !problem.weights.fits_fp16()) {
    return "w has a scale of 512 or more, so its weights may not fit the fp16 that x is multiplied in";
  }
  if (problem.expert_ids && problem.x.at(0, problem.tokens, problem.slots) - problem.x.data > kMostGatheredBytes) {
    return "x spans more than 64 GB";
  }
  if (problem.weights.experts > kMostExperts) return "w has more than " + std::to_string(kMostExperts) + " experts";
  return {};
}

// To TMA, codes are lines of 128 bytes, and everything is 16-bit values.
void map_weights(Q8Params& params) {
  constexpr int kLine = 2 * kBoxColumns;
  constexpr int kBlockLines = core::kQ8CodeBytes / kLine;
  const core::Q8Weights& weights = params.problem.weights;
  const auto panels = [&](int block_bytes) {
    return MapAxis{weights.panels(), std::int64_t{weights.blocks()} * block_bytes, kTilePanels};
  };
  const MapAxis experts{weights.experts, weights.expert_bytes()};
  const MapAxis lines{weights.blocks() * kBlockLines, kLine, kSliceBlocks * kBlockLines};
  encode_map(params.codes, weights.codes(0, 0, 0), kBoxColumns, {lines, panels(core::kQ8CodeBytes), experts});
  encode_map(params.scales, weights.scales(0, 0, 0), weights.blocks() * core::kQ8PanelRows,
             {panels(core::kQ8ScaleBytes), experts}, kSliceBlocks * core::kQ8PanelRows);
}

Q8Params params_of(const Q8Config& config, const NarrowProblem& narrow, const core::Launch& launch) {
  const core::Q8Problem& problem = narrow.problem;
  const core::Q8Weights& weights = problem.weights;
  Q8Params params = Q8Params();
  params.problem = problem;
  params.factors = narrow.factors;
  params.division = divide(config, problem, launch.device, launch.splits);
  const Q8Division& division = params.division;
  params.slots = core::Divisor(problem.slots);
  params.splits = core::Divisor(division.splits);
  params.stores_pairs = weights.rows % 2 == 0 && problem.out.is_aligned(2 * core::size_of(problem.out_dtype));
  map_weights(params);
  if (problem.expert_ids) return params;

  encode_map(params.x, problem.x.data, weights.cols, {MapAxis{problem.tokens, problem.x.token_stride, config.tokens}});
  params.reads_weights_once = division.token_tiles == 1;
  // TMA writes whole chunks at the end of a row.
  params.stores_by_tma = config.stores_by_tma && division.splits == 1 && problem.out_dtype != core::Dtype::kFloat32 &&
                         problem.out.is_aligned(kChunkBytes) && is_mappable(problem.out) &&
                         weights.rows * 2 % kChunkBytes == 0;
  if (params.stores_by_tma) {
    encode_map(params.out, problem.out.data, weights.rows,
               {MapAxis{problem.tokens, problem.out.token_stride, config.tokens}});
  }
  return params;
}

template <int kIndex>
core::Q8Kernel kernel_at() {
  static constexpr Q8Config kConfig = kQ8Configs[kIndex];
  static const std::string name = "sm90_q8_tokens" + std::to_string(kConfig.tokens);
  static const std::string summary =
      "wgmma on weights expanded in registers, " + std::to_string(kConfig.tokens) + " tokens a tile";
  return {
      .name = name,
      .summary = summary,
      .refusal = refusal,
      .estimated_us =
          [](const core::Q8Problem& problem, const core::Device& device) {
            return estimated_us(kConfig, problem, device, divide(kConfig, problem, device, 0));
          },
      .workspace_bytes = [](const core::Q8Problem& problem, const core::Device&) { return narrowing_bytes(problem); },
      .run =
          [](const core::Q8Problem& problem, const core::Launch& launch) {
            launch_hopper_q8<kIndex>(params_of(kConfig, narrow_activations(problem, launch), launch), launch);
          }};
}

}  // namespace

std::vector<core::Q8Kernel> hopper_q8_kernels() {
  return []<int... kIndices>(std::integer_sequence<int, kIndices...>) { return std::vector{kernel_at<kIndices>()...}; }
  (std::make_integer_sequence<int, kQ8Configs.size()>{});
}

}  // namespace latentia::gpu
