// The gated delta rule and Mamba-2's scan, as plain recurrences: S = decay * S + outer(k, update),
// out = q @ S.
//
// A state's columns are independent, so a slice of them, small enough for the first-level cache,
// goes through all of a block's tokens before the next does. One pass over the slice updates it,
// reads it with q, and reads it with the next token's k, which the delta rule's update needs. Each
// column's sums run down its rows in order, so no bit depends on the block, the slice or the ISA.
#pragma once

#include "kernels/math.h"
#include "kernels/recurrent/abi.h"

namespace hexinfer {
namespace {

// Each of a slice's vectors has an update and two sums in registers.
constexpr int kSliceVectors = kAccumulators >= 12 ? 4 : kAccumulators >= 6 ? 2 : 1;
constexpr float kL2Epsilon = 1e-6f;

// The inputs are copied, since rows a whole buffer apart would evict each other.
struct ScanWork {
  float *decays, *gains;  // [token]; the gain is the update's: beta, or Mamba-2's step
  float *q, *k, *v;       // [token][size]
  float* state;           // slice after slice

  ScanWork(float* work, Index key_size, Index value_size)
      : decays(work),
        gains(decays + kScanTokens),
        q(gains + kScanTokens),
        k(q + kScanTokens * key_size),
        v(k + kScanTokens * key_size),
        state(v + kScanTokens * value_size) {}
};

Index scan_work(Index key_size, Index value_size) {
  return kScanTokens * (2 + 2 * key_size + value_size) + key_size * value_size;
}

// log(1 + y) is 2 atanh(y / (2 + y)), whose series is short for a y of at most 1.
HEXINFER_INLINE FP32Vec16 softplus(const FP32Vec16& x) {
  const FP32Vec16 y = exp(all(0) - abs(x)), z = y / (all(2) + y);
  FP32Vec16 series = all(0);
  for (int power = 15; power > 0; power -= 2) series = fma(series, z * z, all(2.0f / float(power)));
  return fma(z, series, max(all(0), x));
}

inline void copy_scaled(const float* x, Index count, float factor, float* out) {
  for (Index i = 0; i < count; i += kLanes)
    store(load(x + i, count - i) * factor, out + i, count - i);
}

inline float inverse_length(const float* x, Index count) {
  FP32Vec16 squares = all(0);
  for (Index i = 0; i < count; i += kLanes) {
    const FP32Vec16 v = load(x + i, count - i);
    squares = fma(v, v, squares);
  }
  return 1 / __builtin_sqrtf(sum_of(squares) + kL2Epsilon);
}

inline void prefetch_row(const HeadRows& rows, Index token, Index count) {
  for (Index i = 0; i < count; i += kLanes)
    __builtin_prefetch(rows.first + token * rows.stride + i);
}

inline void prepare_tokens(const ScanBlock& block, const ScanWork& work) {
  const Index keys = block.key_size, values = block.value_size;
  const bool delta = block.beta.first;
  const float query_scale = 1 / __builtin_sqrtf(float(keys));
  for (Index token = 0; token < block.count; ++token) {
    const auto row = [token](const HeadRows& rows) { return rows.first + token * rows.stride; };
    const Index coming = least(token + 4, block.count - 1);
    prefetch_row(block.q, coming, keys);
    prefetch_row(block.k, coming, keys);
    prefetch_row(block.v, coming, values);
    const float *q = row(block.q), *k = row(block.k);
    copy_scaled(q, keys, delta ? inverse_length(q, keys) * query_scale : 1, work.q + token * keys);
    copy_scaled(k, keys, delta ? inverse_length(k, keys) : 1, work.k + token * keys);
    copy_scaled(row(block.v), values, 1, work.v + token * values);
    work.decays[token] = *row(block.dt);
    work.gains[token] = delta ? *row(block.beta) : 0;
  }
  for (Index first = 0; first < block.count; first += kLanes) {
    const Index left = block.count - first;
    const FP32Vec16 free = softplus(load(work.decays + first, left) + all(block.bias));
    const FP32Vec16 step = min(all(block.most_step), max(all(block.least_step), free));
    const FP32Vec16 beta = all(1) / (all(1) + exp(all(0) - load(work.gains + first, left)));
    store(exp(step * block.rate), work.decays + first, left);
    store(delta ? beta : step, work.gains + first, left);
  }
}

// `Vectors` vectors of `lanes` columns each, from `column` on.
template <bool Delta, int Vectors>
HEXINFER_INLINE void scan_slice(const ScanBlock& block, const ScanWork& work, Index column,
                                Index lanes) {
  const Index keys = block.key_size, values = block.value_size, width = Vectors * lanes;
  float* const own = work.state + column * keys;
  const float* from = block.source ? block.source + column : own;
  Index from_stride = block.source ? values : width;
  // A decoding step waits for memory, so its passes fetch as much of the next head as they read.
  Prefetcher ahead;
  if (block.ahead)
    ahead = {reinterpret_cast<std::uintptr_t>(block.ahead + column * keys),
             Delta ? (Vectors + 1) / 2 : Vectors};

  FP32Vec16 recalled[Vectors];  // k @ S, before the decay
  HEXINFER_UNROLL
  for (int j = 0; j < Vectors; ++j) recalled[j] = all(0);
  for (Index i = 0; Delta && i < keys; ++i, ahead.advance()) {
    HEXINFER_UNROLL
    for (int j = 0; j < Vectors; ++j)
      recalled[j] = fma(work.k[i], load(from + i * from_stride + j * kLanes, lanes), recalled[j]);
  }

  for (Index token = 0; token < block.count; ++token, ahead.lines = 0) {
    const float *q = work.q + token * keys, *k = work.k + token * keys;
    const float* next_k = token + 1 < block.count ? k + keys : k;
    float* const to = block.targets[token] ? block.targets[token] + column : own;
    const Index to_stride = block.targets[token] ? values : width;
    const FP32Vec16 decay = all(work.decays[token]);
    FP32Vec16 updates[Vectors], results[Vectors];
    HEXINFER_UNROLL
    for (int j = 0; j < Vectors; ++j) {
      const FP32Vec16 v = load(work.v + token * values + column + j * kLanes, lanes);
      updates[j] = (Delta ? v - decay * recalled[j] : v) * work.gains[token];
      results[j] = Delta ? all(0) : v * block.skip;
      recalled[j] = all(0);
    }
    for (Index i = 0; i < keys; ++i, ahead.advance()) {
      const float key = k[i], query = q[i], next_key = next_k[i];
      HEXINFER_UNROLL
      for (int j = 0; j < Vectors; ++j) {
        const FP32Vec16 kept = load(from + i * from_stride + j * kLanes, lanes) * decay;
        const FP32Vec16 state = fma(key, updates[j], kept);
        store(state, to + i * to_stride + j * kLanes, lanes);
        results[j] = fma(query, state, results[j]);
        if constexpr (Delta) recalled[j] = fma(next_key, state, recalled[j]);
      }
    }
    HEXINFER_UNROLL
    for (int j = 0; j < Vectors; ++j)
      store(results[j], block.out.first + token * block.out.stride + column + j * kLanes, lanes);
    from = to, from_stride = to_stride;
  }
}

template <bool Delta>
void scan_slices(const ScanBlock& block, const ScanWork& work) {
  constexpr Index kSlice = kSliceVectors * kLanes;
  Index column = 0;
  for (; column + kSlice <= block.value_size; column += kSlice)
    scan_slice<Delta, kSliceVectors>(block, work, column, kLanes);
  for (; column < block.value_size; column += kLanes)
    scan_slice<Delta, 1>(block, work, column, least(kLanes, block.value_size - column));
}

void scan(const ScanBlock& block, float* space) {
  const ScanWork work(space, block.key_size, block.value_size);
  if (!block.source && !block.resumes)
    __builtin_memset(work.state, 0, std::size_t(block.key_size * block.value_size) * sizeof(float));
  prepare_tokens(block, work);
  block.beta.first ? scan_slices<true>(block, work) : scan_slices<false>(block, work);
}

}  // namespace
}  // namespace hexinfer
