#include "runtime/backend.h"

#include <array>

#include "runtime/errors.h"

namespace latentia::runtime {

std::span<const Backend* const> compiled_backends() {
#ifdef LATENTIA_WITH_CUDA
  static const std::array backends{&cpu_backend(), &cuda_backend()};
#else
  static const std::array backends{&cpu_backend()};
#endif
  return backends;
}

Target target_of(const Tensor& first, void* stream) {
  const Place place = first.place();
  const auto backends = compiled_backends();
  if (place.is_gpu && backends.size() == 1) {
    refuse(first.name(), " is on ", place, ", but this build has no GPU kernels; install Latentia with nvcc on PATH");
  }
  if (!place.is_gpu && stream != nullptr) {
    reject("stream is ", stream, ", but ", first.name(), " is on the CPU; only calls on a GPU take a stream");
  }
  const Backend* backend = backends[place.is_gpu ? 1 : 0];
  return {.backend = backend, .launch = {.device = backend->device(place.index), .stream = stream}};
}

}  // namespace latentia::runtime
