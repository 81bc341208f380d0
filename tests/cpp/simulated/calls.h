// Random calls of every operator, of every size up to the stated limits.
#pragma once

#include <functional>
#include <ostream>
#include <span>

#include "simulated/draw.h"

namespace latentia::tests {

using Call = std::function<void()>;

struct Operator {
  const char* name;
  Call (*draw)(Draw&);
};

inline std::ostream& operator<<(std::ostream& out, const Operator& tested) { return out << tested.name; }

std::span<const Operator> operators();

}  // namespace latentia::tests
