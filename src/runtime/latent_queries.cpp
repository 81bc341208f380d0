#include "runtime/latent_queries.h"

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

}  // namespace latentia::runtime
