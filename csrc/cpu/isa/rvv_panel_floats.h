// A float for each channel of a panel, in one register group. panel_floats.h defines it.
#pragma once

#include "kernels/math.h"

namespace hexinfer {
namespace {

struct PanelFloats {
  using Lanes = RVV_TYPE(128, vfloat32);
  typedef Lanes SizedLanes RVV_SIZE(128);
  SizedLanes lanes;

  HEXINFER_INLINE Lanes get() const { return lanes; }

  static HEXINFER_INLINE PanelFloats all(float value) {
    return {RVV(128, vfmv_v_f_f32)(value, kPanel)};
  }
  static HEXINFER_INLINE PanelFloats of(const FP32Vec16& left, const FP32Vec16& right) {
    const Lanes first = RVV(128, vlmul_ext_f32)(left.get());
#if __riscv_v_fixed_vlen <= 512
    return {__riscv_vset(first, 1, right.get())};
#else
    return {__riscv_vslideup(first, __riscv_vlmul_ext_f32m1(right.get()), kLanes, kPanel)};
#endif
  }

  static HEXINFER_INLINE PanelFloats load(const float* p) {
    return {RVV(128, vle32_v_f32)(p, kPanel)};
  }
  // Bytes are widened in one step, which needs no change of vtype.
  static HEXINFER_INLINE PanelFloats load(const std::int8_t* p) {
    return {__riscv_vfcvt_f(__riscv_vsext_vf4(RVV(32, vle8_v_i8)(p, kPanel), kPanel), kPanel)};
  }
  static HEXINFER_INLINE PanelFloats load(const std::uint8_t* p) {
    return {__riscv_vfcvt_f(__riscv_vzext_vf4(RVV(32, vle8_v_u8)(p, kPanel), kPanel), kPanel)};
  }
  static HEXINFER_INLINE PanelFloats load(const Half* p) {
    const auto bits = RVV(64, vle16_v_i16)(reinterpret_cast<const std::int16_t*>(p), kPanel);
#ifdef __riscv_zvfh
    return {__riscv_vfwcvt_f(RVV(64, vreinterpret_f16)(bits), kPanel)};
#else
    return {from_halves_in_software(bits, kPanel)};
#endif
  }
  template <typename T>
  static HEXINFER_INLINE PanelFloats load(const T* p) {
    return of(hexinfer::load(p), hexinfer::load(p + kLanes));
  }

  HEXINFER_INLINE void store(float* p) const { __riscv_vse32(p, get(), kPanel); }
  HEXINFER_INLINE PanelFloats operator*(float factor) const {
    return {__riscv_vfmul(get(), factor, kPanel)};
  }
  HEXINFER_INLINE PanelFloats operator*(const PanelFloats& other) const {
    return {__riscv_vfmul(get(), other.get(), kPanel)};
  }
};

HEXINFER_INLINE PanelFloats fma(const PanelFloats& a, const PanelFloats& b, const PanelFloats& c) {
  return {__riscv_vfmacc(c.get(), a.get(), b.get(), kPanel)};
}

HEXINFER_INLINE PanelFloats fma(float a, const PanelFloats& b, const PanelFloats& c) {
  return {__riscv_vfmacc(c.get(), a, b.get(), kPanel)};
}

}  // namespace
}  // namespace hexinfer
