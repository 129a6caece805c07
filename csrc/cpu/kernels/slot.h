// Where one head of one token lies in a plane of the paged KV cache.
#pragma once

#include "kernels/scalar.h"

namespace hexinfer {
namespace {

struct Slot {
  Index block, offset;
};

template <typename T>
HEXINFER_INLINE T* at(const Plane& plane, Slot slot, Index head) {
  return reinterpret_cast<T*>(plane.data + slot.block * plane.block + slot.offset * plane.token +
                              head * plane.head);
}

}  // namespace
}  // namespace hexinfer
