// Checks of what attention calls write, shared by every operator.
#pragma once

#include "core/arrays.h"
#include "latentia/results.h"
#include "runtime/tensor.h"

namespace latentia::runtime {

// These take the tensor whose shape, dtype and device the results follow: [..., heads, width].
core::Rows checked_out(const Tensor& out, const Tensor& model);
core::Rows checked_lse(const Tensor& lse, const Tensor& model);
core::Results checked_results(const Results& results, const Sinks& sinks, const Tensor& model);

// For planning: a result that is left out stands for a contiguous one of the model's dtype.
core::Results assumed_results(const Results& results, const Sinks& sinks, const Tensor& model);

}  // namespace latentia::runtime
