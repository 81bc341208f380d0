#include "simulated/gpus.h"

#include <cuda.h>
#include <cuda_runtime_api.h>
#include <gtest/gtest.h>

#include <algorithm>
#include <cstddef>
#include <cstdint>
#include <map>
#include <span>
#include <utility>

namespace latentia::tests {
namespace {

constexpr std::size_t kDefaultSharedBytes = 48 << 10;
constexpr int kReservationBits = 48;

cudaStream_t last_recorded = nullptr;

const SimulatedGpu& current_gpu() { return kGpus.at(simulation.current_device); }

std::size_t& shared_bytes_allowed(const void* kernel) {
  static std::map<std::pair<int, const void*>, std::size_t> allowed;
  return allowed.try_emplace({simulation.current_device, kernel}, kDefaultSharedBytes).first->second;
}

cudaError_t take_memory() { return simulation.calls_until_failure-- == 0 ? cudaErrorMemoryAllocation : cudaSuccess; }

void expect_within(std::uint64_t value, std::uint64_t least, std::uint64_t most, const char* what) {
  EXPECT_TRUE(least <= value && value <= most) << what << " is " << value << ", not from " << least << " to " << most;
}

void check_attribute(const cudaLaunchAttribute& attribute, dim3 grid) {
  if (attribute.id == cudaLaunchAttributeClusterDimension) {
    const auto [x, y, z] = attribute.val.clusterDim;
    EXPECT_GE(current_gpu().compute_capability, 90);
    expect_within(std::uint64_t{x} * y * z, 1, 8, "a cluster's size");
    EXPECT_EQ(grid.x % x + grid.y % y + grid.z % z, 0) << "clusters must tile the grid";
  } else if (attribute.id == cudaLaunchAttributeProgrammaticStreamSerialization) {
    EXPECT_EQ(current_gpu().compute_capability, 90) << "only the code for Hopper waits for the kernel before it";
  }
}

CUresult encode_tiled(CUtensorMap* map, CUtensorMapDataType type, cuuint32_t rank, void* data, const cuuint64_t* shape,
                      const cuuint64_t* strides, const cuuint32_t* box, const cuuint32_t* /*steps*/,
                      CUtensorMapInterleave /*interleave*/, CUtensorMapSwizzle swizzle,
                      CUtensorMapL2promotion /*promotion*/, CUtensorMapFloatOOBfill /*fill*/) {
  EXPECT_GE(current_gpu().compute_capability, 90);
  EXPECT_EQ(type, CU_TENSOR_MAP_DATA_TYPE_UINT16);
  EXPECT_EQ(reinterpret_cast<std::uintptr_t>(map) % 64, 0);
  EXPECT_EQ(reinterpret_cast<std::uintptr_t>(data) % 16, 0);
  expect_within(rank, 1, 5, "a map's rank");
  for (cuuint32_t axis = 0; axis < rank; ++axis) {
    expect_within(shape[axis], 1, std::uint64_t{1} << 32, "a map's extent");
    expect_within(box[axis], 1, 256, "a box's extent");
  }
  for (const cuuint64_t stride : std::span(strides, rank - 1)) {
    expect_within(stride, 0, (std::uint64_t{1} << 40) - 1, "a map's stride");
    EXPECT_EQ(stride % 16, 0);
  }
  // TMA's bounds check protects only what lies outside the map.
  std::uint64_t reach = 2 * shape[0];
  for (cuuint32_t axis = 1; axis < rank; ++axis) reach += (shape[axis] - 1) * strides[axis - 1];
  expect_within(reach, 1, simulation.bytes_from(data), "a map's reach in bytes");
  EXPECT_EQ(2 * box[0] % 16, 0);
  if (swizzle != CU_TENSOR_MAP_SWIZZLE_NONE) expect_within(2UL * box[0], 16, 16U << swizzle, "a swizzled row");
  return CUDA_SUCCESS;
}

int attribute_of(const SimulatedGpu& gpu, cudaDeviceAttr which) {
  const std::map<cudaDeviceAttr, int> attributes{{cudaDevAttrComputeCapabilityMajor, gpu.compute_capability / 10},
                                                 {cudaDevAttrComputeCapabilityMinor, gpu.compute_capability % 10},
                                                 {cudaDevAttrMultiProcessorCount, gpu.processors},
                                                 {cudaDevAttrMaxSharedMemoryPerBlockOptin, gpu.shared_kilobytes << 10},
                                                 {cudaDevAttrMemoryClockRate, 2'600'000},
                                                 {cudaDevAttrGlobalMemoryBusWidth, 40 * gpu.processors}};
  return attributes.at(which);
}

}  // namespace

void* Simulation::reserve(std::size_t bytes) {
  reserved_bytes.push_back(bytes);
  return reinterpret_cast<void*>(reserved_bytes.size() << kReservationBits);  // NOLINT(performance-no-int-to-ptr)
}

std::size_t Simulation::bytes_from(const void* address) const {
  const auto number = reinterpret_cast<std::uintptr_t>(address);
  const std::size_t bytes = reserved_bytes.at((number >> kReservationBits) - 1);
  return bytes - std::min(bytes, number % (std::size_t{1} << kReservationBits));
}

// tests/cpp/CMakeLists.txt finds the functions to wrap by this macro.
#define SIMULATED(name) extern "C" cudaError_t __wrap_##name

SIMULATED(cudaLaunchKernelExC)(const cudaLaunchConfig_t* config, const void* kernel, void** /*arguments*/) {
  const auto [x, y, z] = config->gridDim;
  expect_within(x, 1, INT32_MAX, "a grid's x");
  expect_within(y, 1, 65535, "a grid's y");
  expect_within(z, 1, 65535, "a grid's z");
  expect_within(config->blockDim.x, 1, 1024, "a block's size");
  expect_within(config->dynamicSmemBytes, 0, shared_bytes_allowed(kernel), "shared memory");
  for (const auto& attribute : std::span(config->attrs, config->numAttrs)) check_attribute(attribute, config->gridDim);
  if (config->stream != nullptr) simulation.unjoined_streams.insert(config->stream);
  ++simulation.launches;
  simulation.last_launch_device = simulation.current_device;
  return take_memory();  // the first launch loads the kernel
}

SIMULATED(cudaFuncSetAttribute)(const void* kernel, cudaFuncAttribute which, int value) {
  const cudaError_t status = take_memory();
  if (status == cudaSuccess && which == cudaFuncAttributeMaxDynamicSharedMemorySize) {
    expect_within(value, 0, current_gpu().shared_kilobytes << 10, "the shared memory asked for");
    shared_bytes_allowed(kernel) = value;
  }
  return status;
}

SIMULATED(cudaGetDriverEntryPointByVersion)(const char* /*name*/, void** function) {
  *function = reinterpret_cast<void*>(encode_tiled);
  return cudaSuccess;
}

SIMULATED(cudaMallocFromPoolAsync)(void** memory, std::size_t bytes) {
  *memory = simulation.reserve(bytes);
  const cudaError_t status = take_memory();
  simulation.live_allocations += status == cudaSuccess ? 1 : 0;
  return status;
}

SIMULATED(cudaFreeAsync)() {
  --simulation.live_allocations;
  return cudaSuccess;
}

SIMULATED(cudaGetDeviceCount)(int* count) {
  *count = kGpus.size();
  return cudaSuccess;
}

SIMULATED(cudaDeviceGetAttribute)(int* value, cudaDeviceAttr which, int device) {
  *value = attribute_of(kGpus.at(device), which);
  return cudaSuccess;
}

SIMULATED(cudaGetDevice)(int* device) {
  *device = simulation.current_device;
  return cudaSuccess;
}

SIMULATED(cudaSetDevice)(int device) {
  simulation.current_device = device;
  return cudaSuccess;
}

SIMULATED(cudaStreamCreateWithFlags)(cudaStream_t* stream) {
  *stream = reinterpret_cast<cudaStream_t>(stream);  // any handle that is its own
  return take_memory();
}

SIMULATED(cudaEventRecord)(cudaEvent_t /*event*/, cudaStream_t stream) {
  last_recorded = stream;
  return cudaSuccess;
}

SIMULATED(cudaStreamWaitEvent)(cudaStream_t stream) {
  if (stream == nullptr) simulation.unjoined_streams.erase(last_recorded);
  return cudaSuccess;
}

SIMULATED(cudaMemPoolCreate)() { return take_memory(); }
SIMULATED(cudaEventCreateWithFlags)() { return take_memory(); }
SIMULATED(cudaGetDeviceProperties)() { return cudaSuccess; }
SIMULATED(cudaMemPoolSetAttribute)() { return cudaSuccess; }
SIMULATED(cudaStreamSynchronize)() { return cudaSuccess; }
SIMULATED(cudaMemsetAsync)() { return cudaSuccess; }
SIMULATED(cudaMemcpyAsync)() { return cudaSuccess; }

}  // namespace latentia::tests
