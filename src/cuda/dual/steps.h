// The GPU's steps of a call that takes several paths.
#pragma once

#include <functional>

#include "core/dual_path.h"

namespace latentia::gpu {

const core::DualPathSteps& dual_path_steps();

// Their kernels. These expect the device to be current.
void attend_between(const core::ExpandedAttention& attention, const core::Launch& launch,
                    const std::function<void()>& launch_latent);
void divide_keys(const core::KeyDivision& division, const core::Launch& launch);
void join_rows(const core::RowJoin& join, const core::Launch& launch);
void list_route_slots(const core::Route& route, std::int64_t* slots, const core::Launch& launch);
void merge_part(const core::PartMerge& merge, const core::Launch& launch, bool may_start_early);
void project_heads(const core::Projection& projection, const core::Launch& launch, bool may_start_early);
// False if it does not serve the device or the projection.
bool project_heads_on_hopper(const core::Projection& projection, const core::Launch& launch, bool may_start_early);

}  // namespace latentia::gpu
