// The CUDA back end, in plain C++ so that its callers never need nvcc.
// Launches expect their device to be current, and throw latentia::Error when CUDA reports a failure.
#pragma once

#include <span>

#include "core/kernel.h"
#include "core/kv_append.h"
#include "core/problems.h"
#include "core/q8.h"
#include "core/slot_copy.h"

namespace latentia::gpu {

std::span<const core::MlaKernel> mla_kernels();
std::span<const core::SparseMlaKernel> sparse_mla_kernels();
std::span<const core::AttentionKernel> attention_kernels();
std::span<const core::Q8Kernel> q8_kernels();

// These take any alignment that the element type allows.
void merge(const core::MergeProblem& problem, const core::Launch& launch);
void append(const core::SlotCopy& copy, void* stream);
void gather(const core::SlotCopy& copy, void* stream);
void append_kv(const core::KvAppend& append, void* stream);

}  // namespace latentia::gpu
