#include "cuda/dual/steps.h"

#include <cuda_runtime_api.h>

#include <list>
#include <memory>
#include <vector>

#include "cuda/check.h"
#include "cuda/checking.h"
#include "cuda/device.h"
#include "cuda/dual/forks.h"
#include "cuda/tile/tensor_map.h"

namespace latentia::gpu {
namespace {

// A stream that runs beside one of the caller's. Each has its own, because it joins any capture of that stream.
class SideStream {
 public:
  SideStream(int device, void* main) : device_(device), main_(static_cast<cudaStream_t>(main)) {
    cudaStream_t side = nullptr;
    check(cudaStreamCreateWithFlags(&side, cudaStreamNonBlocking), "creating a stream");
    side_.reset(side);
    cudaEvent_t event = nullptr;
    check(cudaEventCreateWithFlags(&event, cudaEventDisableTiming), "creating an event");
    event_.reset(event);
  }

  static SideStream& of(const core::Launch& launch) {
    constexpr std::size_t kMostKept = 64;
    thread_local std::list<SideStream> kept;
    for (SideStream& each : kept) {
      if (each.device_ == launch.device.index && each.main_ == launch.stream) return each;
    }
    if (kept.size() == kMostKept) kept.pop_back();
    return kept.emplace_front(launch.device.index, launch.stream);
  }

  void* fork() const {
    order(main_, side_.get());
    is_forked = true;
    return side_.get();
  }

  void rejoin() const {
    is_forked = false;
    order(side_.get(), main_);
  }

 private:
  void order(cudaStream_t first, cudaStream_t second) const {
    check(cudaEventRecord(event_.get(), first), "recording an event");
    check(cudaStreamWaitEvent(second, event_.get(), 0), "ordering two streams");
  }

  int device_;
  cudaStream_t main_;
  std::unique_ptr<CUstream_st, decltype(&cudaStreamDestroy)> side_{nullptr, cudaStreamDestroy};
  std::unique_ptr<CUevent_st, decltype(&cudaEventDestroy)> event_{nullptr, cudaEventDestroy};
};

class GpuSteps final : public core::DualPathSteps {
 public:
  void divide(const core::KeyDivision& division, const core::Launch& launch) const override {
    const DeviceScope scope(launch.device.index);
    divide_keys(division, launch);
  }

  void join(const core::RowJoin& join, const core::Launch& launch) const override {
    const DeviceScope scope(launch.device.index);
    join_rows(join, launch);
  }

  void list_slots(const core::Route& route, std::int64_t* slots, const core::Launch& launch) const override {
    const DeviceScope scope(launch.device.index);
    list_route_slots(route, slots, launch);
  }

  void project(const core::Projection& projection, const core::Launch& launch, bool follows_wait) const override {
    const DeviceScope scope(launch.device.index);
    if (!project_heads_on_hopper(projection, launch, !follows_wait)) project_heads(projection, launch, !follows_wait);
  }

  void merge(const core::PartMerge& merge, const core::Launch& launch, bool follows_wait) const override {
    const DeviceScope scope(launch.device.index);
    merge_part(merge, launch, !follows_wait);
  }

  std::vector<core::DivisionFault> read_faults(const core::KeyDivision& division,
                                               const core::Launch& launch) const override {
    const DeviceScope scope(launch.device.index);
    if (!should_check_values(launch.stream)) return {};
    std::vector<core::DivisionFault> faults(division.expanded.groups);
    copy_to_host(faults.data(), division.faults, faults.size() * sizeof(core::DivisionFault), launch.stream);
    return faults;
  }

  bool can_stream(const core::Rows& rows, const core::Device& device) const override {
    return device.compute_capability == 90 && is_mappable(rows);
  }

  void stream(const core::ExpandedAttention& attention, const core::Launch& launch,
              const std::function<void()>& launch_latent) const override {
    const DeviceScope scope(launch.device.index);
    attend_between(attention, launch, launch_latent);
  }

  void* fork(const core::Launch& launch) const override {
    const DeviceScope scope(launch.device.index);
    return SideStream::of(launch).fork();
  }

  void rejoin(const core::Launch& launch) const override {
    const DeviceScope scope(launch.device.index);
    SideStream::of(launch).rejoin();
  }

  // Nine tenths of the bus's peak. Reading the clock is slow, so a thread remembers its last device.
  float bytes_per_us(const core::Device& device) const override {
    thread_local int known_device = -1;
    thread_local float known = 0;
    if (known_device == device.index) return known;
    int kilohertz = 0;
    int bits = 0;
    check(cudaDeviceGetAttribute(&kilohertz, cudaDevAttrMemoryClockRate, device.index), "describing a device");
    check(cudaDeviceGetAttribute(&bits, cudaDevAttrGlobalMemoryBusWidth, device.index), "describing a device");
    known_device = device.index;
    return known = 0.9F * 2 * static_cast<float>(kilohertz) / 1000 * static_cast<float>(bits) / 8;
  }

  float multiply_adds_per_us(const core::Device& device) const override {
    return (device.compute_capability >= 90 ? 1.2e6F : 0.6e6F) * static_cast<float>(device.processors);
  }
};

}  // namespace

const core::DualPathSteps& dual_path_steps() {
  static const GpuSteps steps;
  return steps;
}

}  // namespace latentia::gpu
