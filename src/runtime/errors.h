// Failures. Messages are only built once a check has failed, so a good call formats and allocates nothing.
#pragma once

#include <sstream>
#include <string>

#include "latentia/error.h"

namespace latentia::runtime {

template <class... Parts>
std::string concatenate(const Parts&... parts) {
  std::ostringstream text;
  (text << ... << parts);
  return text.str();
}

// The call breaks a rule.
template <class... Parts>
[[noreturn, gnu::cold, gnu::noinline]] void reject(const Parts&... parts) {
  throw Error(Error::Kind::kInvalidArgument, concatenate(parts...));
}

// The call is well formed, but nothing in this build serves it.
template <class... Parts>
[[noreturn, gnu::cold, gnu::noinline]] void refuse(const Parts&... parts) {
  throw Error(Error::Kind::kUnsupported, concatenate(parts...));
}

}  // namespace latentia::runtime
