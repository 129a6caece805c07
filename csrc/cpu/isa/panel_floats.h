// A float for each channel of a panel, as two vectors. An ISA with longer ones has its own.
#pragma once

#include "kernels/math.h"

namespace hexinfer {
namespace {

struct PanelFloats {
  FP32Vec16 left, right;

  static HEXINFER_INLINE PanelFloats of(const FP32Vec16& left, const FP32Vec16& right) {
    return {left, right};
  }
  template <typename T>
  static HEXINFER_INLINE PanelFloats load(const T* p) {
    return {hexinfer::load(p), hexinfer::load(p + kLanes)};
  }
  HEXINFER_INLINE void store(float* p) const { left.store(p), right.store(p + kLanes); }
  HEXINFER_INLINE PanelFloats operator*(const PanelFloats& other) const {
    return {left * other.left, right * other.right};
  }
};

}  // namespace
}  // namespace hexinfer
