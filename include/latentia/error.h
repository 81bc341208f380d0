// The one error type that the library throws.
#pragma once

#include <cstdint>
#include <stdexcept>
#include <string>

#include "latentia/export.h"

namespace latentia {

class LATENTIA_API Error : public std::runtime_error {
 public:
  enum class Kind : std::uint8_t {
    kInvalidArgument,  // the call breaks a rule; the message names the argument, its value and the rule
    kUnsupported,      // the call is well formed, but no kernel of this build serves it on this device
    kDevice,           // CUDA reported a failure
  };

  Error(Kind kind, const std::string& message) : std::runtime_error(message), kind_(kind) {}

  Kind kind() const noexcept { return kind_; }

 private:
  Kind kind_;
};

}  // namespace latentia
