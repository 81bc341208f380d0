#include "latentia/append_kv.h"

#include "runtime/backend.h"
#include "runtime/batch.h"
#include "runtime/errors.h"
#include "runtime/kv_cache.h"
#include "runtime/rope.h"

namespace latentia {
namespace runtime {
namespace {

void set_slots(core::KvAppend& append, const AppendKvInputs& inputs, const Tensor& k) {
  const auto require_absent = [](const char* name, const DLTensor* given) {
    if (given != nullptr) reject(name, " is given with slots, which already say where each token goes");
  };
  require_absent("kv_lengths", inputs.kv_lengths);
  require_absent("page_table", inputs.page_table);
  require_absent("q_offsets", inputs.q_offsets);
  require_absent("new_lengths", inputs.new_lengths);
  append.slots = checked_token_values(Tensor({"slots"}, inputs.slots, k), k);
}

void set_new_lengths(core::KvAppend& append, const DLTensor* given, const Requests& requests, const Tensor& k) {
  if (append.q_offsets) reject("new_lengths is given with q_offsets; it needs as many tokens for every request");
  if (append.tokens == 0 && append.batch > 0) reject("k has shape ", k.shape(), "; new_lengths needs a new token");
  const core::Indices lengths = requests.checked_values({"new_lengths"}, given);
  if (lengths.is_64_bit) reject("new_lengths has dtype int64; it must be int32");
  if (append.batch > 0 && lengths.data == append.kv_lengths.data) {
    reject("new_lengths starts where kv_lengths does; they must not overlap");
  }
  append.new_lengths = reinterpret_cast<std::int32_t*>(Tensor({"new_lengths"}, given).data());
}

void set_lengths(core::KvAppend& append, const AppendKvInputs& inputs, const Tensor& k, const Tensor& k_cache) {
  if (inputs.kv_lengths == nullptr) reject("slots and kv_lengths are both missing; one must say where the tokens go");
  const Requests requests(k, inputs.q_offsets);
  append.batch = requests.count();
  append.q_offsets = requests.q_offsets();
  append.kv_lengths = requests.checked_values({"kv_lengths"}, inputs.kv_lengths);
  append.page_table = checked_positions(k_cache, inputs.page_table, requests);
  if (inputs.page_table != nullptr) append.page_size = core::Divisor(k_cache.count(1));
  if (inputs.new_lengths != nullptr) set_new_lengths(append, inputs.new_lengths, requests, k);
}

void require_writable(const Tensor& k_cache, const Tensor& v_cache) {
  k_cache.require_no_self_overlap();
  v_cache.require_no_self_overlap();
  if (!k_cache.empty() && k_cache.data() == v_cache.data()) {
    reject("v_cache starts where k_cache does; they must not overlap");
  }
  const std::int64_t heads = k_cache.shape()[2];
  if (heads * (k_cache.shape().last() + v_cache.shape().last()) > core::kMaxTokens) {
    reject("k_cache has ", heads, " heads; a token's keys and values must be at most ", core::kMaxTokens, " numbers");
  }
}

// `rows` are new tokens for `cached`, and as many as `k` has.
core::Rows checked_new_rows(const Tensor& rows, const Tensor& k, const Tensor& cached) {
  Extents shape = k.shape().with_last(cached.shape().last());
  shape.values[shape.rank - 2] = cached.shape()[2];
  rows.require_shape(shape, cached.name().within("the tokens of k, and the heads and width of "));
  const Tensor& model = cached.holds_e4m3() ? k : cached;
  rows.require_dtype(model.float_dtype(), model.name().text);
  rows.require_contiguous_rows();
  return rows.rows(shape.rank - 1);
}

void set_rope(core::KvAppend& append, const Rope& rope, bool has_slots, const Tensor& k) {
  append.rope = checked_rope(rope, k);
  if (rope.positions != nullptr) {
    append.positions = checked_token_values(Tensor({"positions"}, rope.positions, k), k);
  } else if (has_slots && append.rope.pairs > 0) {
    reject("positions is missing; a rotation needs it with slots, which do not tell a token's position");
  }
}

}  // namespace
}  // namespace runtime

void append_kv(const AppendKvInputs& inputs, const AppendKvOptions& options) {
  using namespace runtime;
  const Tensor k({"k"}, inputs.k);
  const Target target = target_of(k, options.stream);
  const Tensor k_cache({"k_cache"}, inputs.cache.k, k);
  const Tensor v_cache({"v_cache"}, inputs.cache.v, k);
  k_cache.require_rank(4, "[batch, positions, kv_heads, width] or [pages, page_size, kv_heads, width]");

  core::KvAppend append;
  set_tokens(append, k);
  const bool has_slots = inputs.slots != nullptr;
  if (has_slots) {
    set_slots(append, inputs, k);
  } else {
    set_lengths(append, inputs, k, k_cache);
  }
  append.dtype = k.float_dtype();
  const int batch = has_slots && k.shape().rank == 3 ? kNoBatch : append.batch;
  append.cache = checked_kv_cache(inputs.cache, k_cache, v_cache, batch, append.dtype);
  require_writable(k_cache, v_cache);
  append.keys = checked_new_rows(k, k, k_cache);
  append.values = checked_new_rows(Tensor({"v"}, inputs.v, k), k, v_cache);
  set_rope(append, options.rope, has_slots, k);
  if (append.tokens > 0 && append.batch > 0) target.backend->append_kv(append, target.launch);
}

}  // namespace latentia
