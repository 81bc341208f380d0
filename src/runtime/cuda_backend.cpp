#include <initializer_list>
#include <optional>
#include <vector>

#include "cuda/backend.h"
#include "cuda/checking.h"
#include "cuda/device.h"
#include "cuda/matmul/convert.h"
#include "runtime/backend.h"
#include "runtime/index_values.h"
#include "runtime/workspace.h"

namespace latentia::runtime {
namespace {

// Points index tensors at copies in host memory, which live as long as this does.
class HostCopies {
 public:
  // A tensor's extent along one axis, and its stride in entries.
  struct Axis {
    std::int64_t extent = 0;
    std::int64_t stride = 1;
  };

  explicit HostCopies(void* stream) : stream_(stream) {}

  void move(core::Indices& indices, std::initializer_list<Axis> axes) {
    if (!indices) return;
    std::int64_t first = 0;
    std::int64_t last = 0;
    for (const Axis axis : axes) {
      if (axis.extent == 0) return;
      (axis.stride < 0 ? first : last) += (axis.extent - 1) * axis.stride;
    }
    const std::int64_t entry_bytes = indices.is_64_bit ? 8 : 4;
    std::vector<std::byte>& copy = copies_.emplace_back((last - first + 1) * entry_bytes);
    gpu::copy_to_host(copy.data(), static_cast<const std::byte*>(indices.data) + first * entry_bytes, copy.size(),
                      stream_);
    indices.data = copy.data() - first * entry_bytes;
  }

  void move(core::PageTable& table, int batch, int page_size) {
    if (!table.pages) return;
    move(table.pages, {{batch, table.entries_per_request}, {core::ceil_div(table.capacity, page_size)}});
  }

  // `entries` for each of a problem's tokens.
  void move(core::QueryIndices& indices, const auto& problem, int entries = 1) {
    const int q_len = problem.q_len.value();
    move(indices.values, {{problem.tokens / q_len, indices.request_stride}, {q_len, indices.token_stride}, {entries}});
  }

 private:
  void* stream_;
  std::vector<std::vector<std::byte>> copies_;
};

template <class Problem>
void move_requests(HostCopies& host, Problem& problem) {
  host.move(problem.page_table, problem.batch, problem.cache.page_size);
  host.move(problem.kv_lengths, {{problem.batch}});
  host.move(problem.q_offsets, {{std::int64_t{problem.batch} + 1}});
}

void check_on_host(core::MlaProblem problem, void* stream) {
  HostCopies host(stream);
  move_requests(host, problem);
  host.move(problem.kv_starts, {{problem.batch}});
  check_index_values(problem);
}

void check_on_host(core::AttentionProblem problem, void* stream) {
  HostCopies host(stream);
  move_requests(host, problem);
  host.move(problem.kv_starts, {{problem.batch}});
  host.move(problem.kv_offsets, {{std::int64_t{problem.batch} + 1}});
  check_index_values(problem);
}

void check_on_host(core::SparseMlaProblem problem, void* stream) {
  HostCopies host(stream);
  host.move(problem.q_offsets, {{std::int64_t{problem.batch} + 1}});
  for (core::KeyList& list : problem.lists) {
    if (!list.page_table.pages) continue;
    host.move(list.page_table, problem.batch, list.cache.page_size);
    host.move(list.indices, problem, list.top_k);
    host.move(list.counts, problem);
  }
  check_index_values(problem);
}

void check_on_host(core::Q8Problem problem, void* stream) {
  HostCopies host(stream);
  host.move(problem.expert_ids, {{std::int64_t{problem.tokens} * problem.slots}});
  check_index_values(problem);
}

void check_on_host(core::SlotCopy copy, void* stream) {
  HostCopies host(stream);
  host.move(copy.slots, {{copy.tokens}});
  host.move(copy.positions, {{copy.tokens}});
  host.move(copy.page_table, copy.batch, copy.cache.page_size);
  host.move(copy.kv_offsets, {{std::int64_t{copy.batch} + 1}});
  host.move(copy.kv_starts, {{copy.batch}});
  check_index_values(copy);
}

void check_on_host(core::KvAppend append, void* stream) {
  HostCopies host(stream);
  move_requests(host, append);
  host.move(append.slots, append);
  host.move(append.positions, append);
  check_index_values(append);
}

template <class Problem>
void check_and_run(const core::Kernel<Problem>& kernel, const Problem& problem, core::Launch launch,
                   std::size_t scratch_bytes) {
  const gpu::DeviceScope scope(launch.device.index);
  if (gpu::should_check_values(launch.stream)) check_on_host(problem, launch.stream);
  std::optional<gpu::Scratch> scratch;
  if (scratch_bytes > 0) {
    launch.workspace = align_workspace(scratch.emplace(launch.device.index, scratch_bytes, launch.stream).data());
  }
  kernel.run(problem, launch);
}

class CudaBackend final : public Backend {
 public:
  std::string_view name() const override { return "cuda"; }
  int device_count() const override { return gpu::device_count(); }
  core::Device device(int index) const override { return gpu::device(index); }
  std::string device_name(int index) const override { return gpu::device_name(index); }
  std::span<const core::MlaKernel> mla_kernels() const override { return gpu::mla_kernels(); }
  std::span<const core::SparseMlaKernel> sparse_mla_kernels() const override { return gpu::sparse_mla_kernels(); }
  std::span<const core::AttentionKernel> attention_kernels() const override { return gpu::attention_kernels(); }
  std::span<const core::Q8Kernel> q8_kernels() const override { return gpu::q8_kernels(); }

  bool is_capturing(const core::Launch& launch) const override { return gpu::is_capturing(launch.stream); }

  void synchronize(const core::Launch& launch) const override {
    const gpu::DeviceScope scope(launch.device.index);
    gpu::synchronize(launch.stream);
  }

  void attend(const core::MlaKernel& kernel, const core::MlaProblem& problem, const core::Launch& launch,
              std::size_t scratch_bytes) const override {
    check_and_run(kernel, problem, launch, scratch_bytes);
  }

  void attend(const core::SparseMlaKernel& kernel, const core::SparseMlaProblem& problem, const core::Launch& launch,
              std::size_t scratch_bytes) const override {
    check_and_run(kernel, problem, launch, scratch_bytes);
  }

  void attend(const core::AttentionKernel& kernel, const core::AttentionProblem& problem, const core::Launch& launch,
              std::size_t scratch_bytes) const override {
    check_and_run(kernel, problem, launch, scratch_bytes);
  }

  void attend(const core::Q8Kernel& kernel, const core::Q8Problem& problem, const core::Launch& launch,
              std::size_t scratch_bytes) const override {
    check_and_run(kernel, problem, launch, scratch_bytes);
  }

  void merge(const core::MergeProblem& problem, const core::Launch& launch) const override {
    const gpu::DeviceScope scope(launch.device.index);
    gpu::merge(problem, launch);
  }

  void append(const core::SlotCopy& copy, const core::Launch& launch) const override {
    move_rows(gpu::append, copy, launch);
  }

  void gather(const core::SlotCopy& copy, const core::Launch& launch) const override {
    move_rows(gpu::gather, copy, launch);
  }

  void append_kv(const core::KvAppend& append, const core::Launch& launch) const override {
    move_rows(gpu::append_kv, append, launch);
  }

  core::Q8Peak convert(const core::Q8Conversion& conversion, const core::Launch& launch) const override {
    const gpu::DeviceScope scope(launch.device.index);
    return gpu::convert(conversion, launch);
  }

 private:
  template <class Copy>
  static void move_rows(void (*move)(const Copy&, void*), const Copy& copy, const core::Launch& launch) {
    const gpu::DeviceScope scope(launch.device.index);
    if (gpu::should_check_values(launch.stream)) check_on_host(copy, launch.stream);
    move(copy, launch.stream);
  }
};

}  // namespace

const Backend& cuda_backend() {
  static const CudaBackend backend;
  return backend;
}

}  // namespace latentia::runtime
