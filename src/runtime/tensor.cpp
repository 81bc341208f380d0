#include "runtime/tensor.h"

#include <cstdlib>
#include <limits>
#include <ostream>
#include <string>

#include "runtime/errors.h"

namespace latentia::runtime {
namespace {

bool is(DLDataType dtype, DLDataTypeCode code, int bits) {
  return dtype.code == code && dtype.bits == bits && dtype.lanes == 1;
}

DLDataType dlpack_type(core::Dtype dtype) {
  if (dtype == core::Dtype::kBfloat16) return {kDLBfloat, 16, 1};
  return {kDLFloat, static_cast<std::uint8_t>(8 * core::size_of(dtype)), 1};
}

Place place_of(Name name, DLDevice device) {
  switch (device.device_type) {
    case kDLCPU:
    case kDLCUDAHost:
      return {};
    case kDLCUDA:
    case kDLCUDAManaged:
      return {.is_gpu = true, .index = device.device_id};
    default:
      refuse(name, " is on a device of DLPack type ", device.device_type, "; Latentia runs on the CPU and on CUDA");
  }
}

}  // namespace

std::ostream& operator<<(std::ostream& stream, const Extents& extents) {
  stream << '[';
  for (int axis = 0; axis < extents.rank; ++axis) stream << (axis == 0 ? "" : ", ") << extents[axis];
  return stream << ']';
}

std::ostream& operator<<(std::ostream& stream, Place place) {
  return place.is_gpu ? stream << "cuda:" << place.index : stream << "cpu";
}

std::ostream& operator<<(std::ostream& stream, Name name) {
  if (name.part >= 0) stream << "parts[" << name.part << "].";
  return stream << name.owner << name.text;
}

std::string_view name_of(core::Dtype dtype) {
  if (dtype == core::Dtype::kFloat32) return "float32";
  return dtype == core::Dtype::kFloat16 ? "float16" : "bfloat16";
}

Tensor::Tensor(Name name, const DLTensor* tensor) : name_(name) {
  if (tensor == nullptr) reject(name, " is missing; it must be a tensor");
  if (tensor->ndim < 0 || tensor->ndim > kMaxRank) {
    reject(name, " has ", tensor->ndim, " dimensions; tensors have at most ", kMaxRank);
  }
  place_ = place_of(name, tensor->device);
  dtype_ = tensor->dtype;
  element_bytes_ = core::ceil_div(dtype_.bits * dtype_.lanes, 8);
  data_ = static_cast<std::byte*>(tensor->data) + tensor->byte_offset;
  shape_.rank = strides_.rank = tensor->ndim;
  for (int axis = 0; axis < shape_.rank; ++axis) {
    shape_.values[axis] = tensor->shape[axis];
    if (shape_[axis] < 0) reject(name, " has ", shape_[axis], " entries on axis ", axis, "; it cannot be negative");
    empty_ |= shape_[axis] == 0;
  }

  std::int64_t packed = 1;
  for (int axis = shape_.rank - 1; axis >= 0; --axis) {
    const bool is_stepped = tensor->strides != nullptr && shape_[axis] > 1 && !empty_;
    strides_.values[axis] = is_stepped ? tensor->strides[axis] : packed;
    // In bytes, with room to add the offsets along every axis.
    std::int64_t reach = 0;
    if (__builtin_mul_overflow(strides_[axis], shape_[axis], &packed) ||
        __builtin_mul_overflow(packed, kMaxRank * element_bytes_, &reach)) {
      reject(name, " has shape ", shape_, " and the stride ", strides_[axis], "; its offsets must fit in 64 bits");
    }
  }

  if (empty_) return;
  if (tensor->data == nullptr) reject(name, " has shape ", shape_, " but no memory");
  if ((reinterpret_cast<std::uintptr_t>(data_) & (element_bytes_ - 1)) != 0) {
    reject(name, " starts at ", data_, "; it must be aligned to its ", element_bytes_, "-byte elements");
  }
}

Tensor::Tensor(Name name, const DLTensor* tensor, const Tensor& first) : Tensor(name, tensor) {
  if (place_ != first.place_) {
    reject(name, " is on ", place_, " and ", first.name_, " on ", first.place_, "; all tensors must share one device");
  }
}

bool Tensor::holds_one_value() const {
  return std::all_of(shape_.values.begin(), shape_.values.begin() + shape_.rank,
                     [](std::int64_t extent) { return extent == 1; });
}

Tensor Tensor::with_width(std::int64_t width) const {
  Tensor model = *this;
  model.shape_ = shape_.with_last(width);
  return model;
}

Tensor Tensor::with_dtype(core::Dtype dtype) const {
  Tensor model = *this;
  model.dtype_ = dlpack_type(dtype);
  return model;
}

void Tensor::require_rank(int rank, const char* layout) const {
  if (shape_.rank != rank) reject(name_, " has shape ", shape_, "; it must be ", layout);
}

void Tensor::require_shape(const Extents& shape, Name source) const {
  if (shape_ != shape) reject(name_, " has shape ", shape_, "; it must be ", shape, " to match ", source);
}

void Tensor::require_dtype(core::Dtype dtype, const char* source) const {
  if (!holds_floats() || float_dtype() != dtype) {
    reject(name_, " has dtype ", dtype_name(), "; it must be ", name_of(dtype), ", like ", source);
  }
}

void Tensor::require_bytes() const {
  if (!is(dtype_, kDLUInt, 8)) reject(name_, " has dtype ", dtype_name(), "; it must be uint8");
}

void Tensor::require_contiguous_rows() const {
  if (strides_.last() != 1) reject(name_, " has strides ", strides_, "; its last dimension must be contiguous");
}

void Tensor::require_contiguous() const {
  std::int64_t packed = 1;
  for (int axis = shape_.rank - 1; axis >= 0; packed *= shape_[axis--]) {
    if (strides_[axis] != packed)
      reject(name_, " has shape ", shape_, " and strides ", strides_, "; it must be contiguous");
  }
}

void Tensor::require_no_self_overlap() const {
  if (empty_) return;
  // Each axis must step over everything that the finer axes reach.
  for (int axis = 0; axis < shape_.rank; ++axis) {
    if (shape_[axis] == 1) continue;
    const std::int64_t step = std::abs(strides_[axis]);
    std::int64_t reach = 0;
    for (int other = 0; other < shape_.rank; ++other) {
      const std::int64_t other_step = std::abs(strides_[other]);
      if (other != axis && other_step <= step) reach += other_step * (shape_[other] - 1);
    }
    if (step <= reach) {
      reject(name_, " has shape ", shape_, " and strides ", strides_,
             "; it is written, so its elements must not overlap");
    }
  }
}

int Tensor::count(int axis, std::int64_t limit) const {
  if (shape_[axis] > limit) reject(name_, " has shape ", shape_, "; axis ", axis, " must be at most ", limit);
  return static_cast<int>(shape_[axis]);
}

std::string Tensor::dtype_name() const {
  constexpr std::array kFamilies = {"int", "uint", "float", "handle", "bfloat", "complex", "bool"};
  const char* family = dtype_.code < kFamilies.size() ? kFamilies[dtype_.code] : "float";
  if (dtype_.code == kDLBool) return family;
  if (is(dtype_, kDLFloat8_e4m3fn, 8)) return "float8_e4m3fn";
  if (is(dtype_, kDLFloat8_e5m2, 8)) return "float8_e5m2";
  return concatenate(family, int{dtype_.bits}, dtype_.lanes == 1 ? "" : concatenate('x', dtype_.lanes));
}

bool Tensor::holds_floats() const {
  return is(dtype_, kDLBfloat, 16) || is(dtype_, kDLFloat, 16) || is(dtype_, kDLFloat, 32);
}

bool Tensor::holds_e4m3() const { return is(dtype_, kDLFloat8_e4m3fn, 8) || is(dtype_, kDLUInt, 8); }

bool Tensor::holds_codes() const { return holds_e4m3() || is(dtype_, kDLInt, 8); }

core::Dtype Tensor::float_dtype() const {
  if (is(dtype_, kDLBfloat, 16)) return core::Dtype::kBfloat16;
  if (is(dtype_, kDLFloat, 16)) return core::Dtype::kFloat16;
  if (is(dtype_, kDLFloat, 32)) return core::Dtype::kFloat32;
  reject(name_, " has dtype ", dtype_name(), "; it must be bfloat16, float16 or float32");
}

core::Indices Tensor::strided_indices() const {
  const bool is_64_bit = is(dtype_, kDLInt, 64);
  if (!is_64_bit && !is(dtype_, kDLInt, 32)) {
    reject(name_, " has dtype ", dtype_name(), "; it must be int32 or int64");
  }
  return {.data = data_, .is_64_bit = is_64_bit};
}

core::Indices Tensor::indices() const {
  const core::Indices values = strided_indices();
  require_contiguous_rows();
  return values;
}

core::Rows Tensor::rows(int axes) const {
  return {.data = data_,
          .request_stride = axes == 3 ? stride(0) : 0,
          .token_stride = stride(axes - 2),
          .head_stride = stride(axes - 1)};
}

float checked_scale(Name name, double scale) {
  using Limits = std::numeric_limits<float>;
  if (scale >= Limits::min() && scale <= Limits::max()) return static_cast<float>(scale);
  reject(name, " is ", scale, "; it must be positive and finite as a float32");
}

void require_countable_rows(Name name, int batch, int tokens, int heads) {
  int rows = 0;
  if (__builtin_mul_overflow(tokens, heads, &rows) || __builtin_mul_overflow(rows, batch, &rows)) {
    reject(name, " gives ", batch, " x ", tokens, " x ", heads, " rows; a call takes at most ", INT32_MAX);
  }
}

}  // namespace latentia::runtime
