// GPUs, streams and memory, on the static CUDA runtime. That finds the driver at run time, so the library also loads
// on a machine that has none.
#pragma once

#include <cstddef>
#include <string>

#include "core/kernel.h"

namespace latentia::gpu {

// 0 without a GPU or a driver.
int device_count();
core::Device device(int index);
std::string device_name(int index);

// Makes a device current until the scope ends.
class DeviceScope {
 public:
  explicit DeviceScope(int index);
  DeviceScope(const DeviceScope&) = delete;
  DeviceScope& operator=(const DeviceScope&) = delete;
  ~DeviceScope();

 private:
  int index_;
  int previous_ = 0;
};

bool is_capturing(void* stream);
void synchronize(void* stream);
// Waits for the stream's earlier work, and for the copy.
void copy_to_host(void* host, const void* source, std::size_t bytes, void* stream);

// Device memory for the work that enters one stream during this object's life. It can be captured in a graph.
class Scratch {
 public:
  Scratch(int index, std::size_t bytes, void* stream);
  Scratch(const Scratch&) = delete;
  Scratch& operator=(const Scratch&) = delete;
  ~Scratch();

  std::byte* data() const { return static_cast<std::byte*>(data_); }

 private:
  void* data_ = nullptr;
  void* stream_;
};

}  // namespace latentia::gpu
