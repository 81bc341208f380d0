#include "runtime/cache.h"

#include "core/mask.h"
#include "runtime/backend.h"
#include "runtime/errors.h"

namespace latentia {
namespace runtime {
namespace {

constexpr Name kCacheRope{"cache.rope"};
constexpr int kMaxWidth = 1 << 20;

core::PagedRows paged_rows(const Tensor& tensor) {
  tensor.require_rank(3, "[pages, page_size, row]");
  tensor.require_contiguous_rows();
  return {.data = tensor.data(),
          .page_stride = tensor.stride(0),
          .row_stride = tensor.stride(1),
          .width = tensor.count(2, kMaxWidth)};
}

int usual_rope_dim(int row) {
  switch (row) {
    case 576:
    case 320:
      return 64;
    case 288:
      return 32;
    case 512:
      return 0;
    default:
      reject("rope_dim is missing; it is only inferred for rows of 576, 512, 320 and 288, and ", kCacheData,
             " has rows of ", row);
  }
}

void split_rows(core::PagedCache& paged, std::optional<std::int64_t> given_rope_dim) {
  const int row = paged.latent.width;
  const std::int64_t rope_dim = given_rope_dim ? *given_rope_dim : usual_rope_dim(row);
  if (rope_dim < 0 || rope_dim >= row) {
    reject("rope_dim is ", rope_dim, "; it must be from 0 to ", row - 1, ", as ", kCacheData, " has rows of ", row);
  }
  paged.rope = paged.latent;
  paged.rope.width = static_cast<int>(rope_dim);
  paged.latent.width -= paged.rope.width;
  paged.rope.data += std::int64_t{paged.latent.width} * core::size_of(paged.dtype);
}

void attach_rope(core::PagedCache& paged, const LatentCache& cache, const Tensor& data) {
  const Tensor rope(kCacheRope, cache.rope, data);
  paged.rope = paged_rows(rope);
  rope.require_shape(data.shape().with_last(cache.rope_dim.value_or(paged.rope.width)), "cache.data and rope_dim");
  rope.require_dtype(paged.dtype, kCacheData.text);
}

enum class Direction : std::uint8_t { kAppend, kGather };

void copy_slots(Direction direction, const LatentCache& cache, const DLTensor* latent, const DLTensor* rope,
                const DLTensor* given_slots, void* stream) {
  const Tensor data(kCacheData, cache.data);
  const Target target = target_of(data, stream);
  core::SlotCopy copy;
  copy.cache = checked_cache(cache, data);
  const Tensor slots({"slots"}, given_slots, data);
  slots.require_rank(1, "[tokens]");
  copy.slots = slots.indices();
  copy.tokens = slots.shape()[0];

  const auto linear_rows = [&](Name name, const DLTensor* given, int width) -> core::Rows {
    if (given == nullptr && width == 0) return {};
    const Tensor tensor(name, given, data);
    tensor.require_shape({copy.tokens, width}, "slots and the cache");
    tensor.require_dtype(copy.cache.dtype, "the cache");
    tensor.require_contiguous_rows();
    if (direction == Direction::kGather) tensor.require_no_self_overlap();
    return {.data = tensor.data(), .token_stride = tensor.stride(0)};
  };
  copy.latent = linear_rows({"latent"}, latent, copy.cache.latent.width);
  copy.rope = linear_rows({"rope"}, rope, copy.cache.rope.width);

  if (direction == Direction::kAppend) {
    data.require_no_self_overlap();
    if (cache.rope != nullptr) Tensor(kCacheRope, cache.rope).require_no_self_overlap();
  }
  if (copy.tokens == 0) return;
  if (direction == Direction::kAppend) return target.backend->append(copy, target.launch);
  target.backend->gather(copy, target.launch);
}

}  // namespace

core::PagedCache checked_cache(const LatentCache& cache, const Tensor& data) {
  core::PagedCache paged;
  paged.latent = paged_rows(data);
  paged.dtype = data.float_dtype();
  paged.pages = data.count(0);
  paged.page_size = data.count(1, core::kMaxTokens);
  if (paged.page_size == 0 || paged.latent.width == 0) {
    reject(kCacheData, " has shape ", data.shape(), "; page_size and the row must be at least 1");
  }
  if (data.place().is_gpu && paged.dtype == core::Dtype::kFloat32) {
    refuse(kCacheData, " has dtype float32; on a GPU it must be bfloat16 or float16");
  }
  if (cache.rope == nullptr) {
    split_rows(paged, cache.rope_dim);
  } else {
    attach_rope(paged, cache, data);
  }
  return paged;
}

}  // namespace runtime

void LatentCache::append(const DLTensor* latent, const DLTensor* rotary, const DLTensor* slots, void* stream) const {
  runtime::copy_slots(runtime::Direction::kAppend, *this, latent, rotary, slots, stream);
}

void LatentCache::gather(const DLTensor* slots, const DLTensor* latent, const DLTensor* rotary, void* stream) const {
  runtime::copy_slots(runtime::Direction::kGather, *this, latent, rotary, slots, stream);
}

}  // namespace latentia
