// Scalar helpers for the kernels, which use no standard templates: see abi.h for why.
#pragma once

#include "kernels/abi.h"

#define HEXINFER_INLINE inline __attribute__((always_inline))
#define HEXINFER_UNROLL _Pragma("GCC unroll 16")
// Keeps a short loop whole, so that the compiler vectorises it.
#define HEXINFER_ROLLED _Pragma("GCC unroll 1")

namespace hexinfer {
namespace {

constexpr float kInfinity = __builtin_inff();

constexpr Index least(Index a, Index b) { return a < b ? a : b; }
constexpr Index most(Index a, Index b) { return a > b ? a : b; }
constexpr Index padded(Index count, Index unit) { return (count + unit - 1) / unit * unit; }

template <typename To, typename From>
HEXINFER_INLINE To bits_as(const From& from) {
  static_assert(sizeof(To) == sizeof(From));
  To to;
  __builtin_memcpy(&to, &from, sizeof to);
  return to;
}

// Storage formats, as distinct types so that loads overload on them.
enum class Half : std::uint16_t {};
enum class BFloat : std::uint16_t {};
enum class E4M3 : std::uint8_t {};
enum class E5M2 : std::uint8_t {};

// Fetches coming weights a few lines at a time, so that memory stays busy during arithmetic.
struct Prefetcher {
  std::uintptr_t next = 0;  // not a pointer: it may run past the last panel
  Index lines = 0;

  template <int CacheLevel = 2>
  HEXINFER_INLINE void advance() {
    for (Index line = 0; line < lines; ++line, next += 64)
      __builtin_prefetch(reinterpret_cast<const void*>(next), 0, 4 - CacheLevel);
  }
};

template <int N>
struct Count {
  static constexpr int value = N;
};

// Calls `body(Count<0>)` to `body(Count<End - 1>)`.
template <int End, typename Body>
HEXINFER_INLINE void unrolled(Body body) {
  if constexpr (End > 1) unrolled<End - 1>(body);
  body(Count<End - 1>{});
}

// Calls `body(Count<count>)`, for a count from 1 to Most.
template <int Most, typename Body>
HEXINFER_INLINE void with_count(Index count, Body body) {
  if (count == Most) return body(Count<Most>{});
  if constexpr (Most > 1) with_count<Most - 1>(count, body);
}

}  // namespace
}  // namespace hexinfer
