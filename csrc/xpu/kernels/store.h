// The cache write: norms and rotates q and k of [tokens, (heads + 2 * kv heads) * size], leaves q
// in place, and encodes k and v into their slot.
//
// A sub-group takes one head of one token. A lane takes 4 elements of the first half and their
// partners in the second, so a rotation needs no other lane, and writing in place is safe.
#pragma once

#include "kernels/paging.h"

namespace hexinfer::xpu {

class Store {
 public:
  Store(const StoreJob& job, sycl::handler&) : job_(job) {}

  sycl::nd_range<2> range() const {
    const std::size_t heads = job_.heads.count + 2 * job_.heads.kv_count;
    return {{std::size_t(job_.tokens), heads * kLanes}, {1, kLanes}};
  }

  [[sycl::reqd_sub_group_size(kLanes)]] void operator()(sycl::nd_item<2> item) const {
    const Heads& heads = job_.heads;
    const int token = int(item.get_group(0)), head = int(item.get_group(1)), half = heads.size / 2;
    const bool is_query = head < heads.count, is_value = head >= heads.count + heads.kv_count;
    const int position = job_.positions[token], number = job_.slots[token];
    const Slot slot = {number / job_.cache.block_size, number % job_.cache.block_size};
    if (position < 0 || position >= job_.rope_rows) return;
    if (!is_query && (number < 0 || slot.block >= job_.cache.blocks)) return;

    const std::int64_t from = token * job_.qkv.stride + head * heads.size;
    const HeadNorm norm = is_value ? HeadNorm{} : is_query ? job_.query_norm : job_.key_norm;
    const float gain = norm.weight ? inverse_rms(item, from, norm.eps) : 1;
    const Plane plane = is_value ? job_.cache.values : job_.cache.keys;
    const Elements to = is_query ? Elements(job_.qkv) : Elements(plane);
    const std::int64_t at = is_query ? from : slot.in(plane, (head - heads.count) % heads.kv_count);
    const float scale = is_query ? 1 : plane.scale;
    const float* angles = job_.rope + position * job_.rope_stride;

    for (int i = int(item.get_local_id(1)) * kQuad; i < half; i += kLanes * kQuad) {
      const int left = half - i;
      Quad low = load(job_.qkv, from + i, left);
      Quad high = load(job_.qkv, from + half + i, left);
      if (norm.weight) {
        low *= gain * read(norm.weight + i, left);
        high *= gain * read(norm.weight + half + i, left);
      }
      if (!is_value) {
        const Quad cos = read(angles + i, left), sin = read(angles + half + i, left);
        const Quad turned = low * cos - high * sin;
        high = high * cos + low * sin;
        low = turned;
      }
      store(to, at + i, left, low / scale);
      store(to, at + half + i, left, high / scale);
    }
  }

 private:
  static Quad read(const float* from, int left) {
    Quad part(0);
    HEXINFER_UNROLL
    for (int i = 0; i < kQuad; ++i)
      if (i < left) part[i] = from[i];
    return part;
  }

  float inverse_rms(sycl::nd_item<2> item, std::int64_t from, float eps) const {
    const int size = job_.heads.size;
    float squares = 0;
    for (int i = int(item.get_local_id(1)) * kQuad; i < size; i += kLanes * kQuad) {
      const Quad part = load(job_.qkv, from + i, size - i);
      squares += sycl::dot(part, part);
    }
    squares = sycl::reduce_over_group(item.get_sub_group(), squares, sycl::plus<float>());
    return 1 / sycl::sqrt(squares / float(size) + eps);
  }

  StoreJob job_;
};

}  // namespace hexinfer::xpu
