// Attention within each sequence of a packed batch. A task takes a block of one head's queries.
#include "kernels/encoder/abi.h"
#include "ops/named.h"

namespace hexinfer {
namespace {

class VarlenAttention final : public Op {
 public:
  VarlenAttention(const Kernels& isa, const Arguments& given)
      : Op(isa),
        heads_(given.count("heads")),
        kv_heads_(given.count("kv_heads")),
        size_(given.count("head_size")),
        scale_(given.number("scale").value_or(1)),
        causal_(given.number("causal").value_or(0) != 0),
        queries_("q", given.tensor("q"), heads_ * size_),
        keys_("k", given.tensor("k"), kv_heads_ * size_),
        values_("v", given.tensor("v"), kv_heads_ * size_),
        out_("out", given.tensor("out"), heads_ * size_),
        starts_("starts", given.tensor("starts")) {
    require(heads_ % kv_heads_ == 0, "The KV heads must divide the heads.");
    for (const Matrix<float>* each : {&queries_, &keys_, &values_}) require_apart(*each, out_);
  }

  void plan(const StepShape& shape, Schedule& schedule) override {
    for (const Matrix<float>* each : {&queries_, &keys_, &values_, &out_})
      each->must_hold(shape.tokens);
    require(shape.sequences >= 0, "A step cannot have fewer than no sequences.");
    starts_.must_hold(shape.sequences + 1);
    blocks_.clear();
    for (Index sequence = 0; sequence < shape.sequences; ++sequence) {
      const Index start = starts_.index(sequence, shape.tokens + 1);
      const Index length = starts_.index(sequence + 1, shape.tokens + 1, start) - start;
      for (Index first = 0; first < length; first += kVarlenQueries)
        blocks_.push_back({start, length, first});
    }
    schedule.need_private(kernels.encoder->varlen_work(size_) * kFloat);
    schedule.add(this, 0, Index(blocks_.size()) * heads_);
  }

  void run(int, Index task, const Worker& worker) override {
    const auto [start, length, first] = blocks_[std::size_t(task / heads_)];
    const Index head = task % heads_, kv_head = head / (heads_ / kv_heads_);
    const VarlenTile tile = {
        .queries = queries_[start] + head * size_,
        .keys = keys_[start] + kv_head * size_,
        .values = values_[start] + kv_head * size_,
        .out = out_[start] + head * size_,
        .query_stride = queries_.stride,
        .key_stride = keys_.stride,
        .value_stride = values_.stride,
        .out_stride = out_.stride,
        .size = size_,
        .length = length,
        .first = first,
        .count = std::min(kVarlenQueries, length - first),
        .scale = scale_,
        .causal = causal_,
    };
    kernels.encoder->attend_varlen(tile, worker.floats());
  }

 private:
  struct Block {
    Index start, length;  // of its sequence
    Index first;
  };

  const Index heads_, kv_heads_, size_;
  const float scale_;
  const bool causal_;
  const Matrix<float> queries_, keys_, values_, out_;
  const Vector<std::int32_t> starts_;
  std::vector<Block> blocks_;
};

[[maybe_unused]] const bool registered = register_op<VarlenAttention>("varlen_attention");

}  // namespace
}  // namespace hexinfer
