// How native code says no. Python sees a HexinferError.
#pragma once

#include <sstream>
#include <stdexcept>

namespace hexinfer {

struct Refusal : std::runtime_error {
  using std::runtime_error::runtime_error;
};

template <typename... Words>
[[noreturn, gnu::cold, gnu::noinline]] void refuse(const Words&... words) {
  std::ostringstream message;
  (message << ... << words);
  throw Refusal(message.str());
}

template <typename... Words>
void require(bool holds, const Words&... words) {
  if (!holds) [[unlikely]]
    refuse(words...);
}

}  // namespace hexinfer
