// Rotates latent attention's queries in place, and caches each token's normed and rotated row.
// With a `bias` they are an indexer's: its norm is a layer norm, and its rotary part comes first.
#include "ops/checked_attention.h"
#include "ops/named.h"

namespace hexinfer {
namespace {

class StoreLatent final : public Op {
 public:
  StoreLatent(const Kernels& isa, const Arguments& given)
      : Op(isa),
        queries_("queries", given.tensor("queries")),
        keys_("keys", given.tensor("keys")),
        rope_("rope", given.tensor("rope")),
        layer_(latent_layer(given.count("heads"), keys_.columns, given.tensors,
                            given.number("key_scale").value_or(1))),
        positions_("positions", given.tensor("positions")),
        slots_("slots", given.tensor("slots")),
        norm_("The norm's weight",
              NormTensor{given.tensor("norm"), given.number("eps").value_or(0)},
              layer_.latent_size),
        head_size_(queries_.columns / layer_.heads),
        interleaved_(given.number("interleaved").value_or(0) != 0) {
    if (given.tensors.contains("bias")) bias_.emplace("bias", given.tensor("bias"), layer_.size);
    const Index rotary = rope_.columns, rest = layer_.size - layer_.latent_size;
    require(rotary % 2 == 0 && rotary <= std::min(head_size_, layer_.size) &&
                rest == (bias_ ? 0 : rotary),
            "The rope's width must be the rotary size.");
  }

  void plan(const StepShape& shape, Schedule& schedule) override {
    tokens_ = shape.tokens;
    queries_.must_hold(tokens_), keys_.must_hold(tokens_);
    positions_.must_hold(tokens_), slots_.must_hold(tokens_);
    task_rows_ = schedule.rows_per_task(tokens_);
    schedule.need_private(layer_.size * kFloat);
    if (tokens_ > 0) schedule.add(this, 0, ceil_div(tokens_, task_rows_));
  }

  void run(int, Index task, const Worker& worker) override {
    const auto rotary_part = [&](float* head, Index size) {
      return bias_ ? head : head + size - rope_.columns;
    };
    for (Index row = task * task_rows_; row < std::min(tokens_, (task + 1) * task_rows_); ++row) {
      const float* angles = rope_[positions_.index(row, rope_.rows)];
      for (Index head = 0; head < layer_.heads; ++head)
        rotate(rotary_part(queries_[row] + head * head_size_, head_size_), angles);
      const Index slot = slots_.index(row, layer_.blocks * layer_.block_size, -1);
      if (slot < 0) continue;
      float* key = worker.floats();
      std::copy_n(keys_[row], layer_.size, key);
      if (bias_)
        layer_norm(key);
      else
        kernels.rms_norm(key, layer_.latent_size, norm_, nullptr, nullptr, key);
      rotate(rotary_part(key, layer_.size), angles);
      kernels.write_latent(layer_, slot, key);
    }
  }

 private:
  void rotate(float* x, const float* angles) const {
    const Index half = rope_.columns / 2;
    for (Index i = 0; i < half; ++i) {
      float &low = x[interleaved_ ? 2 * i : i], &high = x[interleaved_ ? 2 * i + 1 : i + half];
      const float cos = angles[i], sin = angles[half + i], before = low;
      low = low * cos - high * sin;
      high = high * cos + before * sin;
    }
  }

  void layer_norm(float* x) const {
    const Index size = layer_.size;
    double sum = 0, squares = 0;
    for (Index i = 0; i < size; ++i) sum += x[i];
    const double mean = sum / double(size);
    for (Index i = 0; i < size; ++i) squares += (x[i] - mean) * (x[i] - mean);
    const double gain = 1 / std::sqrt(squares / double(size) + norm_.eps);
    for (Index i = 0; i < size; ++i)
      x[i] = float((x[i] - mean) * gain * norm_.weight[i] + (*bias_)[i]);
  }

  const Matrix<float> queries_, keys_, rope_;
  const CheckedAttention layer_;
  const Vector<std::int32_t> positions_, slots_;
  const CheckedNorm norm_;
  const Index head_size_;
  const bool interleaved_;
  std::optional<Vector<float>> bias_;
  Index tokens_ = 0, task_rows_ = 0;
};

[[maybe_unused]] const bool registered = register_op<StoreLatent>("store_latent");

}  // namespace
}  // namespace hexinfer
