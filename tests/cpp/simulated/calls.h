// Random calls of every operator, of every size up to the stated limits.
#pragma once

#include <functional>
#include <span>

#include "simulated/draw.h"

namespace latentia::tests {

using Call = std::function<void()>;

struct Operator {
  const char* name;
  Call (*draw)(Draw&);
};

std::span<const Operator> operators();

}  // namespace latentia::tests
