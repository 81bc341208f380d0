// One call's random choices, and its tensors, which have addresses on a simulated GPU but no memory.
#pragma once

#include <algorithm>
#include <cstdint>
#include <deque>
#include <optional>
#include <sstream>
#include <string>
#include <vector>

#include "draws.h"
#include "latentia/latentia.h"
#include "simulated/gpus.h"

namespace latentia::tests {

using Size = std::int64_t;

constexpr DLDataType kFp16{kDLFloat, 16, 1};
constexpr DLDataType kBf16{kDLBfloat, 16, 1};
constexpr DLDataType kFp32{kDLFloat, 32, 1};
constexpr DLDataType kInt{kDLInt, 32, 1};
constexpr DLDataType kByte{kDLUInt, 8, 1};

class Draw : public core::Draws {
 public:
  Draw(int device, int seed) : Draws(seed), device_(device) { notes_ << kGpus[device].name << ", seed " << seed; }

  // As often tiny as huge, and often a power of two or just below.
  Size size(int most_log2) {
    const int round = static_cast<int>(std::min<Size>(Size{1} << between(0, most_log2), INT32_MAX));
    return std::max(one_of({between(round / 2, round), between(round / 2, round), round, round - 1}), 1);
  }

  // Mostly what a model has.
  Size usual_size(int usual_log2, int most_log2) { return size(one_in(4) ? most_log2 : usual_log2); }
  std::optional<Size> splits() { return one_in(5) ? std::optional(size(31)) : std::nullopt; }

  template <class T>
  T among(const std::vector<T>& values) {
    return values[between(1, static_cast<int>(values.size())) - 1];
  }

  // Half of the calls leave it to selection.
  std::optional<std::string_view> kernel(std::string_view operation) {
    static const std::vector<KernelInfo> listed = kernels();
    if (one_in(2)) return std::nullopt;
    do {
      forced_ = among(listed);
    } while (forced_->operation != operation || forced_->backend != "cuda");
    notes_ << ' ' << forced_->name;
    return forced_->name;
  }

  bool is_fp16() const { return is_fp16_; }
  DLDataType half() const { return is_fp16_ ? kFp16 : kBf16; }

  const DLTensor* tensor(std::vector<Size> extents) { return tensor(std::move(extents), half()); }

  const DLTensor* tensor(std::vector<Size> extents, DLDataType dtype) {
    constexpr double kMostBytes = 0x1p40;
    double bytes = dtype.bits / 8.0;
    notes_ << " [";
    for (const Size extent : extents) {
      bytes *= static_cast<double>(extent);
      notes_ << ' ' << extent;
    }
    notes_ << " ]";
    could_exist_ &= bytes <= kMostBytes;
    void* data = simulation.reserve(static_cast<std::size_t>(std::min(bytes, kMostBytes)));
    std::vector<Size>& shape = shapes_.emplace_back(std::move(extents));
    return &tensors_.emplace_back(
        DLTensor{data, {kDLCUDA, device_}, static_cast<int>(shape.size()), dtype, shape.data(), nullptr, 0});
  }

  bool could_exist() const { return could_exist_; }
  const std::optional<KernelInfo>& forced() const { return forced_; }
  std::string notes() const { return notes_.str(); }

 private:
  int device_;
  bool is_fp16_ = one_in(2);
  std::deque<std::vector<Size>> shapes_;
  std::deque<DLTensor> tensors_;
  std::optional<KernelInfo> forced_;
  std::ostringstream notes_;
  bool could_exist_ = true;
};

}  // namespace latentia::tests
