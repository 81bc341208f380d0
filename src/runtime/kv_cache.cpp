#include "runtime/kv_cache.h"

#include "core/mask.h"
#include "runtime/errors.h"

namespace latentia::runtime {
namespace {

core::HeadPages checked_pages(const Tensor& tensor) {
  const int row_axes = tensor.shape().rank - 1;
  if (tensor.shape()[row_axes - 1] == 0 || tensor.shape().last() == 0) {
    reject(tensor.name(), " has shape ", tensor.shape(), "; its heads and its width must be at least 1");
  }
  tensor.require_contiguous_rows();
  return {.rows = tensor.rows(row_axes), .width = tensor.count(row_axes, kMaxWidth)};
}

void set_dtype(core::KvCache& cache, const Tensor& k, const Tensor& v, core::Dtype fp8_dtype) {
  cache.is_fp8 = k.holds_e4m3();
  if (cache.is_fp8) {
    if (!v.holds_e4m3()) {
      reject(v.name(), " has dtype ", v.dtype_name(), "; it must be float8_e4m3fn or uint8, like ", k.name());
    }
    cache.dtype = fp8_dtype;
    return;
  }
  if (!k.holds_floats()) {
    reject(k.name(), " has dtype ", k.dtype_name(), "; it must be bfloat16, float16, float32, float8_e4m3fn or uint8");
  }
  cache.dtype = k.float_dtype();
  v.require_dtype(cache.dtype, k.name().text);
  if (k.place().is_gpu && cache.dtype == core::Dtype::kFloat32) {
    refuse(k.name(), " has dtype float32; on a GPU it must be bfloat16, float16 or float8_e4m3fn");
  }
}

// Of the codes in `tensor`.
core::HeadValues checked_kv_scale(Name name, const KvScale& scale, const Tensor& tensor, int batch, int heads) {
  if (!scale.value && scale.tensor == nullptr) return {.value = 1};
  if (!tensor.holds_e4m3()) {
    reject(name, " is given and ", tensor.name(), " has dtype ", tensor.dtype_name(),
           "; only a float8_e4m3fn cache takes scales");
  }
  if (scale.tensor == nullptr) return {.value = checked_scale(name, *scale.value)};
  if (scale.value) reject(name, " has both the value ", *scale.value, " and a tensor; it takes one of them");
  const Tensor scales(name, scale.tensor, tensor);
  if (!scales.holds_one_value()) return checked_head_values(scales, batch, heads);
  scales.require_dtype(core::Dtype::kFloat32, "every scale and slope");
  return {.data = reinterpret_cast<const float*>(scales.data())};
}

}  // namespace

core::HeadValues checked_head_values(const Tensor& values, int batch, int heads) {
  values.require_dtype(core::Dtype::kFloat32, "every scale and slope");
  const auto* data = reinterpret_cast<const float*>(values.data());
  if (values.shape() == Extents{heads}) return {.data = data, .head_stride = values.step(0)};
  if (batch == kNoBatch) {
    reject(values.name(), " has shape ", values.shape(), "; it must be [", heads, "], as slots name no request");
  }
  if (values.shape() != Extents{batch, heads}) {
    reject(values.name(), " has shape ", values.shape(), "; it must be [", heads, "] or [", batch, ", ", heads,
           "], for each head or for each request and head");
  }
  return {.data = data, .request_stride = values.step(0), .head_stride = values.step(1)};
}

core::KvCache checked_kv_cache(const KvCache& cache, const Tensor& k, const Tensor& v, int batch,
                               core::Dtype fp8_dtype) {
  const int rank = k.shape().rank;
  v.require_shape(v.shape().rank == rank ? k.shape().with_last(v.shape().last()) : k.shape(), k.name());
  core::KvCache checked{.keys = checked_pages(k),
                        .values = checked_pages(v),
                        .heads = k.count(rank - 2),
                        .pages = rank == 4 ? k.count(0) : 1,
                        .page_size = k.count(rank - 3, core::kMaxTokens)};
  set_dtype(checked, k, v, fp8_dtype);
  checked.keys.scale = checked_kv_scale({"k_scale"}, cache.k_scale, k, batch, checked.heads);
  checked.values.scale = checked_kv_scale({"v_scale"}, cache.v_scale, v, batch, checked.heads);
  return checked;
}

core::PageTable checked_positions(const Tensor& k, const DLTensor* page_table, const Requests& requests) {
  const Extents& shape = k.shape();
  const int page_size = k.count(1, core::kMaxTokens);
  if (page_table == nullptr) {
    k.require_shape({requests.count(), shape[1], shape[2], shape[3]}, requests.source());
    return {.capacity = page_size};
  }
  if (page_size == 0) reject(k.name(), " has shape ", shape, "; with page_table its page_size must be at least 1");
  return requests.checked_page_table(Tensor({"page_table"}, page_table, k), page_size);
}

}  // namespace latentia::runtime
