#include "bindings/framework.h"

#include <tvm/ffi/extra/c_env_api.h>

#include <algorithm>
#include <utility>

#include "bindings/arguments.h"

namespace latentia::bindings {
namespace {

OwnedTensor allocate(DLDevice device, DLDataType dtype, int rank, std::int64_t* shape) {
  DLTensor prototype{};
  prototype.device = device;
  prototype.dtype = dtype;
  prototype.ndim = rank;
  prototype.shape = shape;
  TVMFFIObjectHandle tensor = nullptr;
  check_ffi(TVMFFIEnvTensorAlloc(&prototype, &tensor));
  return OwnedTensor(tensor);
}

// Device memory that only work on one stream may use.
struct Workspace {
  OwnedTensor tensor;
  void* stream = nullptr;

  const DLTensor& view() const { return *TVMFFITensorGetDLTensorPtr(tensor.get()); }
  std::byte* data() const { return static_cast<std::byte*>(view().data) + view().byte_offset; }

  bool serves(DLDevice device, void* wanted_stream, std::int64_t bytes) const {
    return tensor != nullptr && stream == wanted_stream && view().device.device_id == device.device_id &&
           view().shape[0] >= bytes;
  }
};

}  // namespace

void* stream_for(const DLTensor& tensor, std::optional<std::int64_t> given) {
  if (given) return reinterpret_cast<void*>(*given);  // NOLINT(performance-no-int-to-ptr): Python holds it as an int
  if (tensor.device.device_type != kDLCUDA) return nullptr;
  return TVMFFIEnvGetStream(kDLCUDA, tensor.device.device_id);
}

OwnedTensor allocate_lse(const DLTensor& query) {
  return allocate(query.device, {kDLFloat, 32, 1}, std::max(query.ndim - 1, 0), query.shape);
}

LentWorkspace lend_workspace(const runtime::Target& target, DLDevice device, std::int64_t bytes) {
  void* stream = target.launch.stream;
  if (device.device_type != kDLCUDA || TVMFFIEnvGetDLPackManagedTensorAllocator() == nullptr ||
      stream != TVMFFIEnvGetStream(kDLCUDA, device.device_id)) {
    return {};
  }

  // Allocating costs about a microsecond, so each thread keeps its last workspace for its next call on that stream.
  // A graph outlives any such block and is replayed on other streams, so it gets its own, from the graph's pool. So
  // does a large call, whose memory the framework could otherwise never take back.
  constexpr std::int64_t kMostKeptBytes = std::int64_t{192} << 20;
  thread_local Workspace kept;
  Workspace own;
  Workspace& workspace = bytes > kMostKeptBytes || target.backend->is_capturing(target.launch) ? own : kept;
  if (!workspace.serves(device, stream, bytes)) {
    workspace.tensor.reset();
    workspace = {.tensor = allocate(device, {kDLUInt, 8, 1}, 1, &bytes), .stream = stream};
  }
  std::byte* data = workspace.data();
  return {.data = data, .owner = std::move(own.tensor)};
}

}  // namespace latentia::bindings
