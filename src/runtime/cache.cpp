#include "runtime/cache.h"

#include <bit>

#include "core/fp8.h"
#include "core/mask.h"
#include "runtime/errors.h"

namespace latentia::runtime {
namespace {

core::Format checked_format(CacheFormat format) {
  switch (format) {
    case CacheFormat::kPlain:
      return core::Format::kPlain;
    case CacheFormat::kFp8x656:
      return core::Format::kFp8x656;
    case CacheFormat::kFp8x584:
      return core::Format::kFp8x584;
    case CacheFormat::kFp8x640:
      return core::Format::kFp8x640;
  }
  reject("format is ", static_cast<int>(format), "; it must be one of CacheFormat");
}

core::PagedRows paged_rows(const Tensor& tensor) {
  const Extents& shape = tensor.shape();
  const bool has_head_axis = shape.rank == 4 && shape[2] == 1;
  if (!has_head_axis) tensor.require_rank(3, "[pages, page_size, row] or [pages, page_size, 1, row]");
  tensor.require_contiguous_rows();
  return {.data = tensor.data(),
          .page_stride = tensor.stride(0),
          .row_stride = tensor.stride(1),
          .width = tensor.count(shape.rank - 1, kMaxWidth)};
}

int usual_rope_dim(int row, Name data) {
  switch (row) {
    case 576:
    case 320:
      return 64;
    case 288:
      return 32;
    case 512:
      return 0;
    default:
      reject("rope_dim is missing; it is only inferred for rows of 576, 512, 320 and 288, and ", data, " has rows of ",
             row);
  }
}

// What lies `offset` bytes into each of the rows.
core::PagedRows part_of(const core::PagedRows& rows, std::int64_t offset, int width) {
  return {.data = rows.data + offset, .page_stride = rows.page_stride, .row_stride = rows.row_stride, .width = width};
}

void split_rows(core::PagedCache& paged, std::optional<std::int64_t> given_rope_dim, Name data) {
  const int row = paged.latent.width;
  const std::int64_t rope_dim = given_rope_dim ? *given_rope_dim : usual_rope_dim(row, data);
  if (rope_dim < 0 || rope_dim >= row) {
    reject("rope_dim is ", rope_dim, "; it must be from 0 to ", row - 1, ", as ", data, " has rows of ", row);
  }
  paged.latent.width -= static_cast<int>(rope_dim);
  paged.rope =
      part_of(paged.latent, std::int64_t{paged.latent.width} * core::size_of(paged.dtype), static_cast<int>(rope_dim));
}

void attach_rope(core::PagedCache& paged, const LatentCache& cache, const Tensor& data) {
  const Tensor rope(kCacheRope.within(data.name().owner), cache.rope, data);
  paged.rope = paged_rows(rope);
  rope.require_shape(data.shape().with_last(cache.rope_dim.value_or(paged.rope.width)), "cache.data and rope_dim");
  rope.require_dtype(paged.dtype, kCacheData.text);
}

void lay_out_plain(core::PagedCache& paged, const LatentCache& cache, const Tensor& data) {
  if (data.holds_codes()) {
    reject(data.name(), " holds bytes, so format must be fp8_656, fp8_584 or fp8_640");
  }
  paged.dtype = data.float_dtype();
  if (data.place().is_gpu && paged.dtype == core::Dtype::kFloat32) {
    refuse(data.name(), " has dtype float32; on a GPU it must be bfloat16 or float16");
  }
  if (cache.rope == nullptr) return split_rows(paged, cache.rope_dim, data.name());
  attach_rope(paged, cache, data);
}

void require_fp8_rows(const core::PagedCache& paged, const LatentCache& cache, const Tensor& data) {
  const core::Fp8Layout layout = core::layout_of(paged.format);
  if (!data.holds_codes()) {
    reject(data.name(), " has dtype ", data.dtype_name(), "; format ", format_name(paged),
           " takes uint8, int8 or float8_e4m3fn");
  }
  if (paged.latent.width != layout.token_bytes) {
    reject(data.name(), " has rows of ", paged.latent.width, " bytes; format ", format_name(paged), " has rows of ",
           layout.token_bytes);
  }
  if (layout.scales == core::ScalePlace::kPageEnd && paged.latent.row_stride != layout.token_bytes) {
    reject(data.name(), " has a row stride of ", paged.latent.row_stride, "; format ", format_name(paged), " needs ",
           layout.token_bytes, ", as each of its pages is one run of bytes");
  }
  if (cache.rope != nullptr) {
    reject(kCacheRope.within(data.name().owner), " is given; format ", format_name(paged),
           " keeps the rotary values in ", data.name());
  }
  if (cache.rope_dim && *cache.rope_dim != core::Fp8Layout::kRopeDim) {
    reject("rope_dim is ", *cache.rope_dim, "; format ", format_name(paged), " has ", core::Fp8Layout::kRopeDim);
  }
}

// Block scales are [pages, page_size, n] or [slots, n], and may lack the last axis when n is 1.
core::PagedRows checked_scales(const Tensor& scales, const core::PagedCache& paged) {
  scales.require_dtype(core::Dtype::kFloat32, "every scale");
  const Extents& shape = scales.shape();
  const bool is_paged = shape.rank >= 2 && shape[0] == paged.pages && shape[1] == paged.page_size;
  if (!is_paged && scales.holds_one_value()) return {.data = scales.data(), .width = 1};

  const int slot_axes = is_paged ? 2 : 1;
  const std::int64_t blocks = shape.rank > slot_axes ? shape.last() : 1;
  if ((!is_paged && shape[0] != paged.slots()) || shape.rank > slot_axes + 1 ||
      !std::has_single_bit(static_cast<std::uint64_t>(blocks)) || blocks > core::layout_of(paged.format).groups) {
    reject(scales.name(), " has shape ", shape, "; it must have one element, or be [", paged.pages, ", ",
           paged.page_size, ", n] or [", paged.slots(), ", n], where n is 1, 2, 4, 8 or 16");
  }
  if (blocks > 1) scales.require_contiguous_rows();
  return {.data = scales.data(),
          .page_stride = scales.stride(0) * (is_paged ? 1 : paged.page_size),
          .row_stride = scales.stride(slot_axes - 1),
          .width = static_cast<int>(blocks)};
}

void attach_scale(core::PagedCache& paged, const LatentCache& cache, const Tensor& data) {
  const Name name = kCacheScale.within(data.name().owner);
  if (cache.scale_tensor == nullptr) {
    paged.scales = {.width = 1};
    paged.scale = checked_scale(name, cache.scale.value_or(1));
    return;
  }
  if (cache.scale) reject(name, " is ", *cache.scale, " and scale_tensor is given too; a cache takes one of them");
  paged.scales = checked_scales(Tensor(name, cache.scale_tensor, data), paged);
}

void lay_out_fp8(core::PagedCache& paged, const LatentCache& cache, const Tensor& data) {
  require_fp8_rows(paged, cache, data);
  const core::Fp8Layout layout = core::layout_of(paged.format);
  paged.latent.width = layout.latent_dim;
  switch (layout.scales) {
    case core::ScalePlace::kInRow:
      paged.scales = part_of(paged.latent, layout.latent_dim, layout.groups);
      break;
    case core::ScalePlace::kPageEnd:
      paged.latent.row_stride = layout.row_bytes();
      paged.scales = part_of(paged.latent, std::int64_t{paged.page_size} * layout.row_bytes(), layout.groups);
      paged.scales.row_stride = layout.token_bytes - layout.row_bytes();
      break;
    case core::ScalePlace::kApart:
      attach_scale(paged, cache, data);
      break;
  }
  paged.rope = part_of(paged.latent, layout.rope_offset(), core::Fp8Layout::kRopeDim);
}

}  // namespace

core::PagedCache checked_cache(const LatentCache& cache, const Tensor& data) {
  core::PagedCache paged;
  paged.format = checked_format(cache.format);
  paged.latent = paged_rows(data);
  paged.pages = data.count(0);
  paged.page_size = data.count(1, core::kMaxTokens);
  if (paged.page_size == 0 || (paged.latent.width == 0 && paged.format == core::Format::kPlain)) {
    reject(data.name(), " has shape ", data.shape(), "; page_size and the row must be at least 1");
  }
  (paged.format == core::Format::kPlain ? lay_out_plain : lay_out_fp8)(paged, cache, data);
  if (paged.format != core::Format::kFp8x640 && (cache.scale || cache.scale_tensor != nullptr)) {
    reject(kCacheScale.within(data.name().owner), " is given; format ", format_name(paged),
           " takes none, as only fp8_640 keeps its scales apart");
  }
  return paged;
}

bool has_block_scales(const core::PagedCache& cache) {
  return cache.format == core::Format::kFp8x640 && !core::has_fixed_scale(cache);
}

std::string_view format_name(const core::PagedCache& cache) {
  if (cache.format == core::Format::kFp8x656) return "fp8_656";
  if (cache.format == core::Format::kFp8x584) return "fp8_584";
  if (cache.format == core::Format::kFp8x640) return "fp8_640";
  if (cache.dtype == core::Dtype::kFloat32) return "fp32";
  return cache.dtype == core::Dtype::kFloat16 ? "fp16" : "bf16";
}

}  // namespace latentia::runtime
