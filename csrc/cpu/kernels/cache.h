// Writing one token to the paged KV cache, after its optional head norms and its rotation.
#pragma once

#include "kernels/quantize.h"
#include "kernels/turboquant.h"

namespace hexinfer {
namespace {

// Element i turns with element i + size / 2. `angles` holds the cosines, then the sines.
inline void turn(float* head, Index size, const float* angles) {
  const Index half = size / 2;
  for (Index i = 0; i < half; i += kLanes) {
    const Index count = half - i;
    const FP32Vec16 cos = load(angles + i, count), sin = load(angles + half + i, count);
    const FP32Vec16 low = load(head + i, count), high = load(head + half + i, count);
    store(low * cos - high * sin, head + i, count);
    store(high * cos + low * sin, head + half + i, count);
  }
}

template <typename T>
void write_head(const CacheSide& side, Slot slot, Index head, const float* values, Index size) {
  T* out = at<T>(side.values, slot, head);
  const float scale = side.scale;
  for (Index i = 0; i < size; ++i) encode(sizeof(T) == 1 ? values[i] / scale : values[i], out[i]);
}

template <>
void write_head<std::int8_t>(const CacheSide& side, Slot slot, Index head, const float* values,
                             Index size) {
  const RowScale scale = choose_scale(values, size, kSymmetricRows);
  quantize(values, size, scale, at<std::int8_t>(side.values, slot, head));
  *at<float>(side.scales, slot, head) = scale.scale;
}

void store_token(const Attention& layer, const StoreArgs& args) {
  for (Index head = 0; head < layer.heads + layer.kv_heads; ++head) {
    float* values = args.qkv + head * layer.size;
    const Norm& norm = head < layer.heads ? args.query_norm : args.key_norm;
    if (norm.weight) rms_norm(values, layer.size, norm, values);
    turn(values, layer.size, args.angles);
  }
  if (args.slot < 0) return;
  const Slot slot = {args.slot / layer.block_size, args.slot % layer.block_size};
  const float* keys = args.qkv + layer.heads * layer.size;
  const float* values = keys + layer.kv_heads * layer.size;
  with_cache_type(layer.type, [&]<typename T>(T) {
    for (Index head = 0; head < layer.kv_heads; ++head) {
      const float *key = keys + head * layer.size, *value = values + head * layer.size;
      if (layer.key.bits)
        pack_key(layer, slot, head, key);
      else
        write_head<T>(layer.key, slot, head, key, layer.size);
      if (layer.value.bits)
        pack_value(layer, slot, head, value);
      else
        write_head<T>(layer.value, slot, head, value, layer.size);
    }
  });
}

}  // namespace
}  // namespace hexinfer
