#include "simulated/calls.h"

#include <array>

namespace latentia::tests {
namespace {

// The queries of a call, batched or packed.
struct Queries {
  Draw& draw;
  Size heads = draw.usual_size(7, 18);
  Size batch = draw.usual_size(12, 28);
  Size longest = draw.one_in(2) ? 1 : draw.usual_size(17, 29);
  bool is_packed = draw.one_in(3);
  Size tokens = draw.one_in(2) ? batch - 1 + longest : batch * longest;
  const DLTensor* offsets = is_packed ? draw.tensor({batch + 1}, kInt) : nullptr;
  std::optional<Size> max_q_len = is_packed ? std::optional(longest) : std::nullopt;

  const DLTensor* with_axes(std::vector<Size> last, DLDataType dtype) const {
    const std::vector<Size> first = is_packed ? std::vector{tokens} : std::vector{batch, longest};
    last.insert(last.begin(), first.begin(), first.end());
    return draw.tensor(last, dtype);
  }
  const DLTensor* rows(Size width, DLDataType dtype) const {
    return width == 0 ? nullptr : with_axes({heads, width}, dtype);
  }
  const DLTensor* rows(Size width) const { return rows(width, draw.half()); }
  Results results(Size width) const {
    return {rows(width, draw.one_in(5) ? kFp32 : draw.half()), with_axes({heads}, kFp32)};
  }
  const DLTensor* table() const { return draw.tensor({batch, draw.usual_size(14, 30)}, kInt); }
  const DLTensor* lengths() const { return draw.tensor({batch}, kInt); }
  Sinks sinks() const { return {draw.one_in(3) ? draw.tensor({heads}, kFp32) : nullptr}; }
};

Size page_size(Draw& draw) { return draw.among<Size>({1, 16, 64, 256, draw.size(29)}); }
Window window(Draw& draw) { return {.left = draw.one_in(2) ? draw.usual_size(10, 31) : -1}; }
Size sink_tokens(Draw& draw) { return draw.one_in(4) ? draw.usual_size(5, 29) : 0; }

struct Layout {
  CacheFormat format;
  Size row;
  Size latent = 512;
  Size rope = 64;

  LatentCache cache(Draw& draw) const {
    using enum CacheFormat;
    const bool is_uniform = format == kFp8 || format == kInt8 || format == kInt4;
    return {.data = draw.tensor({draw.size(24), page_size(draw), row}, format == kPlain ? draw.half() : kByte),
            .rope_dim = rope,
            .format = format,
            .is_fp16 = is_uniform && draw.is_fp16()};
  }
};

Layout layout(Draw& draw) {
  using enum CacheFormat;
  if (draw.one_in(2)) {
    const Size latent = draw.one_of({512, 512, 256});
    const Size rope = draw.one_of({64, 64, 32, 0});
    return {kPlain, latent + rope, latent, rope};
  }
  return draw.among<Layout>(
      {{kFp8, 576}, {kInt8, 580}, {kInt4, 292}, {kFp8x656, 656}, {kFp8x640, 640}, {kFp8x584, 584, 448}});
}

Size out_width(const Layout& stored) { return stored.format == CacheFormat::kFp8x584 ? 512 : stored.latent; }

Call draw_mla(Draw& draw) {
  const Queries q{draw};
  const Layout stored = layout(draw);
  const DLDataType dtype = stored.format == CacheFormat::kFp8 && draw.one_in(2) ? kByte : draw.half();
  const MlaInputs inputs{.q_latent = q.rows(stored.latent, dtype),
                         .q_rope = q.rows(stored.rope, dtype),
                         .cache = stored.cache(draw),
                         .page_table = q.table(),
                         .kv_lengths = q.lengths(),
                         .q_offsets = q.offsets};
  const bool shares = draw.one_in(4);
  const MlaOptions options{.scale = 1,
                           .window = shares ? Window{} : window(draw),
                           .sink_tokens = shares ? 0 : sink_tokens(draw),
                           .sinks = q.sinks(),
                           .max_q_len = q.max_q_len,
                           .batch_invariant = draw.one_in(5),
                           .kernel = draw.kernel("mla"),
                           .splits = draw.splits(),
                           .shared_prefix = shares ? draw.size(18) : 0};
  return [=, results = q.results(out_width(stored))] { mla(inputs, results, options); };
}

Call draw_sparse_mla(Draw& draw) {
  const Queries q{draw};
  const Layout stored = layout(draw);
  const auto keys = [&] {
    return SparseKeys{stored.cache(draw), q.with_axes({draw.usual_size(12, 29)}, kInt),
                      draw.one_in(2) ? q.with_axes({}, kInt) : nullptr};
  };
  const SparseMlaInputs inputs{q.rows(stored.latent), q.rows(stored.rope), keys(),
                               draw.one_in(3) ? std::optional(keys()) : std::nullopt};
  const SparseMlaOptions options{.scale = 1,
                                 .sinks = q.sinks(),
                                 .batch_invariant = draw.one_in(5),
                                 .kernel = draw.kernel("sparse_mla"),
                                 .splits = draw.splits()};
  return [=, results = q.results(out_width(stored))] { sparse_mla(inputs, results, options); };
}

Call draw_dual_path_mla(Draw& draw) {
  const Queries q{draw};
  const Layout stored = draw.one_in(4) ? layout(draw) : Layout{CacheFormat::kPlain, 576};
  const Size key_dim = draw.one_of({128, 128, 64, 72, 192});
  const Size value_dim = draw.one_of({128, 128, 64, 40, 256});
  const bool is_newest = draw.one_in(2);
  const Size groups = is_newest ? q.batch : draw.among<Size>({1, 1, draw.size(10)});
  const Size capacity = draw.usual_size(15, 29);
  const ExpandedCache expanded{.k = draw.tensor({groups, capacity, q.heads, key_dim + stored.rope}),
                               .v = draw.tensor({groups, capacity, q.heads, value_dim}),
                               .held = draw.tensor({groups, 2}, kInt),
                               .group_offsets = is_newest || groups == 1 ? nullptr : draw.tensor({groups + 1}, kInt),
                               .span = is_newest ? Span::kNewest : Span::kPrefix,
                               .length = capacity};
  const DualPathInputs inputs{
      .q = q.rows(key_dim),
      .q_rope = q.rows(stored.rope),
      .weights = {draw.tensor({q.heads, stored.latent, key_dim}), draw.tensor({q.heads, stored.latent, value_dim})},
      .cache = stored.cache(draw),
      .page_table = q.table(),
      .kv_lengths = q.lengths(),
      .q_offsets = q.offsets,
      .expanded = draw.one_in(8) ? std::nullopt : std::optional(expanded)};
  if (draw.one_in(4)) {
    const Extension extension{.cache = inputs.cache,
                              .weights = inputs.weights,
                              .page_table = draw.tensor({groups, draw.size(20)}, kInt),
                              .lengths = draw.tensor({groups}, kInt),
                              .tokens = draw.size(20)};
    return [=] { expanded.extend(extension); };
  }
  const DualPathOptions options{.scale = 1,
                                .causal = !draw.one_in(4),
                                .sinks = q.sinks(),
                                .max_q_len = q.max_q_len,
                                .shared_prefix = is_newest || draw.one_in(2) ? 0 : draw.size(20),
                                .kernel = draw.one_in(4) ? draw.kernel("mla") : std::nullopt,
                                .splits = draw.splits()};
  return [=, results = q.results(value_dim)] { dual_path_mla(inputs, results, options); };
}

Call draw_attention(Draw& draw) {
  const Size kv_heads = draw.usual_size(4, 18);
  const Queries q{draw, kv_heads * draw.usual_size(4, 17)};
  const Size width = draw.one_of({16, 64, 64, 96, 128, 128, 192, 256});
  const Size value_width = width == 192 ? 128 : width;
  const bool is_paged = draw.one_in(2);
  const Size pages = is_paged ? draw.size(24) : q.batch;
  const Size positions = is_paged ? page_size(draw) : draw.usual_size(20, 29);
  const DLDataType dtype = draw.one_in(4) ? kByte : draw.half();
  const AttentionInputs inputs{.q = q.rows(width),
                               .cache = {draw.tensor({pages, positions, kv_heads, width}, dtype),
                                         draw.tensor({pages, positions, kv_heads, value_width}, dtype)},
                               .page_table = is_paged ? q.table() : nullptr,
                               .kv_lengths = is_paged || draw.one_in(2) ? q.lengths() : nullptr,
                               .q_offsets = q.offsets};
  const AttentionOptions options{.causal = !draw.one_in(3),
                                 .window = window(draw),
                                 .sink_tokens = sink_tokens(draw),
                                 .sinks = q.sinks(),
                                 .max_q_len = q.max_q_len,
                                 .softcap = draw.one_in(5) ? std::optional(30.0) : std::nullopt,
                                 .batch_invariant = draw.one_in(5),
                                 .kernel = draw.kernel("attention"),
                                 .splits = draw.splits()};
  return [=, results = q.results(value_width)] { attention(inputs, results, options); };
}

Call draw_q8_matmul(Draw& draw) {
  const Size tokens = draw.usual_size(17, 31);
  const Size rows = draw.usual_size(18, 30);
  const Size cols = 32 * draw.size(15);
  const Size slots = draw.usual_size(4, 20);
  const bool has_experts = draw.one_in(3);
  std::vector<Size> stored{Q8Matrix::padded_rows(rows), Q8Matrix::row_bytes(cols)};
  if (has_experts) stored.insert(stored.begin(), draw.size(15));
  const DLDataType dtype = draw.one_in(3) ? kFp32 : draw.half();
  const Q8MatmulInputs inputs{.x = draw.tensor({tokens, cols}, dtype),
                              .w = {draw.tensor(stored, kByte), rows, draw.one_in(5) ? 1000.0 : 1.0},
                              .expert_ids = has_experts ? draw.tensor({tokens, slots}, kInt) : nullptr};
  const DLTensor* out = draw.tensor(has_experts ? std::vector{tokens, slots, rows} : std::vector{tokens, rows}, dtype);
  const Q8MatmulOptions options{.activations = draw.one_in(3) ? Activations::kInt8 : Activations::kFloat,
                                .kernel = draw.kernel("q8_matmul"),
                                .splits = draw.splits()};
  return [=] { q8_matmul(inputs, out, options); };
}

Call draw_q8_conversions(Draw& draw) {
  const Size rows = draw.usual_size(18, 30);
  const Size cols = 32 * draw.size(15);
  const DLTensor* data = draw.tensor({Q8Matrix::padded_rows(rows), Q8Matrix::row_bytes(cols)}, kByte);
  const DLTensor* blocks = draw.tensor({rows, Q8Matrix::row_bytes(cols)}, kByte);
  const DLTensor* values = draw.tensor({rows, cols}, draw.one_in(3) ? kFp32 : draw.half());
  return [=] {
    Q8Matrix w{.data = data, .rows = rows};
    w.quantize(values);
    w.unpack(blocks);
    w.pack(blocks);
    w.dequantize(values);
  };
}

Call draw_merge(Draw& draw) {
  const Queries q{draw};
  const Size width = draw.usual_size(9, 30);
  const std::vector parts(draw.size(5), q.results(width));
  return [=, results = q.results(width)] { merge(parts, results); };
}

Call draw_append_and_gather(Draw& draw) {
  const Layout stored = layout(draw);
  const LatentCache cache = stored.cache(draw);
  const Size tokens = draw.size(31);
  const DLTensor* latent = draw.tensor({tokens, stored.latent});
  const DLTensor* rope = stored.rope == 0 ? nullptr : draw.tensor({tokens, stored.rope});
  const DLTensor* slots = draw.tensor({tokens}, kInt);
  const DLTensor* angles = draw.tensor({draw.size(20), stored.rope / 2});
  const Rope rotation = rope != nullptr && draw.one_in(2) ? Rope{angles, angles, draw.one_in(2), slots} : Rope{};
  if (draw.one_in(2)) return [=] { cache.gather(slots, latent, rope); };
  return [=] { cache.append(latent, rope, slots, rotation); };
}

Call draw_append_kv(Draw& draw) {
  const Queries q{draw};
  const Size width = draw.usual_size(8, 20);
  const std::vector<Size> pages{draw.size(16), page_size(draw), q.heads, width};
  const DLDataType dtype = draw.one_in(3) ? kByte : draw.half();
  const AppendKvInputs inputs{.k = q.rows(width),
                              .v = q.rows(width),
                              .cache = {draw.tensor(pages, dtype), draw.tensor(pages, dtype)},
                              .slots = q.with_axes({}, kInt)};
  const DLTensor* angles = draw.tensor({draw.size(20), width / 2});
  const Rope rotation = draw.one_in(2) ? Rope{angles, angles, draw.one_in(2), inputs.slots} : Rope{};
  return [=] { append_kv(inputs, {.rope = rotation}); };
}

constexpr std::array<Operator, 9> kOperators{{{"mla", draw_mla},
                                              {"sparse_mla", draw_sparse_mla},
                                              {"dual_path_mla", draw_dual_path_mla},
                                              {"attention", draw_attention},
                                              {"q8_matmul", draw_q8_matmul},
                                              {"q8_conversions", draw_q8_conversions},
                                              {"merge", draw_merge},
                                              {"append_and_gather", draw_append_and_gather},
                                              {"append_kv", draw_append_kv}}};

}  // namespace

std::span<const Operator> operators() { return kOperators; }

}  // namespace latentia::tests
