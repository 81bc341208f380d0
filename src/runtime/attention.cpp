#include "runtime/attention.h"

#include <algorithm>

#include "runtime/cache.h"
#include "runtime/errors.h"

namespace latentia::runtime {
namespace {

// The CPU widens everything to fp32. A GPU multiplies in the cache's dtype, which for the FP8 formats is bf16.
void require_query_dtype(const Tensor& q, const core::PagedCache& cache) {
  const core::Dtype dtype = q.float_dtype();
  if (dtype == cache.dtype) return;
  if (dtype != core::Dtype::kFloat32 && cache.format == core::Format::kPlain) q.require_dtype(cache.dtype, "the cache");
  if (q.place().is_gpu) {
    refuse("q_latent has dtype ", name_of(dtype), "; on a GPU it must be ", name_of(cache.dtype), " for a cache of ",
           format_name(cache));
  }
}

}  // namespace

Queries checked_queries(const Tensor& q, const DLTensor* q_rope, const core::PagedCache& cache) {
  const int row_axes = q.shape().rank - 1;
  require_query_dtype(q, cache);
  q.require_contiguous_rows();
  Queries queries{.latent = q.rows(row_axes), .dtype = q.float_dtype(), .heads = q.count(row_axes - 1)};

  // Where the rotary values are part of the output, models keep them in the same vector as the latent ones.
  if (q_rope == nullptr && cache.value_width() > cache.latent.width && q.shape().last() == cache.value_width()) {
    queries.rope = queries.latent;
    queries.rope.data += std::int64_t{cache.latent.width} * core::size_of(queries.dtype);
    return queries;
  }
  q.require_shape(q.shape().with_last(cache.latent.width), "the cache's latent_dim");

  if (q_rope == nullptr && cache.rope.width == 0) return queries;
  const Tensor rope({"q_rope"}, q_rope, q);
  rope.require_shape(q.shape().with_last(cache.rope.width), "q_latent and the cache's rope_dim");
  rope.require_dtype(queries.dtype, "q_latent");
  rope.require_contiguous_rows();
  if (cache.rope.width > 0) queries.rope = rope.rows(row_axes);
  return queries;
}

Offsets checked_offsets(const DLTensor* q_offsets, const Tensor& q) {
  q.require_rank(3, "[tokens, heads, latent_dim], as q_offsets is given");
  const Tensor offsets({"q_offsets"}, q_offsets, q);
  if (offsets.shape().rank != 1 || offsets.empty()) {
    reject("q_offsets has shape ", offsets.shape(), "; it must be [batch + 1]");
  }
  return {.values = offsets.indices(), .batch = offsets.count(0) - 1};
}

const char* batch_source(bool has_offsets) { return has_offsets ? "the batch of q_offsets" : "the batch of q_latent"; }

core::PageTable checked_page_table(const Tensor& table, int batch, bool has_offsets, int page_size) {
  table.require_rank(2, "[batch, pages per request]");
  table.require_shape({batch, table.shape()[1]}, batch_source(has_offsets));
  const std::int64_t capacity = std::int64_t{table.count(1)} * page_size;
  return {.pages = table.indices(),
          .entries_per_request = table.step(0),
          .capacity = static_cast<int>(std::min<std::int64_t>(capacity, core::kMaxTokens))};
}

int checked_splits(std::optional<std::int64_t> splits) {
  if (!splits) return 0;
  if (*splits < 1) reject("splits is ", *splits, "; it must be at least 1");
  return static_cast<int>(std::min<std::int64_t>(*splits, core::kMaxTokens));
}

std::byte* checked_workspace(const DLTensor* given, std::size_t bytes, const Tensor& q) {
  const Tensor workspace({"workspace"}, given, q);
  workspace.require_bytes();
  workspace.require_rank(1, "[bytes]");
  workspace.require_contiguous_rows();
  if (static_cast<std::size_t>(workspace.shape()[0]) < bytes) {
    reject("workspace has ", workspace.shape()[0], " bytes; this call needs ", bytes, ", as its plan reports");
  }
  return workspace.data();
}

}  // namespace latentia::runtime
