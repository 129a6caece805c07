// The running softmax of a few query rows, held by one sub-group. Prefill and decode share it.
//
// It takes 16 keys at a time. For the scores a lane is a key, so no sum crosses lanes; for the
// values a lane is a slice of the head, so the result stays in registers. That result is at most 32
// floats a lane, which is half of the registers of the smallest Xe.
#pragma once

#include "kernels/paging.h"

namespace hexinfer::xpu {

using LocalQuads = sycl::local_accessor<Quad>;

// The broadcast tells the compiler that the lanes agree. What follows from the index then takes one
// scalar each, and not a register of 16.
inline int index_of(sycl::sub_group lanes) {
  return sycl::group_broadcast(lanes, int(lanes.get_group_linear_id()), 0);
}

// `kWidth` is the head size, rounded up to 64, 128 or 256.
template <int kWidth, int kRowCount>
struct Softmax {
  static constexpr int kRows = kRowCount;
  static constexpr int kQuads = kWidth / kQuad;
  static constexpr int kSlice = kQuads / kLanes;
  // The quads that a lane loads at once.
  static constexpr int kBurst = std::min(kSlice, kWide / kQuad);
  // Finite, so that a row that has seen no key yet makes no NaN.
  static constexpr float kLowest = -3e38f;

  float top[kRows];
  float total[kRows] = {};
  Quad sums[kRows][kSlice] = {};

  Softmax() {
    HEXINFER_UNROLL
    for (float& each : top) each = kLowest;
  }

  // The element at which a lane's `quad`th part of `sums` starts. Neighbouring lanes hold
  // neighbouring parts, so that together they read whole cache lines.
  static int element(int lane, int quad) {
    return ((quad / kBurst * kLanes + lane) * kBurst + quad % kBurst) * kQuad;
  }

  // `key(element)` gives two quads of this lane's key, `visible(row)` whether a row attends to it,
  // and `value(key, element)` a burst of any of the 16 values.
  template <typename Key, typename Visible, typename Value>
  void absorb(sycl::sub_group lanes, const LocalQuads& queries, int first_row, int size, Key key,
              Visible visible, Value value) {
    float weights[kRows] = {};
    HEXINFER_ROLLED
    for (int at = 0; at < size; at += kWide) {
      const auto quads = key(at);
      HEXINFER_UNROLL
      for (int quad = 0; quad < kWide / kQuad; ++quad) {
        const Quad k = quads(quad);
        HEXINFER_UNROLL
        for (int row = 0; row < kRows; ++row) {
          const Quad q = queries[(first_row + row) * kQuads + at / kQuad + quad];
          HEXINFER_UNROLL
          for (int i = 0; i < kQuad; ++i) weights[row] = sycl::fma(q[i], k[i], weights[row]);
        }
      }
    }
    HEXINFER_UNROLL
    for (int row = 0; row < kRows; ++row)
      weights[row] = weigh(lanes, row, visible(row) ? weights[row] : -kInfinity);

    const int lane = int(lanes.get_local_linear_id());
    HEXINFER_ROLLED
    for (int other = 0; other < kLanes; ++other) {
      HEXINFER_UNROLL
      for (int first = 0; first < kSlice; first += kBurst) {
        const auto quads = value(other, element(lane, first));
        HEXINFER_UNROLL
        for (int quad = 0; quad < kBurst; ++quad) {
          const Quad v = quads(quad);
          HEXINFER_UNROLL
          for (int row = 0; row < kRows; ++row)
            sums[row][first + quad] += v * sycl::group_broadcast(lanes, weights[row], other);
        }
      }
    }
  }

 private:
  float weigh(sycl::sub_group lanes, int row, float score) {
    const float highest =
        sycl::fmax(top[row], sycl::reduce_over_group(lanes, score, sycl::maximum<float>()));
    const float kept = sycl::exp2(top[row] - highest), weight = sycl::exp2(score - highest);
    top[row] = highest;
    total[row] = total[row] * kept + sycl::reduce_over_group(lanes, weight, sycl::plus<float>());
    HEXINFER_UNROLL
    for (Quad& sum : sums[row]) sum *= kept;
    return weight;
  }
};

// Copies `rows` query heads to local memory, scaled so that a product with a stored key is a score
// in base 2. `start(row)` is where one lies in the queries, or negative for a row of zeros.
template <int kWidth, typename Start>
void stage_queries(sycl::nd_item<2> item, const AttendJob& job, const LocalQuads& staged, int rows,
                   Start start) {
  constexpr int kQuads = kWidth / kQuad;
  constexpr float kLog2E = 1.44269504f;
  const float scale = job.scale * job.cache.keys.scale * kLog2E;
  for (int i = int(item.get_local_id(1)); i < rows * kQuads; i += int(item.get_local_range(1))) {
    const std::int64_t at = start(i / kQuads);
    const int element = i % kQuads * kQuad;
    staged[i] = load(job.queries, at + element, at < 0 ? 0 : job.heads.size - element) * scale;
  }
  sycl::group_barrier(item.get_group());
}

}  // namespace hexinfer::xpu
