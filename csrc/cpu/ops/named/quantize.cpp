// A float layer's codes and scales, made at load: FP8, or searched if there are `reaches`.
#include "ops/named.h"

namespace hexinfer {
namespace {

class Quantize final : public Op {
 public:
  Quantize(const Kernels& isa, const Arguments& given)
      : Op(isa), tensors_(given.tensors), searched_(given.tensors.contains("reaches")) {
    const Tensor& values = given.tensor("values");
    values.expect("A weight", {kAnySize, kAnySize}, {Type::f32, Type::f16, Type::bf16});
    const Index outputs = values.shape[0], inputs = values.shape[1];
    const auto rows = [&](const char* name, Index span, Type type) {
      return checked_rows(name, given.tensor(name), outputs, ceil_div(inputs, span), type);
    };
    args_.values = {values.data, values.byte_stride(0)}, args_.type = values.type;
    args_.inputs = inputs, args_.into.outputs = outputs;
    args_.rotation = checked_rotation(Index(given.number("rotation").value_or(0)), inputs);
    args_.into.codes = rows("codes", 1, Type::u8);
    args_.into.scales = rows("scales", kChunk, searched_ ? Type::bf16 : Type::f32);
    if (!searched_) return;
    args_.into.subscales = rows("subscales", kSlice, Type::u8);
    args_.reaches = Vector<float>("reaches", given.tensor("reaches"), kLanes).data;
    args_.bits = int(given.number("bits").value_or(0));
    require(args_.bits >= 2 && args_.bits <= 6, "The search makes codes of 2 to 6 bits.");
  }

  void plan(const StepShape&, Schedule& schedule) override {
    schedule.need_private(round_up(args_.inputs, kChunk) * kFloat);
    schedule.add(this, 0, args_.into.outputs);
  }

  void run(int, Index row, const Worker& worker) override {
    (searched_ ? kernels.groups->search : kernels.groups->round_to_fp8)(args_, row,
                                                                        worker.floats());
  }

 private:
  const NamedTensors tensors_;  // keeps them alive
  const bool searched_;
  QuantizeArgs args_ = {};
};

[[maybe_unused]] const bool registered = register_op<Quantize>("quantize");

}  // namespace
}  // namespace hexinfer
