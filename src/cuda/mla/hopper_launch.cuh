// The instances of the Hopper kernel that one configuration ships, and their launch.
#pragma once

#include <algorithm>

#include "cuda/launch.cuh"
#include "cuda/mla/coded_rows.cuh"
#include "cuda/mla/few_rows.cuh"
#include "cuda/mla/fp8_rows.cuh"
#include "cuda/mla/hopper_kernel.cuh"
#include "cuda/mla/list_feed.cuh"
#include "cuda/mla/many_rows.cuh"
#include "cuda/mla/page_feed.cuh"

namespace latentia::gpu {

// The object is the block's shared memory.
template <class Config, class Feed, class Mainloop>
__global__ void __maxnreg__(Config::kValue.registers.each)
    hopper_mla(const __grid_constant__ typename Feed::Params params) {
  extern __shared__ __align__(1024) std::byte shared[];
  reinterpret_cast<HopperMla<Config, Feed, Mainloop>*>(shared)->run(params);
}

template <class Config, class Feed, class Mainloop>
void launch_instance(const typename Feed::Params& params, const core::Launch& launch) {
  constexpr std::size_t kSharedBytes = sizeof(HopperMla<Config, Feed, Mainloop>);
  static_assert(kSharedBytes <= 227 * 1024, "a Hopper block's shared memory");
  constexpr auto kKernel = hopper_mla<Config, Feed, Mainloop>;
  // Teams without work fill the other multiprocessors, or the merge kernel's blocks would crowd onto those.
  const int team_blocks = params.schedule.unit_rows / Config::kValue.rows;
  const Grid grid{.blocks = dim3(team_blocks, std::max(launch.device.processors / team_blocks, 1)),
                  .threads = Config::kValue.warps() * kWarpSize,
                  .shared_bytes = kSharedBytes,
                  .cluster = Config::kValue.cluster,
                  .starts_early = true};
  allow_shared_memory<kKernel>(grid.shared_bytes, launch.device.index);
  gpu::launch(kKernel, grid, launch.stream, params);
}

template <class Config, class Element, int kLatent>
using PlainRows = std::conditional_t<Config::kValue.has_few_rows(), FewRows<Element, kLatent, Config::kValue.rows>,
                                     ManyRows<Element, kLatent, Config::kValue.tile_keys>>;

template <class Config, class Feed, int kLatent>
void launch_plain(const typename Feed::Params& params, const core::Launch& launch) {
  if (cache_of(params.problem).dtype == core::Dtype::kFloat16) {
    return launch_instance<Config, Feed, PlainRows<Config, __half, kLatent>>(params, launch);
  }
  launch_instance<Config, Feed, PlainRows<Config, __nv_bfloat16, kLatent>>(params, launch);
}

template <class Config>
void launch_mla(const MlaParams& params, const core::Launch& launch) {
  if (params.problem.cache.latent.width == 256) return launch_plain<Config, PageFeed<Config>, 256>(params, launch);
  launch_plain<Config, PageFeed<Config>, 512>(params, launch);
}

template <int kRows>
void launch_mla_coded(const MlaParams& params, const core::Launch& launch) {
  const auto launch_codes = [&]<class Codes, int kQueryBytes = 2>() {
    using Config = std::conditional_t<kRows == 16 && Codes::kBits == 4, Rows16Int4, RowsCoded<kRows, kQueryBytes>>;
    launch_instance<Config, PageFeed<Config>, CodedRows<Codes, Config>>(params, launch);
  };
  const core::PagedCache& cache = params.problem.cache;
  if (params.problem.q_is_e4m3) return launch_codes.template operator()<E4m3Codes, 1>();
  if (cache.format == core::Format::kFp8) return launch_codes.template operator()<E4m3Codes>();
  if constexpr (kRows <= kMostIntegerRows) {
    const auto launch_integers = [&]<class Element>(Element) {
      if (cache.format == core::Format::kInt8) return launch_codes.template operator()<IntegerCodes<Element, 8>>();
      launch_codes.template operator()<IntegerCodes<Element, 4>>();
    };
    cache.dtype == core::Dtype::kFloat16 ? launch_integers(__half{}) : launch_integers(__nv_bfloat16{});
  }
}

template <class Config>
void launch_sparse_mla(const SparseMlaParams& params, const core::Launch& launch) {
  launch_plain<Config, ListFeed<Config>, 512>(params, launch);
}

template <class Config, class Params>
void launch_mla_packed(const Params& params, const core::Launch& launch) {
  using enum core::Format;
  using Feed = std::conditional_t<std::is_same_v<Params, MlaParams>, PageFeed<Config>, ListFeed<Config>>;
  const auto launch_format = [&]<core::Format kFormat>() {
    launch_instance<Config, Feed, Fp8Rows<kFormat, Config::kValue.rows>>(params, launch);
  };
  if (cache_of(params.problem).format == kFp8x584) return launch_format.template operator()<kFp8x584>();
  if (cache_of(params.problem).format == kFp8x640) return launch_format.template operator()<kFp8x640>();
  launch_format.template operator()<kFp8x656>();
}

}  // namespace latentia::gpu
