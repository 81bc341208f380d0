#include "cuda/device.h"

#include <cuda_runtime_api.h>

#include <cstdint>
#include <mutex>
#include <vector>

#include "cuda/check.h"

namespace latentia::gpu {
namespace {

struct Gpu {
  core::Device device;
  std::once_flag pool_created;
  cudaMemPool_t pool = nullptr;
};

cudaStream_t as_stream(void* stream) { return static_cast<cudaStream_t>(stream); }

int attribute(cudaDeviceAttr which, int index) {
  int value = 0;
  check(cudaDeviceGetAttribute(&value, which, index), "describing a device");
  return value;
}

std::vector<Gpu> find_gpus() {
  int count = 0;
  check(cudaGetDeviceCount(&count), "looking for devices");
  std::vector<Gpu> gpus(count);
  for (int index = 0; index < count; ++index) {
    gpus[index].device = {.index = index,
                          .compute_capability = 10 * attribute(cudaDevAttrComputeCapabilityMajor, index) +
                                                attribute(cudaDevAttrComputeCapabilityMinor, index),
                          .processors = attribute(cudaDevAttrMultiProcessorCount, index),
                          .shared_bytes = attribute(cudaDevAttrMaxSharedMemoryPerBlockOptin, index)};
#ifdef LATENTIA_IMITATED_CAPABILITY  // see cmake/Imitate.cmake
    gpus[index].device.compute_capability = LATENTIA_IMITATED_CAPABILITY;
    gpus[index].device.shared_bytes = LATENTIA_IMITATED_SHARED_KB << 10;
#endif
  }
  return gpus;
}

Gpu& gpu_at(int index) {
  static std::vector<Gpu> gpus = find_gpus();
  if (index < 0 || index >= std::ssize(gpus)) check(cudaErrorInvalidDevice, "looking for the tensors' device");
  return gpus[index];
}

// The default pool returns its memory at every synchronisation, and mapping it again costs more than a decode step.
cudaMemPool_t create_retaining_pool(int index) {
  cudaMemPoolProps properties{};
  properties.allocType = cudaMemAllocationTypePinned;
  properties.location.type = cudaMemLocationTypeDevice;
  properties.location.id = index;
  std::uint64_t retained_bytes = UINT64_MAX;
  cudaMemPool_t pool = nullptr;

  // The first call may come during a graph capture, whose default mode forbids this.
  cudaStreamCaptureMode mode = cudaStreamCaptureModeRelaxed;
  cudaThreadExchangeStreamCaptureMode(&mode);
  cudaError_t status = cudaMemPoolCreate(&pool, &properties);
  if (status == cudaSuccess) status = cudaMemPoolSetAttribute(pool, cudaMemPoolAttrReleaseThreshold, &retained_bytes);
  cudaThreadExchangeStreamCaptureMode(&mode);
  check(status, "creating a pool for scratch memory");
  return pool;
}

}  // namespace

int device_count() {
  int count = 0;
  if (cudaGetDeviceCount(&count) == cudaSuccess) return count;
  cudaGetLastError();
  return 0;
}

core::Device device(int index) { return gpu_at(index).device; }

std::string device_name(int index) {
  cudaDeviceProp properties{};
  check(cudaGetDeviceProperties(&properties, index), "describing a device");
  return properties.name;
}

DeviceScope::DeviceScope(int index) : index_(index) {
  // A new thread reports device 0 but has no context yet, and encoding a tensor map needs one.
  thread_local bool has_context = false;
  check(cudaGetDevice(&previous_), "reading the current device");
  if (previous_ == index && has_context) return;
  check(cudaSetDevice(index), "selecting the tensors' device");
  has_context = true;
}

DeviceScope::~DeviceScope() {
  if (previous_ != index_) cudaSetDevice(previous_);
}

bool is_capturing(void* stream) {
  if (stream == nullptr) return false;  // the default stream cannot be captured
  cudaStreamCaptureStatus status = cudaStreamCaptureStatusNone;
  check(cudaStreamIsCapturing(as_stream(stream), &status), "querying the stream");
  return status != cudaStreamCaptureStatusNone;
}

void synchronize(void* stream) { check(cudaStreamSynchronize(as_stream(stream)), "waiting for the stream"); }

void copy_to_host(void* host, const void* source, std::size_t bytes, void* stream) {
  check(cudaMemcpyAsync(host, source, bytes, cudaMemcpyDefault, as_stream(stream)), "copying indices to the host");
  synchronize(stream);
}

Scratch::Scratch(int index, std::size_t bytes, void* stream) : stream_(stream) {
  Gpu& gpu = gpu_at(index);
  std::call_once(gpu.pool_created, [&] { gpu.pool = create_retaining_pool(index); });
  check(cudaMallocFromPoolAsync(&data_, bytes, gpu.pool, as_stream(stream)), "allocating scratch memory");
}

Scratch::~Scratch() { cudaFreeAsync(data_, as_stream(stream_)); }

}  // namespace latentia::gpu
