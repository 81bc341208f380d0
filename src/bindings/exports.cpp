// The functions of latentia._native. Their arguments are positional, in the order in which they are read here.
#include <vector>

#include "bindings/arguments.h"
#include "bindings/framework.h"
#include "latentia/latentia.h"
#include "runtime/backend.h"
#include "runtime/cache.h"
#include "runtime/mla.h"

namespace latentia::bindings {
namespace {

constexpr TVMFFIAny kNone{};

LatentCache read_cache(Arguments& arguments) {
  return {.data = arguments.tensor("cache.data"),
          .rope = arguments.optional_tensor("cache.rope"),
          .rope_dim = arguments.optional_integer("rope_dim")};
}

Results read_results(Arguments& arguments) {
  return {.out = arguments.optional_tensor("out"), .lse = arguments.optional_tensor("lse")};
}

void* read_stream(Arguments& arguments, const DLTensor* first) {
  return stream_for(*first, arguments.optional_integer("stream"));
}

// The tensors come first, so that Python can convert them as one run.
struct MlaArguments {
  MlaInputs inputs;
  Results results;
  MlaOptions options;
  MlaPlan plan;

  explicit MlaArguments(Arguments& arguments) {
    inputs.q_latent = arguments.tensor("q_latent");
    inputs.q_rope = arguments.optional_tensor("q_rope");
    inputs.cache.data = arguments.tensor("cache.data");
    inputs.cache.rope = arguments.optional_tensor("cache.rope");
    inputs.page_table = arguments.tensor("page_table");
    inputs.kv_lengths = arguments.tensor("kv_lengths");
    inputs.kv_starts = arguments.optional_tensor("kv_starts");
    inputs.q_offsets = arguments.optional_tensor("q_offsets");
    options.sinks.logits = arguments.optional_tensor("sink_logits");
    options.workspace = arguments.optional_tensor("workspace");
    results = read_results(arguments);

    inputs.cache.rope_dim = arguments.integer("rope_dim");
    options.scale = arguments.number("scale");
    options.causal = arguments.flag("causal");
    options.window = {.left = arguments.optional_integer("window's left side").value_or(-1),
                      .right = arguments.optional_integer("window's right side").value_or(-1)};
    options.sink_tokens = arguments.integer("sink_tokens");
    options.sinks.in_lse = arguments.flag("lse_includes_sink");
    options.align = arguments.flag("align") ? Align::kTopLeft : Align::kBottomRight;
    options.max_q_len = arguments.optional_integer("max_q_len");
    options.batch_invariant = arguments.flag("batch_invariant");
    options.kernel = arguments.optional_text("kernel");
    options.splits = arguments.optional_integer("splits");
    if (const auto planned = arguments.optional_text("plan.kernel")) {
      plan.kernel = *planned;
      options.plan = &plan;
    }
    options.stream = read_stream(arguments, inputs.q_latent);
  }
};

// Returns the LSE if it had to allocate it.
TVMFFIAny mla(Arguments& arguments) {
  MlaArguments given(arguments);
  OwnedTensor lse;
  if (given.results.lse == nullptr) {
    lse = allocate_lse(*given.inputs.q_latent);
    given.results.lse = TVMFFITensorGetDLTensorPtr(lse.get());
  }
  runtime::MlaCall call(runtime::MlaCall::Purpose::kRun, given.inputs, given.results, given.options);
  const OwnedTensor workspace = call.lacks_workspace() ? lend_workspace(call, given.inputs.q_latent->device) : nullptr;
  call.run();
  return lse == nullptr ? kNone : tensor_to_any(lse.release());
}

TVMFFIAny plan_mla(Arguments& arguments) {
  TVMFFIObjectHandle receiver = arguments.skip_none() ? nullptr : arguments.function("receiver");
  const MlaArguments given(arguments);
  const MlaPlan plan = latentia::plan_mla(given.inputs, given.results, given.options);
  if (receiver != nullptr) emit_row(receiver, {plan.kernel}, {static_cast<std::int64_t>(plan.workspace_bytes)});
  return kNone;
}

TVMFFIAny merge(Arguments& arguments) {
  const Results results{.out = arguments.tensor("out"), .lse = arguments.tensor("lse")};
  const MergeOptions options{
      .sinks = {.logits = arguments.optional_tensor("sink_logits"), .in_lse = arguments.flag("lse_includes_sink")},
      .stream = read_stream(arguments, results.out)};
  std::vector<Results> parts;
  while (arguments.has_more()) {
    parts.push_back(
        {.out = arguments.tensor("the out of one of parts"), .lse = arguments.tensor("the lse of one of parts")});
  }
  latentia::merge(parts, results, options);
  return kNone;
}

TVMFFIAny describe_cache(Arguments& arguments) {
  TVMFFIObjectHandle receiver = arguments.function("receiver");
  const LatentCache cache = read_cache(arguments);
  const core::PagedCache paged = runtime::checked_cache(cache, runtime::Tensor(runtime::kCacheData, cache.data));
  emit_row(receiver, {runtime::name_of(paged.dtype)},
           {paged.pages, paged.page_size, paged.latent.width, paged.rope.width});
  return kNone;
}

struct SlotArguments {
  LatentCache cache;
  const DLTensor* latent;
  const DLTensor* rope;
  const DLTensor* slots;
  void* stream;

  explicit SlotArguments(Arguments& arguments)
      : cache(read_cache(arguments)),
        latent(arguments.tensor("latent")),
        rope(arguments.optional_tensor("rope")),
        slots(arguments.tensor("slots")),
        stream(read_stream(arguments, cache.data)) {}
};

TVMFFIAny append(Arguments& arguments) {
  const SlotArguments given(arguments);
  given.cache.append(given.latent, given.rope, given.slots, given.stream);
  return kNone;
}

TVMFFIAny gather(Arguments& arguments) {
  const SlotArguments given(arguments);
  given.cache.gather(given.slots, given.latent, given.rope, given.stream);
  return kNone;
}

TVMFFIAny synchronize(Arguments& arguments) {
  const DLTensor* tensor = arguments.tensor("tensor");
  const runtime::Target target =
      runtime::target_of(runtime::Tensor({"tensor"}, tensor), read_stream(arguments, tensor));
  target.backend->synchronize(target.launch);
  return kNone;
}

// NumPy cannot export bfloat16, so such an array arrives as 16-bit integers.
TVMFFIAny view_as_bfloat16(Arguments& arguments) {
  TVMFFIObjectHandle integers = arguments.tensor_object("tensor");
  DLTensor retyped = *TVMFFITensorGetDLTensorPtr(integers);
  retyped.dtype.code = kDLBfloat;
  TVMFFIObjectHandle view = nullptr;
  check_ffi(TVMFFITensorCreateUnsafeView(integers, &retyped, &view));
  return tensor_to_any(view);
}

TVMFFIAny version(Arguments& arguments) {
  emit_row(arguments.function("receiver"), {latentia::version()}, {});
  return kNone;
}

TVMFFIAny backends(Arguments& arguments) {
  TVMFFIObjectHandle receiver = arguments.function("receiver");
  for (const std::string_view name : latentia::backends()) emit_row(receiver, {name}, {});
  return kNone;
}

TVMFFIAny devices(Arguments& arguments) {
  TVMFFIObjectHandle receiver = arguments.function("receiver");
  for (const DeviceInfo& device : latentia::devices()) {
    emit_row(receiver, {device.backend, device.name}, {device.index, device.processors, device.compute_capability});
  }
  return kNone;
}

TVMFFIAny kernels(Arguments& arguments) {
  TVMFFIObjectHandle receiver = arguments.function("receiver");
  for (const KernelInfo& kernel : latentia::kernels()) {
    emit_row(receiver, {kernel.name, kernel.operation, kernel.backend, kernel.summary}, {kernel.available ? 1 : 0});
  }
  return kNone;
}

}  // namespace

// tvm-ffi finds a module's functions by this prefix.
#define LATENTIA_EXPORT(name)                                                                          \
  extern "C" LATENTIA_API int __tvm_ffi_##name(void* /*self*/, const TVMFFIAny* values, int32_t count, \
                                               TVMFFIAny* result) {                                    \
    return run_export(name, values, count, result);                                                    \
  }

LATENTIA_EXPORT(mla)
LATENTIA_EXPORT(plan_mla)
LATENTIA_EXPORT(merge)
LATENTIA_EXPORT(describe_cache)
LATENTIA_EXPORT(append)
LATENTIA_EXPORT(gather)
LATENTIA_EXPORT(synchronize)
LATENTIA_EXPORT(view_as_bfloat16)
LATENTIA_EXPORT(version)
LATENTIA_EXPORT(backends)
LATENTIA_EXPORT(devices)
LATENTIA_EXPORT(kernels)

}  // namespace latentia::bindings
