#include "cuda/tile/key_source.h"

#include <algorithm>
#include <cstdint>

namespace latentia::gpu {
namespace {

bool is_mappable(const core::PagedCache& cache, const core::PagedRows& rows) {
  const auto fits = [](std::int64_t stride) { return 0 < stride && stride < kMapStrideLimit; };
  return cache.pages > 0 && cache.page_size >= kGroupKeys && fits(rows.row_stride) &&
         (cache.pages == 1 || fits(rows.page_stride));
}

void encode(CUtensorMap& map, const core::PagedCache& cache, const core::PagedRows& rows) {
  const int slabs = core::ceil_div(rows.width, kBoxColumns);
  encode_map(map, rows.data, std::min(rows.width, kBoxColumns),
             {{{cache.page_size, rows.row_stride, kGroupKeys},
               {slabs, kBoxColumns * sizeof(std::uint16_t), slabs},
               {cache.pages, rows.page_stride, 1}}});
}

}  // namespace

KeySource describe_keys(const core::PagedCache& cache, bool read_once) {
  const bool has_rope = cache.rope.width > 0;
  // To TMA, everything is 16-bit values.
  core::PagedRows latent = cache.latent;
  latent.width = cache.latent_bytes() / 2;
  core::PagedRows rope = has_rope ? cache.rope : latent;
  rope.width = has_rope ? cache.rope_bytes() / 2 : kBoxColumns;

  KeySource source{
      .latent = {},
      .rope = {},
      .page_size = core::Divisor(cache.page_size),
      .rope_column = has_rope ? 0 : kBoxColumns,
      .has_maps = !core::is_packed_fp8(cache.format) && is_mappable(cache, latent) && is_mappable(cache, rope),
      .read_once = read_once};
  source.all_boxes = source.has_maps && cache.page_size % kGroupKeys == 0;
  if (source.has_maps) {
    encode(source.latent, cache, latent);
    encode(source.rope, cache, rope);
  }
  return source;
}

}  // namespace latentia::gpu
