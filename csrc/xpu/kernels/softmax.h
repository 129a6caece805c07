// The running softmax of a few query rows, held by one sub-group. Prefill and decode share it.
//
// It takes 16 keys at a time. For the scores a lane is a key, so no sum crosses lanes; for the
// values a lane is a slice of the head, so the result stays in registers. That result is at most 32
// floats a lane, which is half of the registers of the smallest Xe.
#pragma once

#include "kernels/paging.h"

namespace hexinfer::xpu {

// Four floats are the widest load from local memory.
constexpr int kQuad = 4;
using Quad = Floats<kQuad>;
using LocalQuads = sycl::local_accessor<Quad>;

// `kWidth` is the head size, rounded up to 64, 128 or 256.
template <int kWidth>
struct Softmax {
  static constexpr int kRows = kWidth <= 128 ? 4 : 2;
  static constexpr int kQuads = kWidth / kQuad;
  static constexpr int kSlice = kQuads / kLanes;
  // Finite, so that a row that has seen no key yet makes no NaN.
  static constexpr float kLowest = -3e38f;

  float top[kRows];
  float lane_total[kRows] = {};
  Quad sums[kRows][kSlice] = {};

  Softmax() {
    HEXINFER_UNROLL
    for (float& each : top) each = kLowest;
  }

  // The element at which a lane's `quad`th part of `sums` starts. Neighbouring lanes hold
  // neighbouring parts, so that together they read whole cache lines.
  static int element(int lane, int quad) { return (quad * kLanes + lane) * kQuad; }

  // `key(element)` gives 8 elements of this lane's key, `visible(row)` whether a row attends to it,
  // and `value(key, element)` 4 elements of any of the 16 values.
  template <typename Key, typename Visible, typename Value>
  void absorb(sycl::sub_group lanes, const LocalQuads& queries, int first_row, int size, Key key,
              Visible visible, Value value) {
    float weights[kRows] = {};
    HEXINFER_ROLLED
    for (int at = 0; at < size; at += kWide) {
      const Floats<kWide> k = key(at);
      HEXINFER_UNROLL
      for (int row = 0; row < kRows; ++row) {
        const int quad = (first_row + row) * kQuads + at / kQuad;
        const Quad low = queries[quad], high = queries[quad + 1];
        HEXINFER_UNROLL
        for (int i = 0; i < kQuad; ++i)
          weights[row] = sycl::fma(high[i], k[kQuad + i], sycl::fma(low[i], k[i], weights[row]));
      }
    }
    HEXINFER_UNROLL
    for (int row = 0; row < kRows; ++row)
      weights[row] = weigh(lanes, row, visible(row) ? weights[row] : -kInfinity);

    const int lane = int(lanes.get_local_linear_id());
    HEXINFER_ROLLED
    for (int other = 0; other < kLanes; ++other) {
      HEXINFER_UNROLL
      for (int quad = 0; quad < kSlice; ++quad) {
        const Quad v = value(other, element(lane, quad));
        HEXINFER_UNROLL
        for (int row = 0; row < kRows; ++row)
          sums[row][quad] += v * sycl::group_broadcast(lanes, weights[row], other);
      }
    }
  }

  float total(sycl::sub_group lanes, int row) const {
    return sycl::reduce_over_group(lanes, lane_total[row], sycl::plus<float>());
  }

 private:
  float weigh(sycl::sub_group lanes, int row, float score) {
    const float highest =
        sycl::fmax(top[row], sycl::reduce_over_group(lanes, score, sycl::maximum<float>()));
    const float kept = sycl::exp2(top[row] - highest), weight = sycl::exp2(score - highest);
    top[row] = highest;
    lane_total[row] = lane_total[row] * kept + weight;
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
    staged[i] =
        load<kQuad>(job.queries, at + element, at < 0 ? 0 : job.heads.size - element) * scale;
  }
  sycl::group_barrier(item.get_group());
}

}  // namespace hexinfer::xpu
