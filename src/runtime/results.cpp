#include "runtime/results.h"

#include "runtime/errors.h"

namespace latentia::runtime {
namespace {

int row_axes(const Tensor& model) { return model.shape().rank - 1; }

core::SinkLogits checked_sinks(const Sinks& sinks, const Tensor& model) {
  if (sinks.logits == nullptr) return {.in_lse = sinks.in_lse};
  const Tensor logits({"sink_logits"}, sinks.logits, model);
  logits.require_shape({model.shape().without_last().last()}, "the number of heads");
  logits.require_contiguous_rows();
  return {.data = logits.data(), .dtype = logits.float_dtype(), .in_lse = sinks.in_lse};
}

void set_out(core::Results& results, const DLTensor* given, const Tensor& model) {
  const Tensor out({"out"}, given, model);
  results.out = checked_out(out, model);
  results.dtype = out.float_dtype();
  if (results.dtype != core::Dtype::kFloat32 && results.dtype != model.float_dtype()) {
    reject("out has dtype ", name_of(results.dtype), "; it must be float32 or the dtype of ", model.name(), ", ",
           name_of(model.float_dtype()));
  }
  out.require_no_self_overlap();
}

void set_lse(core::Results& results, const DLTensor* given, const Tensor& model) {
  const Tensor lse({"lse"}, given, model);
  results.lse = checked_lse(lse, model);
  lse.require_no_self_overlap();
  if (!lse.empty() && results.lse.data == results.out.data) reject("lse starts where out does; they must not overlap");
}

core::Rows contiguous_rows(const Tensor& model, std::int64_t row_bytes) {
  const int axes = row_axes(model);
  const std::int64_t token_stride = row_bytes * model.shape()[axes - 1];
  return {.request_stride = axes == 3 ? token_stride * model.shape()[1] : 0,
          .token_stride = token_stride,
          .head_stride = row_bytes};
}

}  // namespace

core::Rows checked_out(const Tensor& out, const Tensor& model) {
  out.require_shape(model.shape(), "the other inputs");
  out.require_contiguous_rows();
  return out.rows(row_axes(model));
}

core::Rows checked_lse(const Tensor& lse, const Tensor& model) {
  lse.require_shape(model.shape().without_last(), "the output's rows");
  lse.require_dtype(core::Dtype::kFloat32, "every LSE");
  return lse.rows(row_axes(model));
}

core::Results checked_results(const Results& results, const Sinks& sinks, const Tensor& model) {
  core::Results checked;
  checked.sinks = checked_sinks(sinks, model);
  set_out(checked, results.out, model);
  set_lse(checked, results.lse, model);
  return checked;
}

core::Results assumed_results(const Results& results, const Sinks& sinks, const Tensor& model) {
  core::Results assumed{.out = contiguous_rows(model, model.shape().last() * core::size_of(model.float_dtype())),
                        .lse = contiguous_rows(model, sizeof(float)),
                        .dtype = model.float_dtype(),
                        .sinks = checked_sinks(sinks, model)};
  if (results.out != nullptr) set_out(assumed, results.out, model);
  if (results.lse != nullptr) set_lse(assumed, results.lse, model);
  return assumed;
}

}  // namespace latentia::runtime
