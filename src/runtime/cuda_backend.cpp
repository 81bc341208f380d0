#include <algorithm>
#include <cstdlib>
#include <optional>
#include <vector>

#include "cuda/backend.h"
#include "cuda/device.h"
#include "runtime/backend.h"
#include "runtime/index_values.h"
#include "runtime/workspace.h"

namespace latentia::runtime {
namespace {

// Checking waits for the stream, which a graph capture does not allow.
bool should_check_values(void* stream) {
  const char* setting = std::getenv("LATENTIA_CHECK");
  return setting != nullptr && std::string_view(setting) == "1" && !gpu::is_capturing(stream);
}

// Copies entries [first, end) to the host, and points `indices` at the copy for as long as the result lives.
[[nodiscard]] std::vector<std::byte> move_to_host(core::Indices& indices, std::int64_t first, std::int64_t end,
                                                  void* stream) {
  if (!indices || end <= first) return {};
  const std::int64_t entry_bytes = indices.is_64_bit ? 8 : 4;
  std::vector<std::byte> copy((end - first) * entry_bytes);
  gpu::copy_to_host(copy.data(), static_cast<const std::byte*>(indices.data) + first * entry_bytes, copy.size(),
                    stream);
  indices.data = copy.data() - first * entry_bytes;
  return copy;
}

void check_on_host(core::MlaProblem problem, void* stream) {
  const std::int64_t last_row = (problem.batch - 1) * problem.page_table.entries_per_request;
  const std::int64_t columns = core::ceil_div(problem.page_table.capacity, problem.cache.page_size);
  const auto pages = move_to_host(problem.page_table.pages, std::min<std::int64_t>(last_row, 0),
                                  std::max<std::int64_t>(last_row, 0) + columns, stream);
  const auto lengths = move_to_host(problem.kv_lengths, 0, problem.batch, stream);
  const auto starts = move_to_host(problem.kv_starts, 0, problem.batch, stream);
  const auto offsets = move_to_host(problem.q_offsets, 0, std::int64_t{problem.batch} + 1, stream);
  check_index_values(problem);
}

void check_on_host(core::SlotCopy copy, void* stream) {
  const auto slots = move_to_host(copy.slots, 0, copy.tokens, stream);
  check_index_values(copy);
}

class CudaBackend final : public Backend {
 public:
  std::string_view name() const override { return "cuda"; }
  int device_count() const override { return gpu::device_count(); }
  core::Device device(int index) const override { return gpu::device(index); }
  std::string device_name(int index) const override { return gpu::device_name(index); }
  std::span<const core::MlaKernel> mla_kernels() const override { return gpu::mla_kernels(); }

  bool is_capturing(const core::Launch& launch) const override { return gpu::is_capturing(launch.stream); }

  void synchronize(const core::Launch& launch) const override {
    const gpu::DeviceScope scope(launch.device.index);
    gpu::synchronize(launch.stream);
  }

  void mla(const core::MlaKernel& kernel, const core::MlaProblem& problem, core::Launch launch,
           std::size_t scratch_bytes) const override {
    const gpu::DeviceScope scope(launch.device.index);
    if (should_check_values(launch.stream)) check_on_host(problem, launch.stream);
    std::optional<gpu::Scratch> scratch;
    if (scratch_bytes > 0) {
      launch.workspace = align_workspace(scratch.emplace(launch.device.index, scratch_bytes, launch.stream).data());
    }
    kernel.run(problem, launch);
  }

  void merge(const core::MergeProblem& problem, const core::Launch& launch) const override {
    const gpu::DeviceScope scope(launch.device.index);
    gpu::merge(problem, launch.stream);
  }

  void append(const core::SlotCopy& copy, const core::Launch& launch) const override {
    move_rows(gpu::append, copy, launch);
  }

  void gather(const core::SlotCopy& copy, const core::Launch& launch) const override {
    move_rows(gpu::gather, copy, launch);
  }

 private:
  static void move_rows(void (*move)(const core::SlotCopy&, void*), const core::SlotCopy& copy,
                        const core::Launch& launch) {
    const gpu::DeviceScope scope(launch.device.index);
    if (should_check_values(launch.stream)) check_on_host(copy, launch.stream);
    move(copy, launch.stream);
  }
};

}  // namespace

const Backend& cuda_backend() {
  static const CudaBackend backend;
  return backend;
}

}  // namespace latentia::runtime
