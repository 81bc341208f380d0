// The softmax state of one query row, and the one merge that serves tiles, splits, devices and the sink logit.
#pragma once

#include <cmath>

#include "core/approximate.h"
#include "core/portable.h"

namespace latentia::core {

inline constexpr float kLog2E = 1.4426950408889634F;
inline constexpr float kLn2 = 0.6931471805599453F;

// The keys seen so far weigh mass * 2^peak in all. The default has seen none.
struct alignas(8) Softmax {
  float peak = -kInf;  // in base 2: the largest logit, or one near it
  float mass = 0;

  // The state of a normalised result. Other libraries give an empty row an LSE of +inf.
  LATENTIA_HD static Softmax from_lse(float lse) { return std::isinf(lse) ? Softmax{} : Softmax{lse * kLog2E, 1}; }

  LATENTIA_HD float lse() const { return (peak + binary_log(mass)) * kLn2; }
};

// What logits are measured from: subtracting the peak of a row with no keys would give NaN.
LATENTIA_HD float origin_of(float peak) { return peak == -kInf ? 0.0F : peak; }

// What is left of a weight when its row's peak rises.
LATENTIA_HD float decay(float old_peak, float new_peak) { return power_of_two(old_peak - origin_of(new_peak)); }

struct Merged {
  Softmax state;
  float weight_a;
  float weight_b;

  // The order of operations is fixed, so that every kernel that merges two values gets the same bits.
  LATENTIA_HD float blend(float a, float b) const { return std::fma(a, weight_a, b * weight_b); }
};

// Joins two disjoint sets of keys. Merging with an empty set changes nothing; a NaN mass spreads.
LATENTIA_HD Merged merge(Softmax a, Softmax b) {
  const float peak = std::fmax(a.peak, b.peak);
  Merged merged{{peak, 0}, decay(a.peak, peak), decay(b.peak, peak)};
  merged.state.mass = merged.blend(a.mass, b.mass);
  return merged;
}

struct Finished {
  float factor;  // turns the row's weighted sum of values into its output
  float lse;
};

// Normalises a complete row.
LATENTIA_HD Finished finish(Softmax keys) { return {keys.mass == 0 ? 0 : reciprocal(keys.mass), keys.lse()}; }

// The same with a sink. sink_logit is in natural-log units, and -inf when there is none.
LATENTIA_HD Finished finish(Softmax keys, float sink_logit, bool sink_in_lse) {
  if (sink_logit == kInf) return {0 * keys.mass, sink_in_lse ? kInf + keys.mass : keys.lse()};
  const Merged all = merge(keys, {sink_logit * kLog2E, 1});
  const float factor = all.state.mass == 0 ? 0 : all.weight_a * reciprocal(all.state.mass);
  if (!sink_in_lse) return {factor, keys.lse()};
  return {factor, keys.mass == 0 ? sink_logit : all.state.lse()};
}

}  // namespace latentia::core
