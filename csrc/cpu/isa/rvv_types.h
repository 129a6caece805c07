// RVV's vector types, for the one length that -march names. portable.h defines each operation.
#pragma once

#include <riscv_vector.h>

#include "kernels/scalar.h"

// The register groups that hold 16, 32, 64 or 128 bytes, as the suffixes of RVV's names, and the
// mask that goes with sixteen floats. Above 1024 bits the groups are longer than they need be.
// clang-format off
#if __riscv_v_fixed_vlen == 128
#define HEXINFER_GROUPS(pick, name) pick(name, m1, m2, m4, m8, 8)
#elif __riscv_v_fixed_vlen == 256
#define HEXINFER_GROUPS(pick, name) pick(name, mf2, m1, m2, m4, 16)
#elif __riscv_v_fixed_vlen == 512
#define HEXINFER_GROUPS(pick, name) pick(name, mf4, mf2, m1, m2, 32)
#else
#define HEXINFER_GROUPS(pick, name) pick(name, mf8, mf4, mf2, m1, 64)
#endif
#define HEXINFER_PICK_16(name, a, b, c, d, mask) name##a
#define HEXINFER_PICK_32(name, a, b, c, d, mask) name##b
#define HEXINFER_PICK_64(name, a, b, c, d, mask) name##c
#define HEXINFER_PICK_128(name, a, b, c, d, mask) name##d
#define HEXINFER_PICK_MASK(name, a, b, c, d, mask) name##mask
#define HEXINFER_PICK_TYPE_16(name, a, b, c, d, mask) name##a##_t
#define HEXINFER_PICK_TYPE_32(name, a, b, c, d, mask) name##b##_t
#define HEXINFER_PICK_TYPE_64(name, a, b, c, d, mask) name##c##_t
#define HEXINFER_PICK_TYPE_128(name, a, b, c, d, mask) name##d##_t
#define HEXINFER_PICK_TEXT_32(name, a, b, c, d, mask) #b
#define HEXINFER_PICK_TEXT_64(name, a, b, c, d, mask) #c
#define HEXINFER_PICK_TEXT_128(name, a, b, c, d, mask) #d
// RVV(64, vle32_v_f32) is the intrinsic that loads 64 bytes of floats.
#define RVV(bytes, name) HEXINFER_GROUPS(HEXINFER_PICK_##bytes, __riscv_##name)
#define RVV_TYPE(bytes, name) HEXINFER_GROUPS(HEXINFER_PICK_TYPE_##bytes, name)
#define RVV_TEXT(bytes) HEXINFER_GROUPS(HEXINFER_PICK_TEXT_##bytes, )
// clang-format on

// What assembly with a vsetvli clobbers. Older clangs have no names for these, and assume it.
#if defined(__clang__) && __clang_major__ < 19
#define RVV_SETTINGS "cc"
#else
#define RVV_SETTINGS "vl", "vtype"
#endif

namespace hexinfer {
namespace {

constexpr int kVectorBits = __riscv_v_fixed_vlen;

// RVV's own types have no size, so only a twin with this attribute can be a member.
#define RVV_SIZE(bytes) __attribute__((riscv_rvv_vector_bits(bytes * most(8, kVectorBits / 128))))

using Floats = RVV_TYPE(64, vfloat32);
typedef Floats SizedFloats RVV_SIZE(64);

// These also take the groups that are twice as long, which hold a panel's floats.
#define HEXINFER_CASTS(bytes)                                      \
  HEXINFER_INLINE auto as_floats(RVV_TYPE(bytes, vint32) bits) {   \
    return RVV(bytes, vreinterpret_f32)(bits);                     \
  }                                                                \
  HEXINFER_INLINE auto as_bits(RVV_TYPE(bytes, vfloat32) floats) { \
    return RVV(bytes, vreinterpret_i32)(floats);                   \
  }
HEXINFER_CASTS(64)
HEXINFER_CASTS(128)
#undef HEXINFER_CASTS

// The first `count` values at `p`, as floats. The other lanes are undefined.
HEXINFER_INLINE Floats widened(const float* p, std::size_t count) {
  return RVV(64, vle32_v_f32)(p, count);
}

HEXINFER_INLINE Floats widened(const std::int32_t* p, std::size_t count) {
  return __riscv_vfcvt_f(RVV(64, vle32_v_i32)(p, count), count);
}

HEXINFER_INLINE Floats widened(const std::int8_t* p, std::size_t count) {
  return __riscv_vfwcvt_f(__riscv_vsext_vf2(RVV(16, vle8_v_i8)(p, count), count), count);
}

HEXINFER_INLINE Floats widened(const std::uint8_t* p, std::size_t count) {
  return __riscv_vfwcvt_f(__riscv_vzext_vf2(RVV(16, vle8_v_u8)(p, count), count), count);
}

HEXINFER_INLINE Floats widened(const BFloat* p, std::size_t count) {
  const auto bits = RVV(32, vle16_v_i16)(reinterpret_cast<const std::int16_t*>(p), count);
#ifdef __riscv_zvfbfmin
  // GCC 14 has no intrinsic for this.
  Floats floats;
  asm("vsetvli zero, %2, e16, " RVV_TEXT(32) ", ta, ma\n"
      "vfwcvtbf16.f.f.v %0, %1"
      : "=&vr"(floats)
      : "vr"(bits), "r"(count)
      : RVV_SETTINGS);
  return floats;
#else
  return as_floats(__riscv_vsll(__riscv_vsext_vf2(bits, count), 16, count));
#endif
}

template <typename Bits>
HEXINFER_INLINE auto from_halves_in_software(Bits bits, std::size_t count) {
  // The sign spreads into the exponent's top three bits, which are then cleared.
  const auto shifted = __riscv_vand(__riscv_vwmul(bits, 1 << 13, count), ~0x70000000, count);
  const auto finite = __riscv_vfmul(as_floats(shifted), 0x1p112f, count);  // subnormals too
  const auto special = __riscv_vmfge(__riscv_vfabs(finite, count), 65536.0f, count);
  return as_floats(__riscv_vor_mu(special, as_bits(finite), shifted, 0x7f800000, count));
}

HEXINFER_INLINE Floats from_halves(RVV_TYPE(32, vint16) bits, std::size_t count) {
#ifdef __riscv_zvfh
  return __riscv_vfwcvt_f(RVV(32, vreinterpret_f16)(bits), count);
#else
  return from_halves_in_software(bits, count);
#endif
}

HEXINFER_INLINE Floats widened(const Half* p, std::size_t count) {
  return from_halves(RVV(32, vle16_v_i16)(reinterpret_cast<const std::int16_t*>(p), count), count);
}

// Both fp8 formats are a float16 with fewer bits.
HEXINFER_INLINE Floats widened(const E5M2* p, std::size_t count) {
  const auto bytes = RVV(16, vle8_v_i8)(reinterpret_cast<const std::int8_t*>(p), count);
  return from_halves(__riscv_vsll(__riscv_vsext_vf2(bytes, count), 8, count), count);
}

HEXINFER_INLINE Floats widened(const E4M3* p, std::size_t count) {
  const auto bytes = RVV(16, vle8_v_i8)(reinterpret_cast<const std::int8_t*>(p), count);
  const auto shifted = __riscv_vsll(__riscv_vsext_vf2(bytes, count), 7, count);
  return __riscv_vfmul(from_halves(__riscv_vand(shifted, ~0x4000, count), count), 256.0f, count);
}

struct FP32Vec16 {
  SizedFloats lanes;

  HEXINFER_INLINE Floats get() const { return lanes; }

  static HEXINFER_INLINE FP32Vec16 all(float value) {
    return {RVV(64, vfmv_v_f_f32)(value, kLanes)};
  }
  template <typename T>
  static HEXINFER_INLINE FP32Vec16 load(const T* p) {
    return {widened(p, kLanes)};
  }
  template <typename T>
  static HEXINFER_INLINE FP32Vec16 load_first(const T* p, Index count) {
    return {__riscv_vmv_v_tu(all(0).get(), widened(p, std::size_t(count)), std::size_t(count))};
  }

  HEXINFER_INLINE void store(float* p) const { store_first(p, kLanes); }
  HEXINFER_INLINE void store_first(float* p, Index count) const {
    __riscv_vse32(p, get(), std::size_t(count));
  }
  HEXINFER_INLINE float first() const { return __riscv_vfmv_f(get()); }

  // Two slides, because the cost of a gather grows with the square of the group's registers.
  template <int Distance>
  HEXINFER_INLINE FP32Vec16 swapped() const {
    static constexpr std::uint16_t lower = 0xffff / ((1 << Distance) + 1);
    const auto is_lower = RVV(MASK, vlm_v_b)(reinterpret_cast<const std::uint8_t*>(&lower), kLanes);
    const Floats raised = __riscv_vslideup(get(), get(), Distance, kLanes);
    return {__riscv_vslidedown_mu(is_lower, raised, get(), Distance, kLanes)};
  }

  HEXINFER_INLINE FP32Vec16 low_bits_as_exponent() const {
    return {as_floats(__riscv_vsll(as_bits(get()), 23, kLanes))};
  }
};

HEXINFER_INLINE FP32Vec16 load(const E5M2* p) { return FP32Vec16::load(p); }
HEXINFER_INLINE FP32Vec16 load(const E4M3* p) { return FP32Vec16::load(p); }

using Vec = const FP32Vec16&;
#define HEXINFER_LANEWISE(operation) \
  return { __riscv_##operation(a.get(), b.get(), kLanes) }
HEXINFER_INLINE FP32Vec16 operator+(Vec a, Vec b) { HEXINFER_LANEWISE(vfadd); }
HEXINFER_INLINE FP32Vec16 operator-(Vec a, Vec b) { HEXINFER_LANEWISE(vfsub); }
HEXINFER_INLINE FP32Vec16 operator*(Vec a, Vec b) { HEXINFER_LANEWISE(vfmul); }
HEXINFER_INLINE FP32Vec16 operator/(Vec a, Vec b) { HEXINFER_LANEWISE(vfdiv); }
#undef HEXINFER_LANEWISE
HEXINFER_INLINE FP32Vec16 abs(Vec a) { return {__riscv_vfabs(a.get(), kLanes)}; }
HEXINFER_INLINE FP32Vec16 fma(Vec a, Vec b, Vec c) {
  return {__riscv_vfmacc(c.get(), a.get(), b.get(), kLanes)};
}
HEXINFER_INLINE FP32Vec16 fma(float a, Vec b, Vec c) {
  return {__riscv_vfmacc(c.get(), a, b.get(), kLanes)};
}
HEXINFER_INLINE FP32Vec16 if_less(Vec a, Vec b, Vec yes, Vec no) {
  return {__riscv_vmerge(no.get(), yes.get(), __riscv_vmflt(a.get(), b.get(), kLanes), kLanes)};
}

// Not vfmin and vfmax, which treat NaN and signed zeros otherwise than x86 does.
HEXINFER_INLINE FP32Vec16 min(Vec a, Vec b) { return if_less(a, b, a, b); }
HEXINFER_INLINE FP32Vec16 max(Vec a, Vec b) { return if_less(b, a, a, b); }

// The tail is left undisturbed. By default a core may fill it with ones, which are NaN.
HEXINFER_INLINE FP32Vec16 first_of(Vec head, Vec tail, Index count) {
  return {__riscv_vmv_v_tu(tail.get(), head.get(), std::size_t(count))};
}

using Indices = RVV_TYPE(64, vuint32);

HEXINFER_INLINE Indices repeated(std::uint32_t bits) { return RVV(64, vmv_v_x_u32)(bits, kLanes); }

// Lane i takes Bits bits from bit i * Bits on, modulo 32.
template <unsigned Bits>
HEXINFER_INLINE Indices fields(Indices words) {
  const Indices shifts = __riscv_vmul(RVV(64, vid_v_u32)(kLanes), Bits, kLanes);
  return __riscv_vand(__riscv_vsrl(words, shifts, kLanes), (1u << Bits) - 1, kLanes);
}

HEXINFER_INLINE FP32Vec16 look_up(const float* table, std::uint64_t nibbles) {
  const Indices halves = __riscv_vmv_v_tu(repeated(std::uint32_t(nibbles >> 32)),
                                          repeated(std::uint32_t(nibbles)), kLanes / 2);
  return {__riscv_vrgather(widened(table, kLanes), fields<4>(halves), kLanes)};
}

HEXINFER_INLINE FP32Vec16 look_up(const float* table, std::uint32_t pairs, std::uint16_t tops) {
  const Indices top = __riscv_vsll(fields<1>(repeated(tops)), 2, kLanes);
  const Indices index = __riscv_vor(fields<2>(repeated(pairs)), top, kLanes);
  return {__riscv_vrgather(widened(table, kLanes), index, kLanes)};
}

// Through memory: sixteen rows do not fit in the registers of the shorter lengths.
HEXINFER_INLINE void transpose(FP32Vec16 (&rows)[kLanes]) {
  alignas(64) float square[kLanes * kLanes];
  HEXINFER_UNROLL
  for (int i = 0; i < kLanes; ++i) rows[i].store(square + i * kLanes);
  HEXINFER_UNROLL
  for (int i = 0; i < kLanes; ++i)
    rows[i] = {RVV(64, vlse32_v_f32)(square + i, kLanes * sizeof(float), kLanes)};
}

struct INT8Vec16 {
  typedef RVV_TYPE(16, vint8) Bytes;
  typedef Bytes SizedBytes RVV_SIZE(16);
  SizedBytes lanes;

  HEXINFER_INLINE explicit INT8Vec16(const FP32Vec16& whole) {
    const auto words = __riscv_vfcvt_x(whole.get(), kLanes);
    const auto halves = __riscv_vnclip(words, 0, __RISCV_VXRM_RNU, kLanes);
    lanes = __riscv_vnclip(halves, 0, __RISCV_VXRM_RNU, kLanes);
  }

  template <typename T>
  HEXINFER_INLINE void store(T* p) const {
    store_first(p, kLanes);
  }
  HEXINFER_INLINE void store_first(std::int8_t* p, Index count) const {
    __riscv_vse8(p, Bytes(lanes), std::size_t(count));
  }
  HEXINFER_INLINE void store_first(std::uint8_t* p, Index count) const {
    const Bytes biased = __riscv_vxor(Bytes(lanes), -128, kLanes);
    __riscv_vse8(reinterpret_cast<std::int8_t*>(p), biased, std::size_t(count));
  }
};

// Of the 32 registers, a row of a panel's sums takes 8 at 128 bits and 4 at 256.
constexpr int kTileRows = kVectorBits == 128 ? 3 : 6;
constexpr int kAccumulators = kVectorBits == 128 ? 7 : kVectorBits == 256 ? 14 : 24;

}  // namespace
}  // namespace hexinfer
