// The requests of one launch, in the terms that core::Schedule asks for. A kernel's view adds the keys that they see.
#pragma once

#include "core/attention.h"

namespace latentia::gpu {

template <class Params>
struct ServedRequests {
  const Params& params;

  // One that is left to another kernel has no queries.
  __device__ __forceinline__ core::Request request(int index) const {
    core::Request request = params.problem.request(index);
    if (!params.query_counts.contains(request.sequence.queries)) request.sequence.queries = 0;
    return request;
  }

  __device__ __forceinline__ static int tensor_request(int index) { return index; }
};

}  // namespace latentia::gpu
