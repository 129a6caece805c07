// Sampling one row of logits[width], as ports/sample.py specifies.
//
// Nothing is sorted: top-k and top-p bisect for their cut, a few vector passes over a row that
// sits in cache. The row is padded to whole chunks, so that a search can skip a chunk at a time.
#pragma once

#include "kernels/math.h"

namespace hexinfer {
namespace {

constexpr Index kChunk = 16 * kLanes;
constexpr std::int32_t kNoToken = -1;

Index sample_work(Index width) { return 2 * padded(width, kChunk); }

// The sum of `term(vector)`, in four chains to hide the latency of adding.
template <typename Term>
HEXINFER_INLINE float sum_over(const float* row, Index count, Term term) {
  FP32Vec16 sums[4] = {all(0), all(0), all(0), all(0)};
  for (Index i = 0; i < count; i += 4 * kLanes) {
    HEXINFER_UNROLL
    for (int chain = 0; chain < 4; ++chain)
      sums[chain] = sums[chain] + term(FP32Vec16::load(row + i + chain * kLanes));
  }
  return sum_of((sums[0] + sums[1]) + (sums[2] + sums[3]));
}

HEXINFER_INLINE float chunk_sum(const float* chunk) {
  return sum_over(chunk, kChunk, [](const FP32Vec16& v) { return v; });
}

HEXINFER_INLINE float chunk_max(const float* chunk) {
  FP32Vec16 top = FP32Vec16::load(chunk);
  for (Index i = kLanes; i < kChunk; i += kLanes) top = max(top, FP32Vec16::load(chunk + i));
  return max_of(top);
}

inline Index first_largest(const float* row, Index count) {
  Index best = 0;
  float largest = chunk_max(row);
  for (Index chunk = kChunk; chunk < count; chunk += kChunk)
    if (const float top = chunk_max(row + chunk); top > largest) largest = top, best = chunk;
  const Index last = best + kChunk - 1;
  while (best < last && row[best] != largest) ++best;
  return best;
}

inline void fill(float* row, Index first, Index end, float value) {
  for (Index i = first; i < end; ++i) row[i] = value;
}

// Returns whether every logit is finite.
inline bool copy_row(const SampleArgs& args, float* row) {
  const Index count = padded(args.width, kChunk);
  __builtin_memcpy(row, args.logits, std::size_t(args.width) * sizeof(float));
  fill(row, args.width, count, 0);
  const bool finite = sum_over(row, count, [](const FP32Vec16& v) { return v - v; }) == 0;
  fill(row, args.width, count, -kInfinity);
  return finite;
}

inline void list_likeliest(const SampleArgs& args, const float* row, Index count) {
  float* best = args.top_logprobs;
  fill(best, 0, args.listed, -kInfinity);
  for (Index chunk = 0; chunk < count; chunk += kChunk) {
    if (chunk_max(row + chunk) <= best[args.listed - 1]) continue;
    for (Index token = chunk; token < chunk + kChunk; ++token) {
      Index place = args.listed - 1;
      if (row[token] <= best[place]) continue;
      for (; place > 0 && row[token] > best[place - 1]; --place) {
        best[place] = best[place - 1];
        args.top_tokens[place] = args.top_tokens[place - 1];
      }
      best[place] = row[token];
      args.top_tokens[place] = std::int32_t(token);
    }
  }
}

// `row` is a fresh copy of the logits.
inline void score(const SampleArgs& args, Index token, float* row) {
  const Index count = padded(args.width, kChunk);
  const float largest = row[first_largest(row, count)], chosen = row[token];
  const double log_total =
      log(sum_over(row, count, [&](const FP32Vec16& v) { return exp(v - all(largest)); }));
  const auto logprob = [&](float logit) { return float(double(logit) - largest - log_total); };
  fill(row, args.vocabulary, args.width, -kInfinity);
  const float likelier = sum_over(
      row, count, [&](const FP32Vec16& v) { return if_less(all(chosen), v, all(1), all(0)); });
  *args.logprob = logprob(chosen);
  *args.rank = std::int32_t(likelier) + 1;
  if (args.listed > 0) list_likeliest(args, row, count);
  for (Index i = 0; i < args.listed; ++i) args.top_logprobs[i] = logprob(args.top_logprobs[i]);
}

inline void edit(const SampleArgs& args, float* row) {
  for (Index i = 0; i < args.edits; ++i) {
    float& logit = row[args.edit_tokens[i]];
    const float penalty = args.edit_penalties[i];
    logit = (logit > 0 ? logit / penalty : logit * penalty) + args.edit_biases[i];
  }
  for (Index token = 0; args.mask && token < args.vocabulary; ++token)
    row[token] = args.mask[token / 32] >> (token % 32) & 1 ? row[token] : -kInfinity;
  fill(row, args.vocabulary, args.width, -kInfinity);
}

inline void drop_below(float* weights, Index count, float cut) {
  for (Index i = 0; i < count; i += kLanes) {
    const FP32Vec16 v = FP32Vec16::load(weights + i);
    if_less(v, all(cut), all(0), v).store(weights + i);
  }
}

// Keeps the fewest, largest weights whose `worth` adds up to `wanted`. Weights lie in [0, 1],
// where a float's bits are in its order.
template <typename Worth>
void keep_largest(float* weights, Index count, float wanted, float* spare, Worth worth) {
  const float* candidates = weights;
  Index left = count;
  std::uint32_t enough = 0, too_high = bits_as<std::uint32_t>(1.0f) + 1;
  for (int pass = 0; too_high - enough > 1; ++pass) {
    const std::uint32_t middle = enough + (too_high - enough) / 2;
    const FP32Vec16 cut = all(bits_as<float>(middle));
    const float kept = sum_over(
        candidates, left, [&](const FP32Vec16& v) { return if_less(v, cut, all(0), worth(v)); });
    (kept >= wanted ? enough : too_high) = middle;
    // By now the cut is known within a factor of two. Go on with only the vectors that reach it.
    if (pass != 6) continue;
    left = 0;
    for (Index i = 0; i < count; i += kLanes) {
      const FP32Vec16 v = FP32Vec16::load(weights + i);
      v.store(spare + left);
      left += max_of(v) >= bits_as<float>(enough) ? kLanes : 0;
    }
    fill(spare, left, padded(left, 4 * kLanes), 0);
    candidates = spare;
  }
  drop_below(weights, count, bits_as<float>(enough));
}

inline Index draw(const float* weights, Index count, float uniform, Index fallback) {
  double total = 0;
  for (Index chunk = 0; chunk < count; chunk += kChunk) total += chunk_sum(weights + chunk);
  double remaining = total * uniform;
  for (Index chunk = 0; chunk < count; chunk += kChunk) {
    if (const float sum = chunk_sum(weights + chunk); remaining >= sum) {
      remaining -= sum;
      continue;
    }
    // Rounding may leave a little over. The chunk's last token with any weight then takes it.
    for (Index token = chunk; token < chunk + kChunk && remaining >= 0; ++token)
      if (weights[token] > 0) remaining -= weights[token], fallback = token;
    break;
  }
  return fallback;
}

inline Index choose(const SampleArgs& args, float* row) {
  const Index count = padded(args.width, kChunk);
  edit(args, row);
  const Index likeliest = first_largest(row, count);
  const float largest = row[likeliest];
  if (largest - largest != 0) return kNoToken;
  if (args.temperature == 0) return likeliest;

  for (Index i = 0; i < count; i += kLanes)
    exp((FP32Vec16::load(row + i) - all(largest)) / all(args.temperature)).store(row + i);
  if (args.min_p > 0) drop_below(row, count, args.min_p);
  if (args.top_k > 0)
    keep_largest(row, count, float(args.top_k), row + count,
                 [](const FP32Vec16&) { return all(1); });
  if (args.top_p < 1) {
    const auto itself = [](const FP32Vec16& v) { return v; };
    keep_largest(row, count, args.top_p * sum_over(row, count, itself), row + count, itself);
  }
  return draw(row, count, args.uniform, likeliest);
}

void sample(const SampleArgs& args, float* row) {
  Index token = args.target;
  if (!copy_row(args, row)) {
    token = kNoToken;
  } else if (token == kNoToken) {
    token = choose(args, row);
    if (args.listed >= 0) copy_row(args, row);
  }
  *args.token = std::int32_t(token);
  if (token != kNoToken && args.listed >= 0) score(args, token, row);
}

}  // namespace
}  // namespace hexinfer
