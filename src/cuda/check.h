// Turns a CUDA status into the library's error.
#pragma once

#include <cuda_runtime_api.h>

#include <string>

#include "latentia/error.h"

namespace latentia::gpu {

// `what` names the action, as in "launching the merge".
inline void check(cudaError_t status, const char* what) {
  if (status == cudaSuccess) return;
  cudaGetLastError();  // or the next launch would report this failure as its own
  throw Error(Error::Kind::kDevice, std::string("CUDA failed while ") + what + ": " + cudaGetErrorString(status));
}

}  // namespace latentia::gpu
