// One layer's attention and cache as the kernels take them, checked. The planes give the format.
#pragma once

#include <cmath>

#include "ops/ops.h"

namespace hexinfer {

// Keeps the planes alive. Any `sinks` come among them, as do TurboQuant's `key_rotation` and
// `key_levels`.
struct CheckedAttention : Attention {
  NamedTensors planes;

  explicit CheckedAttention(const AttentionLayer& layer) : Attention{}, planes(layer.planes) {
    heads = layer.heads, kv_heads = layer.kv_heads, size = layer.size, scale = layer.scale;
    softcap = checked_softcap(layer.softcap);
    window = std::min(layer.window.value_or(kNoWindow), kNoWindow);
    require(std::min({heads, kv_heads, size, window}) > 0 && std::max(heads, size) <= kMostHeads &&
                heads % kv_heads == 0 && (size % 2 == 0 || planes.contains("latent")),
            "KV heads must divide the heads, the head size be even, and a window positive.");
    if (planes.contains("sinks"))
      sinks = Vector<float>("sinks", named(planes, "sinks"), heads).data;
    if (planes.contains("latent")) {
      check_latents(layer.key_scale);
      return;
    }
    if (planes.contains("value_codes")) {
      check_packed(layer.key_scale);
      return;
    }
    type =
        measure("key", size, {Type::f32, Type::f16, Type::bf16, Type::e4m3, Type::e5m2, Type::i8});
    key = dense_side("key", size, "key_scale", layer.key_scale);
    value = dense_side("value", size, "value_scale", layer.value_scale);
  }

 private:
  static constexpr Index kNoWindow = Index{1} << 40, kMostHeads = 1 << 16;

  // Takes the cache's size from this plane.
  Type measure(const char* name, Index width, std::initializer_list<Type> types) {
    const Tensor& tensor = named(planes, name);
    tensor.expect(name, {kAnySize, kAnySize, kv_heads, width}, types);
    blocks = tensor.shape[0], block_size = tensor.shape[1];
    require(block_size > 0, "A block must hold at least one token.");
    return tensor.type;
  }

  Plane plane(const char* name, Index width, Type element) const {
    const Tensor& tensor = named(planes, name);
    tensor.expect(name, {blocks, block_size, kv_heads, width}, {element});
    return {tensor.data, tensor.byte_stride(0), tensor.byte_stride(1), tensor.byte_stride(2)};
  }

  CacheSide dense_side(const char* name, Index width, const char* scales, float fp8_scale) const {
    require(fp8_scale > 0 && std::isfinite(fp8_scale), scales, " must be positive and finite.");
    CacheSide side = {};
    side.values = plane(name, width, type);
    side.scale = fp8_scale;
    if (type == Type::i8) side.scales = plane(scales, 1, Type::f32);
    return side;
  }

  CacheSide packed_side(const char* codes, const char* top_bits, const Plane& numbers) const {
    CacheSide side = {};
    side.bits = planes.contains(top_bits) ? 3 : 4;
    side.values = plane(codes, size / (side.bits == 4 ? 2 : 4), Type::u8);
    side.scales = numbers;
    if (side.bits == 3) side.top_bits = plane(top_bits, size / 8, Type::u8);
    return side;
  }

  void check_latents(float fp8_scale) {
    type = measure("latent", kAnySize, {Type::f32, Type::f16, Type::bf16, Type::e4m3, Type::e5m2});
    latent_size = named(planes, "latent").shape[3];
    require(latent_size > 0 && latent_size <= size && kv_heads == 1 && window == kNoWindow,
            "Latent attention has one KV head, which holds the latent, and no window.");
    key = dense_side("latent", latent_size, "key_scale", fp8_scale);
    if (size > latent_size)
      value = dense_side("rotary", size - latent_size, "key_scale", fp8_scale);
  }

  void check_packed(float fp8_scale) {
    require(size % 8 == 0 && size <= kLargestPackedHead,
            "TurboQuant's head size must be a multiple of 8, up to ", kLargestPackedHead, ".");
    type = Type::e4m3;
    measure("value_range", 2, {Type::f16});
    value = packed_side("value_codes", "value_top_bits", plane("value_range", 2, Type::f16));
    for (Index code = 0; code < kLanes; ++code) value.levels[code] = float(code);
    key = planes.contains("key_codes")
              ? packed_side("key_codes", "key_top_bits", plane("key_gain", 1, Type::f16))
              : dense_side("key", size, "key_scale", fp8_scale);
    require(value.bits == 4 || key.bits == 3, "3-bit values go only with 3-bit keys.");
    if (!key.bits) return;
    const Vector<float> levels("key_levels", named(planes, "key_levels"), Index{1} << key.bits);
    std::copy_n(levels.data, levels.size, key.levels);
    const Index floats = round_up(size, kPanel) * size;
    rotation = Vector<float>("key_rotation", named(planes, "key_rotation"), floats).data;
  }
};

// For an op that only writes or scores the cache, whose planes are among `tensors`.
inline AttentionLayer latent_layer(Index heads, Index size, const NamedTensors& tensors,
                                   float key_scale) {
  named(tensors, "latent");
  return {heads, 1, size, std::nullopt, 1, std::nullopt, tensors, key_scale, key_scale};
}

}  // namespace hexinfer
