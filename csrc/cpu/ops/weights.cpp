// Packed weights: checking them, filling them, and reading their rows as embeddings.
#include <bit>

#include "ops/ops.h"

namespace hexinfer {
namespace {

constexpr Index kMostInt8Inputs = 65536;
constexpr Index kMostChannels = Index{1} << 30;

class Pack final : public Op {
 public:
  Pack(const Kernels& isa, const Tensor& rows, Layer into, bool plain)
      : Op(isa), rows_(rows), layer_(std::move(into)) {
    require(layer_.panels.has_value(), "Packing needs panels to fill.");
    const Panels panels = layer_.checked_panels();
    rows.expect("A weight", {layer_.outputs, layer_.inputs},
                {Type::f32, Type::f16, Type::bf16, Type::i8});
    const bool fits = panels.type == Type::i8 ||
                      (rows.type != Type::i8 && panels.type == (plain ? Type::f32 : rows.type));
    require(fits, "The panels' dtype does not suit the weight's.");
    args_ = {rows.data,     rows.byte_stride(0), rows.type, layer_.outputs,
             layer_.inputs, layer_.rotation,     plain,     panels};
  }

  void plan(const StepShape&, Schedule& schedule) override {
    schedule.need_private(2 * layer_.padded_inputs() * kFloat);
    schedule.add(this, 0, layer_.panel_count());
  }

  void run(int, Index panel, const Worker& worker) override {
    kernels.pack(args_, panel, worker.floats());
  }

 private:
  Tensor rows_;
  Layer layer_;
  PackArgs args_;
};

// A plain table is the case of panels one row wide.
class Embed final : public Op {
 public:
  Embed(const Kernels& isa, const Tensor& tokens, const Tensor& table, Index vocabulary,
        Index width, Index panel, const Tensor& out)
      : Op(isa),
        tokens_("tokens", tokens),
        table_(table),
        out_("out", out, width),
        vocabulary_(vocabulary),
        panel_(panel) {}

  void plan(const StepShape& shape, Schedule& schedule) override {
    tokens_.must_hold(shape.tokens);
    out_.must_hold(shape.tokens);
    schedule.add(this, 0, shape.tokens);
  }

  void run(int, Index row, const Worker&) override {
    const Index token = tokens_.index(row, vocabulary_);
    const std::byte* values = table_.data + token / panel_ * table_.byte_stride(0) +
                              token % panel_ * size_of(table_.type);
    kernels.widen(values, table_.type, out_.columns, panel_, out_[row]);
  }

 private:
  Vector<std::int32_t> tokens_;
  Tensor table_;
  Matrix<float> out_;
  Index vocabulary_, panel_;
};

}  // namespace

Panels Layer::checked_panels() const {
  require(outputs > 0 && inputs > 0 && outputs < kMostChannels && inputs < kMostChannels,
          "A layer cannot have ", outputs, " outputs and ", inputs, " inputs.");
  require(panels.has_value() != bool(matmul), "A layer has either panels or a library's product.");
  const Index channels = panel_count() * kPanel;
  Panels checked = {};
  if (panels) {
    panels->expect("The panels", {panel_count(), padded_inputs() * kPanel},
                   {Type::f32, Type::f16, Type::bf16, Type::i8});
    checked = {panels->data, panels->byte_stride(0), panels->type, nullptr, nullptr, nullptr};
  } else {
    require(matmul->inputs == padded_inputs() && matmul->outputs == channels,
            "The library's product has another shape than its layer.");
    checked.type = matmul->int8 ? Type::i8 : Type::f32;
  }
  if (bias) checked.bias = Vector<float>("The bias", *bias, channels).data;
  if (checked.type != Type::i8) return checked;

  require(scales && sums, "An int8 layer needs its scales and its sums.");
  require(inputs <= kMostInt8Inputs, "An int8 layer has at most ", kMostInt8Inputs, " inputs, not ",
          inputs, ".");
  require(rotation == 0 || (rotation <= 64 && std::has_single_bit(std::uint64_t(rotation)) &&
                            rotation > 0 && inputs % rotation == 0),
          "The rotation block must be a power of two up to 64 that divides the inputs.");
  require(zero_point >= -128 && zero_point <= 127 && input_scale.value_or(1) > 0,
          "An input scale must be positive, and its zero point fit int8.");
  checked.scales = Vector<float>("The weight scales", *scales, channels).data;
  checked.sums = Vector<std::int32_t>("The weight sums", *sums, channels).data;
  return checked;
}

InputScheme Layer::input_scheme(Type weights) const {
  if (weights != Type::i8) return {RowFormat::floats, 0, false, false, 0, 0};
  const RowFormat format = matmul ? RowFormat::biased_bytes : RowFormat::int8;
  return {format, rotation, !input_scale, symmetric, input_scale.value_or(0), zero_point};
}

std::shared_ptr<Op> bind_pack(const Kernels& isa, const Tensor& rows, Layer into, bool plain) {
  return std::make_shared<Pack>(isa, rows, std::move(into), plain);
}

std::shared_ptr<Op> bind_embed(const Kernels& isa, const Tensor& tokens, const Tensor& table,
                               const Tensor& out) {
  table.expect("table", {kAnySize, kAnySize}, {Type::f32, Type::f16, Type::bf16});
  return std::make_shared<Embed>(isa, tokens, table, table.shape[0], table.shape[1], 1, out);
}

std::shared_ptr<Op> bind_embed_packed(const Kernels& isa, const Tensor& tokens, const Layer& table,
                                      const Tensor& out) {
  require(table.checked_panels().type != Type::i8 && table.panels,
          "Only float panels can serve as a table. Pass a tensor.");
  return std::make_shared<Embed>(isa, tokens, *table.panels, table.outputs, table.inputs, kPanel,
                                 out);
}

}  // namespace hexinfer
