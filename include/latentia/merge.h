// Joins the results of attention over disjoint sets of keys.
#pragma once

#include <span>

#include "latentia/export.h"
#include "latentia/results.h"

namespace latentia {

struct MergeOptions {
  Sinks sinks = {};  // give a sink logit either to one part or to the merge
  void* stream = nullptr;
};

// Takes 1 to 32 parts of one shape and dtype. `results` may be one of them. fp32 parts may give a 16-bit output.
LATENTIA_API void merge(std::span<const Results> parts, const Results& results, const MergeOptions& options = {});

}  // namespace latentia
