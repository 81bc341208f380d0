#include "cuda/tile/key_source.h"

#include <cudaTypedefs.h>
#include <cuda_runtime_api.h>

#include <algorithm>
#include <array>
#include <cstdint>
#include <string>

#include "cuda/check.h"
#include "latentia/error.h"

namespace latentia::gpu {
namespace {

// Found at run time, because linking the driver would stop the library from loading on a machine without one.
PFN_cuTensorMapEncodeTiled_v12000 find_encoder() {
  void* function = nullptr;
  check(cudaGetDriverEntryPointByVersion("cuTensorMapEncodeTiled", &function, 12000, cudaEnableDefault),
        "finding cuTensorMapEncodeTiled");
  return reinterpret_cast<PFN_cuTensorMapEncodeTiled_v12000>(function);
}

bool is_mappable(const core::PagedCache& cache, const core::PagedRows& rows) {
  const auto fits = [](std::int64_t stride) { return 0 < stride && stride < std::int64_t{1} << 40; };
  return cache.pages > 0 && cache.page_size >= kGroupKeys && fits(rows.row_stride) &&
         (cache.pages == 1 || fits(rows.page_stride));
}

void encode(CUtensorMap& map, const core::PagedCache& cache, const core::PagedRows& rows) {
  static const auto encode_tiled = find_encoder();
  const auto slabs = static_cast<cuuint32_t>(core::ceil_div(rows.width, kBoxColumns));
  const std::array<cuuint64_t, 4> shape{static_cast<cuuint64_t>(std::min(rows.width, kBoxColumns)),
                                        static_cast<cuuint64_t>(cache.page_size), slabs,
                                        static_cast<cuuint64_t>(cache.pages)};
  const std::array<cuuint64_t, 3> strides{
      static_cast<cuuint64_t>(rows.row_stride), kBoxColumns * sizeof(std::uint16_t),
      static_cast<cuuint64_t>(cache.pages == 1 ? rows.row_stride : rows.page_stride)};
  const std::array<cuuint32_t, 4> box{kBoxColumns, kGroupKeys, slabs, 1};
  const std::array<cuuint32_t, 4> steps{1, 1, 1, 1};
  const CUresult result =
      encode_tiled(&map, CU_TENSOR_MAP_DATA_TYPE_UINT16, shape.size(), rows.data, shape.data(), strides.data(),
                   box.data(), steps.data(), CU_TENSOR_MAP_INTERLEAVE_NONE, CU_TENSOR_MAP_SWIZZLE_128B,
                   CU_TENSOR_MAP_L2_PROMOTION_L2_128B, CU_TENSOR_MAP_FLOAT_OOB_FILL_NONE);
  if (result != CUDA_SUCCESS) {
    throw Error(Error::Kind::kDevice, "cuTensorMapEncodeTiled failed on the cache with code " + std::to_string(result));
  }
}

}  // namespace

KeySource describe_keys(const core::PagedCache& cache, bool read_once) {
  const bool has_rope = cache.rope.width > 0;
  core::PagedRows rope = has_rope ? cache.rope : cache.latent;
  rope.width = std::min(rope.width, kBoxColumns);

  KeySource source{.latent = {},
                   .rope = {},
                   .page_size = core::Divisor(cache.page_size),
                   .rope_column = has_rope ? 0 : kBoxColumns,
                   .has_maps = is_mappable(cache, cache.latent) && is_mappable(cache, rope),
                   .read_once = read_once};
  source.all_boxes = source.has_maps && cache.page_size % kGroupKeys == 0;
  if (source.has_maps) {
    encode(source.latent, cache, cache.latent);
    encode(source.rope, cache, rope);
  }
  return source;
}

}  // namespace latentia::gpu
