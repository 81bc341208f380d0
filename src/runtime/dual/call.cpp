#include "runtime/dual/call.h"

#include <algorithm>
#include <cstdint>

#include "runtime/call.h"
#include "runtime/dual/scratch.h"
#include "runtime/errors.h"

namespace latentia::runtime {
namespace {

// A workspace is null when only its size is wanted, and null takes no arithmetic.
std::byte* advanced(std::byte* memory, std::int64_t bytes) {
  return reinterpret_cast<std::byte*>(core::address_of(memory) + bytes);  // NOLINT(performance-no-int-to-ptr)
}

// Hands out the parts of a workspace.
class Carver {
 public:
  Carver(std::byte* workspace, const core::MlaProblem& whole) : start_(workspace), whole_(whole) {}

  std::size_t used() const { return used_; }

  template <class T = std::byte>
  T* take(std::size_t count) {
    const std::size_t offset = used_;
    used_ += core::ceil_div(count * sizeof(T), core::kWorkspaceAlignment) * core::kWorkspaceAlignment;
    return reinterpret_cast<T*>(advanced(start_, offset));
  }

  core::KeyRuns runs(std::size_t count) { return {take<int>(count), take<int>(count)}; }

  // A row for each of the call's, with its tokens evenly spaced across the requests and the copies.
  core::Rows rows(std::int64_t row_bytes, int copies = 1) {
    const std::int64_t token_stride = row_bytes * whole_.heads;
    return {take(token_stride * whole_.tokens * copies), whole_.q_offsets ? 0 : token_stride * whole_.max_q_len,
            token_stride, row_bytes};
  }

  core::Results results(int width, core::Dtype dtype, int copies = 1) {
    return {
        .out = rows(std::int64_t{width} * size_of(dtype), copies), .lse = rows(sizeof(float), copies), .dtype = dtype};
  }

 private:
  std::byte* start_;
  const core::MlaProblem& whole_;
  std::size_t used_ = 0;
};

core::Route route_of(const core::MlaProblem& whole) {
  return {.tokens = whole.tokens,
          .q_len = core::Divisor(std::max(whole.q_offsets ? whole.tokens : whole.max_q_len, 1)),
          .kv_lengths = whole.kv_lengths,
          .q_offsets = whole.q_offsets,
          .batch = whole.batch};
}

core::OtherParts other_parts(const core::Rows& own_lse, const core::Results& parts, int count, int tokens) {
  return {own_lse, parts.out, parts.lse, parts.out.token_stride * tokens, parts.lse.token_stride * tokens, count};
}

core::Rows with_request_stride(core::Rows rows, std::int64_t stride) {
  rows.request_stride = stride;
  return rows;
}

void read_runs(auto& problem, const core::KeyRuns& runs) {
  problem.kv_starts = {runs.starts};
  problem.kv_lengths = {runs.ends};
}

bool can_stream(const core::Rows& rows, const Target& target) {
  return steps_of(target).can_stream(rows, target.launch.device);
}

// Models keep a query's rotary values after its others, and then nothing has to be copied.
bool rope_adjoins(const core::MlaProblem& whole, const PathShape& shape) {
  const core::Rows& q = whole.q_latent;
  const core::Rows& rope = whole.q_rope;
  return shape.rope_dim == 0 || (core::address_of(rope.data) ==
                                     core::address_of(q.data) + std::int64_t{shape.key_dim} * size_of(shape.dtype) &&
                                 rope.request_stride == q.request_stride && rope.token_stride == q.token_stride &&
                                 rope.head_stride == q.head_stride);
}

void raise(const core::DivisionFault& fault, const Paths& paths) {
  using Kind = core::DivisionFault::Kind;
  if (fault.kind == Kind::kGroupOffsets) {
    reject("expanded.group_offsets gives group ", fault.request, " the requests from ", fault.found.begin, " to ",
           fault.found.end, "; offsets must not decrease, and must run from 0 to ", paths.whole.batch, ", the batch");
  }
  if (fault.kind == Kind::kNotHeld) {
    reject("expanded holds the positions from ", fault.found.begin, " to ", fault.found.end, " for request ",
           fault.request, "; to match kv_lengths it must hold those from ", fault.wanted.begin, " to ",
           fault.wanted.end, ", so extend it first");
  }
  if (fault.kind == Kind::kShorterThanPrefix) {
    reject("kv_lengths[", fault.request, "] is ", fault.found.end, "; it must be 0 or at least ", fault.wanted.end,
           paths.shape.shared_prefix > 0 ? ", the shared_prefix" : ", the prefix that expanded holds");
  }
}

}  // namespace

// Everything that a call may launch, in order. The shape says which of them it does.
struct DividedCall::Steps {
  core::KeyDivision division;
  bool divides = false;
  std::optional<core::RowJoin> join;
  core::AttentionProblem expanded;
  core::ExpandedAttention streamed;  // in its place
  core::Projection absorption;
  core::MlaProblem shared;
  core::MlaProblem own;
  core::PartMerge merge;
  core::Projection output;
  std::byte* kernel_workspaces = nullptr;
  std::size_t bytes = 0;  // before those

  void set_division(const Paths& paths, bool packs, int chunks, int most_parts, Carver& memory) {
    const core::MlaProblem& whole = paths.whole;
    division = {.kv_lengths = whole.kv_lengths,
                .q_offsets = whole.q_offsets,
                .batch = whole.batch,
                .max_q_len = whole.max_q_len,
                .tokens = whole.tokens,
                .table_capacity = whole.page_table.capacity,
                .causal = whole.mask.causal,
                .expanded = paths.shape.expanded > 0 ? paths.expanded.ranges : core::ExpandedRanges{},
                .shared_prefix = paths.shape.shared_prefix,
                .has_shared_path = packs,
                .chunks = chunks,
                .follows_absorption = paths.weights.has_value(),
                .own = memory.runs(whole.batch),
                .shared = memory.runs(1),
                .parts = memory.runs(most_parts),
                .part_pages = memory.take<int>(std::size_t{2} * most_parts),
                .part_offsets = memory.take<int>(std::size_t{1} + most_parts),
                .faults = memory.take<core::DivisionFault>(paths.shape.groups)};
    divides = packs || paths.weights;  // beside the absorption its checks cost nothing
    if (divides) read_runs(own, division.own);
    // The own path ends before the newest positions, so each query sees that many keys past the one it would sit on.
    if (division.expanded.is_newest && whole.mask.causal) own.mask = {.causal = false, .right = paths.shape.expanded};
  }

  void set_projections(const Paths& paths, const Weights& weights, Carver& memory) {
    const core::MlaProblem& whole = paths.whole;
    own.q_latent = memory.rows(std::int64_t{paths.shape.latent_dim} * size_of(weights.dtype));
    own.results = memory.results(paths.shape.latent_dim, weights.dtype);
    absorption = {.route = {.tokens = whole.tokens, .q_len = route_of(whole).q_len},  // it need not wait for lengths
                  .from = whole.q_latent,
                  .weights = weights.keys.transposed(),
                  .dtype = weights.dtype,
                  .results = {.out = own.q_latent, .dtype = weights.dtype},
                  .heads = whole.heads};
    output = {.route = route_of(whole),
              .from = own.results.out,
              .weights = weights.values,
              .dtype = weights.dtype,
              .others = {.own_lse = own.results.lse},
              .results = whole.results,
              .heads = whole.heads};
  }

  // All the query tokens are those of one request, which has the first request's pages.
  void set_shared(const Paths& paths, bool packs, Carver& memory) {
    const core::MlaProblem& whole = paths.whole;
    const core::Results merged = own.results;
    shared = own;
    if (packs) own.results = {.out = merged.out, .lse = merged.lse, .dtype = merged.dtype};
    shared.q_latent = as_one_request(own.q_latent, whole).value_or(core::Rows{});
    shared.q_rope = as_one_request(own.q_rope, whole).value_or(core::Rows{});
    shared.q_offsets = {};
    shared.batch = 1;
    shared.max_q_len = whole.tokens;
    shared.mask = {.causal = false};
    shared.page_table.capacity = std::min(paths.shape.shared_prefix, whole.page_table.capacity);
    read_runs(shared, division.shared);
    shared.results = memory.results(whole.cache.value_width(), merged.dtype);
    merge = {.route = route_of(whole),
             .others = other_parts(merged.lse, shared.results, 1, whole.tokens),
             .results = merged,
             .heads = whole.heads,
             .width = whole.cache.value_width()};
  }

  void set_expanded(const Paths& paths, const Shares& shares, int most_chunks, Carver& memory) {
    const core::MlaProblem& whole = paths.whole;
    const PathShape& shape = paths.shape;
    const int chunks = division.chunks;
    expanded = expanded_problem(shape, chunks);
    expanded.cache = paths.expanded.cache;
    expanded.page_size = core::Divisor(expanded.cache.page_size);
    expanded.page_table = {{division.part_pages}, 2, (shape.is_newest ? 2 : 1) * expanded.cache.page_size};
    expanded.scale = whole.scale;
    read_runs(expanded, division.parts);
    expanded.results = memory.results(shape.value_dim, whole.results.dtype, most_chunks);
    output.others = other_parts(own.results.lse, expanded.results, shares.chunks, whole.tokens);

    // Groups are packed requests, so each chunk of theirs needs its own copy of the queries.
    const bool is_packed = !shape.is_newest && (shape.groups > 1 || shape.is_streamed);
    const int size = size_of(shape.dtype);
    const core::Rows joined =
        memory.rows(std::int64_t{expanded.cache.keys.width} * size, is_packed && !shape.is_streamed ? most_chunks : 1);
    const auto is_readable = [&](const core::Rows& rows) {
      return (!shape.is_streamed || can_stream(rows, paths.target)) && (shape.is_newest || as_one_request(rows, whole));
    };
    expanded.q = whole.q_latent;
    core::Rows q_rope = whole.q_rope;
    if (!is_readable(expanded.q) || (shape.is_streamed ? !is_readable(q_rope) : !rope_adjoins(whole, shape)) ||
        (is_packed && chunks > 1)) {
      expanded.q = q_rope = joined;
      q_rope.data = advanced(joined.data, std::int64_t{shape.key_dim} * size);
      join = {.route = route_of(whole),
              .left = whole.q_latent,
              .right = whole.q_rope,
              .left_bytes = shape.key_dim * size,
              .right_bytes = shape.rope_dim * size,
              .to = joined,
              .copy_stride = joined.token_stride * whole.tokens,
              .copies = is_packed ? chunks : 1,
              .heads = whole.heads};
    }
    if (shape.is_newest) {
      expanded.q_offsets = whole.q_offsets;
      expanded.mask.causal = whole.mask.causal;
    } else {
      expanded.q = as_one_request(expanded.q, whole).value_or(core::Rows{});
      q_rope = as_one_request(q_rope, whole).value_or(core::Rows{});
      if (is_packed) expanded.q_offsets = {division.part_offsets};
      expanded.results.out = with_request_stride(expanded.results.out, is_packed ? 0 : output.others.out_stride);
      expanded.results.lse = with_request_stride(expanded.results.lse, is_packed ? 0 : output.others.lse_stride);
    }
    streamed = {expanded, q_rope, shape.key_dim, output.others.out_stride, output.others.lse_stride, shares.streams};
  }
};

std::optional<core::Rows> as_one_request(core::Rows rows, const core::MlaProblem& batch) {
  return core::as_one_request(rows, batch.q_offsets ? 1 : batch.batch, batch.max_q_len);
}

DividedCall::Steps DividedCall::steps_in(std::byte* workspace) const {
  const PathShape& shape = paths_.shape;
  Carver memory(workspace, paths_.whole);
  Steps steps;
  steps.own = paths_.whole;
  const int chunk_limit = most_chunks(shape, paths_.target);
  if (paths_.weights) steps.set_projections(paths_, *paths_.weights, memory);
  if (shape.expanded > 0 || shape.shared_prefix > 0) {
    steps.set_division(paths_, shares_.packs_prefix, shape.is_streamed ? 1 : shares_.chunks, chunk_limit * shape.groups,
                       memory);
  }
  if (shape.shared_prefix > 0) steps.set_shared(paths_, shares_.packs_prefix, memory);
  if (shape.expanded > 0) steps.set_expanded(paths_, shares_, chunk_limit, memory);
  steps.bytes = memory.used();
  steps.kernel_workspaces = memory.take(0);
  return steps;
}

DividedCall::DividedCall(const Paths& paths, const DLTensor* workspace, const Tensor& q)
    : paths_(paths), first_target_(paths.target), rest_target_(paths.target) {
  PathShape& shape = paths_.shape;
  const bool has_work = has_rows(paths_.whole);
  if (!has_work) shape.expanded = shape.shared_prefix = 0;
  const core::KvCache& cache = paths_.expanded.cache;
  shape.is_streamed = shape.expanded > 0 && suits_streaming(shape, paths_.target) &&
                      can_stream(cache.keys.rows, paths_.target) && can_stream(cache.values.rows, paths_.target);
  shape.must_pack = paths_.kernel || paths_.target.launch.splits > 0 || paths_.target.backend == &cpu_backend();
  const auto latent_kernel = [&](const core::MlaProblem& problem, int keys, const Plan* plan, const Target& target) {
    const core::MlaKernel* kernel = choose(paths_.kernel, plan, with_keys(problem, keys), target).kernel;
    return forks() && !paths_.kernel ? &without_clusters(*kernel, target) : kernel;
  };
  // The first choice, on the whole device, refuses what no kernel serves with the call's own tensors.
  own_kernel_ = latent_kernel(steps_in(nullptr).own, shape.context, paths_.plan, paths_.target);
  if (!has_work) return;

  if (shape.expanded > 0 || shape.shared_prefix > 0) shares_ = best_shares(shape, paths_.target);
  if (shares_.first_processors > 0) {
    first_target_.launch.device.processors = shares_.first_processors;
    rest_target_.launch.device.processors -= shares_.first_processors;
  }
  shared_target_ = shape.is_streamed ? paths_.target : shape.expanded > 0 ? rest_target_ : first_target_;
  const Steps steps = steps_in(nullptr);
  const int own_keys = shape.own_keys() + (shares_.packs_prefix ? 0 : shape.shared_keys());
  if (own_keys != shape.context) own_kernel_ = latent_kernel(steps.own, own_keys, paths_.plan, rest_target_);

  // The workspace is the same whether or not the prefix is packed.
  const core::Device& device = paths_.target.launch.device;
  std::size_t bytes = steps.bytes + with_room_to_align(own_kernel_->workspace_bytes(steps.own, device));
  if (shape.shared_prefix > 0) {
    shared_kernel_ = latent_kernel(steps.shared, shape.shared_keys(), nullptr, shared_target_);
    bytes += with_room_to_align(shared_kernel_->workspace_bytes(steps.shared, device));
  }
  if (shape.expanded > 0 && !shape.is_streamed) {
    expanded_kernel_ = &expanded_kernel(with_keys(steps.expanded, shape.expanded), first_target_);
    bytes += with_room_to_align(expanded_kernel_->workspace_bytes(steps.expanded, device));
  }
  workspace_bytes_ = with_room_to_align(bytes);
  if (workspace != nullptr) set_workspace(checked_workspace(workspace, workspace_bytes_, q));
}

void DividedCall::set_workspace(std::byte* memory) { workspace_ = align_workspace(memory); }

void DividedCall::run() const {
  if (!has_rows(paths_.whole)) return;
  if (!lacks_workspace()) return run_in(workspace_);
  with_scratch(paths_.target, workspace_bytes_, [this](std::byte* scratch) { run_in(scratch); });
}

void DividedCall::run_in(std::byte* workspace) const {
  Steps steps = steps_in(workspace);
  // Single latent blocks leave some multiprocessors without a partner, and a cluster would wait for them to end.
  steps.streamed.may_pair = shares_.first_processors == 0 || has_clusters(*own_kernel_);
  const core::DualPathSteps& device = steps_of(paths_.target);
  const core::Launch& all = paths_.target.launch;
  std::byte* unused = steps.kernel_workspaces;
  const auto attend = [&](const auto& kernel, const auto& problem, core::Launch launch) {
    launch.workspace = align_workspace(unused);
    unused += with_room_to_align(kernel.workspace_bytes(problem, all.device));
    paths_.target.backend->attend(kernel, problem, launch, 0);
  };

  const bool packs = shares_.packs_prefix;
  if (steps.join) device.join(*steps.join, all);
  if (paths_.weights) device.project(steps.absorption, all, /*follows_wait=*/false);
  if (steps.divides) {
    device.divide(steps.division, all);
    for (const core::DivisionFault& fault : device.read_faults(steps.division, all)) raise(fault, paths_);
  }

  // The first path stays on the caller's stream, where it starts early, and so takes its multiprocessors first.
  core::Launch shared = shared_target_.launch;
  core::Launch rest = rest_target_.launch;
  const bool forks = this->forks();
  if (forks) rest.stream = device.fork(all);
  try {
    if (expanded_kernel_ != nullptr) {
      core::Launch first = first_target_.launch;
      first.splits = 0;
      attend(*expanded_kernel_, steps.expanded, first);
      shared.stream = rest.stream;
    }
    if (packs) attend(*shared_kernel_, steps.shared, shared);
    const auto attend_own = [&] { attend(*own_kernel_, steps.own, rest); };
    paths_.shape.is_streamed ? device.stream(steps.streamed, all, attend_own) : attend_own();
  } catch (...) {
    if (forks) device.rejoin(all);  // the workspace is released in the order of the caller's stream
    throw;
  }
  if (forks) device.rejoin(all);
  if (packs) device.merge(steps.merge, all, forks);
  if (paths_.weights) device.project(steps.output, all, forks && !packs);
}

}  // namespace latentia::runtime
