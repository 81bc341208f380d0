#include "bindings/signatures.h"

#include "bindings/framework.h"

namespace latentia::bindings {
namespace {

void read_layout(Arguments& arguments, LatentCache& cache) {
  cache.format = static_cast<CacheFormat>(arguments.integer("format"));
  cache.rope_dim = arguments.optional_integer("rope_dim");
}

void read_memory(Arguments& arguments, LatentCache& cache) {
  cache.data = arguments.tensor("cache.data");
  cache.rope = arguments.optional_tensor("cache.rope");
  if (arguments.next_is_tensor()) {
    cache.scale_tensor = arguments.tensor("cache.scale");
  } else if (!arguments.skip_none()) {
    cache.scale = arguments.number("cache.scale");
  }
}

void read_own_options(Arguments& arguments, MlaInputs& inputs, MlaOptions& options) {
  read_layout(arguments, inputs.cache);
  options.max_q_len = arguments.optional_integer("max_q_len");
  options.causal = arguments.flag("causal");
  options.window = {.left = arguments.optional_integer("window's left side").value_or(-1),
                    .right = arguments.optional_integer("window's right side").value_or(-1)};
  options.sink_tokens = arguments.integer("sink_tokens");
  options.align = arguments.flag("align") ? Align::kTopLeft : Align::kBottomRight;
}

void read_own_tensors(Arguments& arguments, MlaInputs& inputs, MlaOptions& /*options*/) {
  read_memory(arguments, inputs.cache);
  inputs.page_table = arguments.tensor("page_table");
  inputs.kv_lengths = arguments.tensor("kv_lengths");
  inputs.kv_starts = arguments.optional_tensor("kv_starts");
}

void read_own_options(Arguments& arguments, SparseMlaInputs& inputs, SparseMlaOptions& /*options*/) {
  read_layout(arguments, inputs.keys.cache);
  arguments.optional_integer("max_q_len");  // every token has its own keys, so it sizes nothing
  if (arguments.flag("extra")) read_layout(arguments, inputs.extra.emplace(SparseKeys{}).cache);
}

void read_keys(Arguments& arguments, SparseKeys& keys, const char* indices, const char* counts, const char* table) {
  read_memory(arguments, keys.cache);
  keys.indices = arguments.tensor(indices);
  keys.counts = arguments.optional_tensor(counts);
  keys.page_table = arguments.optional_tensor(table);
}

void read_own_tensors(Arguments& arguments, SparseMlaInputs& inputs, SparseMlaOptions& options) {
  options.max_logits = arguments.optional_tensor("max_logits");
  read_keys(arguments, inputs.keys, "indices", "counts", "page_table");
  if (inputs.extra) read_keys(arguments, *inputs.extra, "extra.indices", "extra.counts", "extra.page_table");
}

}  // namespace

LatentCache read_cache(Arguments& arguments) {
  LatentCache cache;
  read_layout(arguments, cache);
  read_memory(arguments, cache);
  return cache;
}

template <class Inputs, class Options>
Signature<Inputs, Options>::Signature(Arguments& arguments) {
  results.out = arguments.optional_tensor("out");
  const std::optional<std::int64_t> stream = arguments.optional_integer("stream");
  if (const auto planned = arguments.optional_text("plan.kernel")) {
    plan.kernel = *planned;
    options.plan = &plan;
  }
  options.scale = arguments.number("scale");
  options.sinks.in_lse = arguments.flag("lse_includes_sink");
  options.batch_invariant = arguments.flag("batch_invariant");
  options.kernel = arguments.optional_text("kernel");
  options.splits = arguments.optional_integer("splits");
  read_own_options(arguments, inputs, options);

  inputs.q_latent = arguments.tensor("q_latent");
  inputs.q_rope = arguments.optional_tensor("q_rope");
  options.sinks.logits = arguments.optional_tensor("sink_logits");
  options.workspace = arguments.optional_tensor("workspace");
  results.lse = arguments.optional_tensor("lse");
  inputs.q_offsets = arguments.optional_tensor("q_offsets");
  read_own_tensors(arguments, inputs, options);
  options.stream = stream_for(*inputs.q_latent, stream);
}

template struct Signature<MlaInputs, MlaOptions>;
template struct Signature<SparseMlaInputs, SparseMlaOptions>;

}  // namespace latentia::bindings
