// The functions of latentia._native. Their arguments are positional, in the order in which they are read.
#include <vector>

#include "bindings/arguments.h"
#include "bindings/framework.h"
#include "bindings/signatures.h"
#include "latentia/latentia.h"
#include "runtime/backend.h"
#include "runtime/cache.h"
#include "runtime/operators.h"

namespace latentia::bindings {
namespace {

// Returns the LSE if it had to allocate it.
template <class Signature>
TVMFFIAny attend(Arguments& arguments) {
  Signature given(arguments);
  const DLTensor& query = *given.query;
  OwnedTensor lse;
  if (given.results.lse == nullptr) {
    lse = allocate_lse(query);
    given.results.lse = TVMFFITensorGetDLTensorPtr(lse.get());
  }
  runtime::with_call(runtime::Purpose::kRun, given.inputs, given.results, given.options,
                     [&](auto&& call) { run_call(call, query.device); });
  return lse == nullptr ? kNone : tensor_to_any(lse.release());
}

template <class Signature>
TVMFFIAny plan(Arguments& arguments) {
  TVMFFIObjectHandle receiver = arguments.skip_none() ? nullptr : arguments.function("receiver");
  const Signature given(arguments);
  runtime::with_call(runtime::Purpose::kPlan, given.inputs, given.results, given.options,
                     [&](auto&& call) { emit_plan(receiver, call.plan()); });
  return kNone;
}

constexpr auto mla = attend<MlaSignature>;
constexpr auto plan_mla = plan<MlaSignature>;
constexpr auto sparse_mla = attend<SparseMlaSignature>;
constexpr auto plan_sparse_mla = plan<SparseMlaSignature>;
constexpr auto dual_path_mla = attend<DualPathSignature>;
constexpr auto plan_dual_path_mla = plan<DualPathSignature>;
constexpr auto attention = attend<AttentionSignature>;
constexpr auto plan_attention = plan<AttentionSignature>;

TVMFFIAny merge(Arguments& arguments) {
  const Results results{.out = arguments.tensor("out"),
                        .lse = arguments.tensor("lse"),
                        .empty_lse = static_cast<float>(arguments.number("empty_lse"))};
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
  emit_row(receiver, {runtime::format_name(paged)},
           {paged.pages, paged.page_size, paged.latent.width, paged.rope.width, paged.value_width(),
            runtime::has_block_scales(paged) ? 1 : 0});
  return kNone;
}

struct CopyArguments {
  LatentCache cache;
  const DLTensor* latent;
  const DLTensor* rope;
  void* stream;

  explicit CopyArguments(Arguments& arguments)
      : cache(read_cache(arguments)),
        latent(arguments.tensor("latent")),
        rope(arguments.optional_tensor("rope")),
        stream(read_stream(arguments, cache.data)) {}
};

TVMFFIAny append(Arguments& arguments) {
  const CopyArguments given(arguments);
  const DLTensor* slots = arguments.tensor("slots");
  given.cache.append(given.latent, given.rope, slots, read_rope(arguments), given.stream);
  return kNone;
}

TVMFFIAny gather(Arguments& arguments) {
  const CopyArguments given(arguments);
  if (const DLTensor* slots = arguments.optional_tensor("slots")) {
    given.cache.gather(slots, given.latent, given.rope, given.stream);
    return kNone;
  }
  const PagedRequests requests{.page_table = arguments.tensor("page_table"),
                               .kv_offsets = arguments.tensor("kv_offsets"),
                               .kv_starts = arguments.optional_tensor("kv_starts")};
  given.cache.gather_requests(requests, given.latent, given.rope, given.stream);
  return kNone;
}

TVMFFIAny append_kv(Arguments& arguments) {
  const AppendKvInputs inputs{.k = arguments.tensor("k"),
                              .v = arguments.tensor("v"),
                              .cache = {.k = arguments.tensor("k_cache"),
                                        .v = arguments.tensor("v_cache"),
                                        .k_scale = read_kv_scale(arguments, "k_scale"),
                                        .v_scale = read_kv_scale(arguments, "v_scale")},
                              .slots = arguments.optional_tensor("slots"),
                              .kv_lengths = arguments.optional_tensor("kv_lengths"),
                              .page_table = arguments.optional_tensor("page_table"),
                              .q_offsets = arguments.optional_tensor("q_offsets"),
                              .new_lengths = arguments.optional_tensor("new_lengths")};
  const AppendKvOptions options{.rope = read_rope(arguments), .stream = read_stream(arguments, inputs.k)};
  latentia::append_kv(inputs, options);
  return kNone;
}

TVMFFIAny synchronize(Arguments& arguments) {
  const DLTensor* tensor = arguments.tensor("tensor");
  const runtime::Target target =
      runtime::target_of(runtime::Tensor({"tensor"}, tensor), read_stream(arguments, tensor));
  target.backend->synchronize(target.launch);
  return kNone;
}

// NumPy cannot export bfloat16 or float8, so such an array arrives as integers, followed by its DLPack type code.
TVMFFIAny retype(Arguments& arguments) {
  TVMFFIObjectHandle integers = arguments.tensor_object("tensor");
  DLTensor retyped = *TVMFFITensorGetDLTensorPtr(integers);
  retyped.dtype.code = static_cast<std::uint8_t>(arguments.integer("code"));
  std::int64_t unused = 1;  // tvm-ffi wants a shape and strides even of a scalar, for which NumPy gives none
  if (retyped.ndim == 0) retyped.shape = retyped.strides = &unused;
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

LATENTIA_EXPORT(mla)
LATENTIA_EXPORT(plan_mla)
LATENTIA_EXPORT(sparse_mla)
LATENTIA_EXPORT(plan_sparse_mla)
LATENTIA_EXPORT(dual_path_mla)
LATENTIA_EXPORT(plan_dual_path_mla)
LATENTIA_EXPORT(attention)
LATENTIA_EXPORT(plan_attention)
LATENTIA_EXPORT(merge)
LATENTIA_EXPORT(describe_cache)
LATENTIA_EXPORT(append)
LATENTIA_EXPORT(gather)
LATENTIA_EXPORT(append_kv)
LATENTIA_EXPORT(synchronize)
LATENTIA_EXPORT(retype)
LATENTIA_EXPORT(version)
LATENTIA_EXPORT(backends)
LATENTIA_EXPORT(devices)
LATENTIA_EXPORT(kernels)

}  // namespace latentia::bindings
