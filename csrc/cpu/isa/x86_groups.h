// The grouped micro-kernel for AVX2 and AVX-512, with or without VNNI. portable_groups.h defines
// it.
#pragma once

#include "isa/panel_floats.h"

namespace hexinfer {
namespace {

#ifdef __AVX512F__
#define X86(name) _mm512_##name
#define X86_REGISTER "v"
using Integers = __m512i;
constexpr int kGroupRows = 8;
constexpr int kSumRegisters = 16;

HEXINFER_INLINE Integers in_each_128_bits(__m128i bytes) { return _mm512_broadcast_i32x4(bytes); }
HEXINFER_INLINE FP32Vec16 as_floats(const Integers* sums) { return {_mm512_cvtepi32_ps(sums[0])}; }
#else
#define X86(name) _mm256_##name
#define X86_REGISTER "x"
using Integers = __m256i;
constexpr int kGroupRows = 4;
constexpr int kSumRegisters = 8;

HEXINFER_INLINE Integers in_each_128_bits(__m128i bytes) {
  return _mm256_broadcastsi128_si256(bytes);
}
HEXINFER_INLINE FP32Vec16 as_floats(const Integers* sums) {
  return {_mm256_cvtepi32_ps(sums[0]), _mm256_cvtepi32_ps(sums[1])};
}
#endif

constexpr Index kCodeRun = 4;

struct Codes {
  static constexpr Index kCount = sizeof(Integers);
  Integers bytes;

  static HEXINFER_INLINE Codes load(const std::uint8_t* p) {
    Codes codes;
    __builtin_memcpy(&codes.bytes, p, kCount);
    return codes;
  }
  HEXINFER_INLINE void store(std::uint8_t* p) const { __builtin_memcpy(p, &bytes, kCount); }
  HEXINFER_INLINE Codes field(int from, int width, int to) const {
    const Integers moved = from == to  ? bytes
                           : from > to ? X86(srli_epi16)(bytes, from - to)
                                       : X86(slli_epi16)(bytes, to - from);
    return {moved & X86(set1_epi8)(char(((1 << width) - 1) << to))};
  }
  HEXINFER_INLINE Codes look_up(const std::uint8_t* table) const {
    return {X86(shuffle_epi8)(in_each_128_bits(load128(table)), bytes)};
  }
  HEXINFER_INLINE Codes operator|(const Codes& other) const { return {bytes | other.bytes}; }
};

// Two sums at a time are added in assembly because GCC otherwise reorders or copies them, and then
// spills.
#if defined(__AVX512VNNI__) || defined(__AVXVNNI__)
constexpr bool kWideProducts = true;
constexpr int tile_value_bits(int) { return 8; }

HEXINFER_INLINE void add_products(Integers* sums, const Integers* values, Integers inputs,
                                  bool first) {
  HEXINFER_UNROLL
  for (int i = 0; i < 2; ++i) {
    if (first) sums[i] = Integers{};
#ifdef __AVX512VNNI__
    asm("vpdpbusd %2, %1, %0" : "+v"(sums[i]) : "v"(values[i]), "v"(inputs));
#else
    asm("%{vex%} vpdpbusd %2, %1, %0" : "+x"(sums[i]) : "x"(values[i]), "x"(inputs));
#endif
  }
}
#else
constexpr bool kWideProducts = false;
constexpr int tile_value_bits(int bits) { return bits < 4 ? 4 : bits; }

HEXINFER_INLINE void add_products(Integers* sums, const Integers* values, Integers inputs,
                                  bool first) {
  const Integers a = X86(maddubs_epi16)(values[0], inputs),
                 b = X86(maddubs_epi16)(values[1], inputs);
  if (first)
    sums[0] = a, sums[1] = b;
  else
    asm("vpaddw %2, %0, %0\n\tvpaddw %3, %1, %1"
        : "+&" X86_REGISTER(sums[0]), "+" X86_REGISTER(sums[1])
        : X86_REGISTER(a), X86_REGISTER(b));
}
#endif

// Without VNNI the sums have 16 bits, which hold eight steps of 4-bit values, four of 5 and two of
// 6. So a group takes a few passes, and whole bytes take one for each of their halves.
template <int Rows, int Inputs, int ValueBits, typename Values, typename Take>
HEXINFER_INLINE void group_tile(const std::int8_t* rows, Index stride, Values values, Take take) {
  constexpr int kSteps = Inputs / kCodeRun, kChannels = Codes::kCount / kCodeRun;
  constexpr int kVectors = int(least(kPanel / kChannels, kSumRegisters / Rows));
  constexpr bool kHalves = !kWideProducts && ValueBits == 8;
  constexpr int kSpan = ValueBits == 8 ? kSteps : int(least(kSteps, 128 >> ValueBits));
  constexpr int kPasses = kHalves ? 2 : kSteps / kSpan;
  HEXINFER_UNROLL
  for (Index first = 0; first < kPanel; first += kVectors * kChannels) {
    Integers sums[Rows][kVectors], partial[Rows][kVectors];
    // Or GCC keeps every input's address on the stack for the next channels.
    asm("" : "+r"(rows));
    HEXINFER_UNROLL
    for (int pass = 0; pass < kPasses; ++pass) {
      HEXINFER_UNROLL
      for (int turn = 0; turn < kSpan; ++turn) {
        const Index k = (kHalves ? turn : pass * kSpan + turn) * kCodeRun;
        Integers weights[kVectors];
        HEXINFER_UNROLL
        for (int v = 0; v < kVectors; ++v) {
          const Codes whole = values(k * kPanel + (first + v * kChannels) * kCodeRun);
          weights[v] = (kHalves ? whole.field(4 * pass, 4, 0) : whole).bytes;
        }
        HEXINFER_UNROLL
        for (int row = 0; row < Rows; ++row) {
          const Integers inputs = X86(set1_epi32)(load32(rows + row * stride + k));
          HEXINFER_UNROLL
          for (int v = 0; v < kVectors; v += 2)
            add_products(partial[row] + v, weights + v, inputs, turn == 0);
        }
      }
      HEXINFER_UNROLL
      for (int i = 0; i < Rows * kVectors; ++i) {
        Integers &sum = sums[i / kVectors][i % kVectors],
                 wide = partial[i / kVectors][i % kVectors];
        if (!kWideProducts) wide = X86(madd_epi16)(wide, X86(set1_epi16)(kHalves && pass ? 16 : 1));
        sum = pass ? X86(add_epi32)(sum, wide) : wide;
      }
      // Reloading a value is cheaper than the spill that keeping it would take.
      if (Rows > 1) asm volatile("" ::: "memory");
    }
    HEXINFER_UNROLL
    for (int v = 0; v < kVectors; v += kLanes / kChannels) {
      FP32Vec16 floats[Rows];
      HEXINFER_UNROLL
      for (int row = 0; row < Rows; ++row) floats[row] = as_floats(sums[row] + v);
      take(first + v * kChannels, floats);
    }
  }
}

#undef X86
#undef X86_REGISTER

}  // namespace
}  // namespace hexinfer
