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
    require(layer_.panels && !layer_.groups, "Packing needs plain panels to fill.");
    const Panels panels = layer_.checked_panels();
    rows.expect("A weight", {layer_.outputs, layer_.inputs},
                {Type::f32, Type::f16, Type::bf16, Type::i8});
    const bool fits = panels.type == Type::i8 ||
                      (rows.type != Type::i8 && panels.type == (plain ? Type::f32 : rows.type));
    require(fits, "The panels' dtype does not suit the weight's.");
    args_ = {rows.data,     rows.byte_stride(0), rows.type, layer_.outputs,
             layer_.inputs, layer_.rotation,     plain,     panels};
    args_.paired = is_paired(isa, panels.type);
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

class PackGroups final : public Op {
 public:
  PackGroups(const Kernels& isa, const NamedTensors& tensors, Layer into)
      : Op(isa), tensors_(tensors), layer_(std::move(into)), panels_(layer_.checked_panels()) {
    require(panels_.groups, "Codes need a grouped layer to fill.");
    const GroupLayout& layout = *panels_.groups;
    const auto rows = [&](bool needed, const char* name, int shift, Type type) {
      const Index columns = ceil_div(layer_.inputs, Index{1} << shift);
      return needed ? checked_rows(name, named(tensors, name), layer_.outputs, columns, type)
                    : ByteRows{};
    };
    const int block = layout.block_shift, group = layout.group_shift;
    from_ = {rows(true, "codes", 0, Type::u8),
             rows(layout.scale_size > 0, "scales", block, layout.scale_type),
             rows(layout.offsets == Offsets::minimums, "minimums", block, layout.scale_type),
             rows(layout.subscales != Subscales::none, "subscales", group, Type::u8),
             rows(layout.has_subminimums, "subminimums", group, Type::u8),
             layer_.outputs};
  }

  void plan(const StepShape&, Schedule& schedule) override {
    schedule.add(this, 0, layer_.panel_count());
  }

  void run(int, Index panel, const Worker&) override {
    kernels.groups->pack(from_, panels_, panel);
  }

 private:
  const NamedTensors tensors_;  // keeps them alive
  const Layer layer_;
  const Panels panels_;
  GroupTensors from_;
};

// A plain table is the case of panels one row wide.
class Embed final : public Op {
 public:
  Embed(const Kernels& isa, const Tensor& tokens, const Tensor& table, Index vocabulary,
        Index width, Index panel, const Tensor& out,
        std::shared_ptr<const GroupLayout> groups = nullptr)
      : Op(isa),
        tokens_("tokens", tokens),
        table_(table),
        out_("out", out, width),
        vocabulary_(vocabulary),
        panel_(panel),
        groups_(std::move(groups)) {}

  void plan(const StepShape& shape, Schedule& schedule) override {
    tokens_.must_hold(shape.tokens);
    out_.must_hold(shape.tokens);
    schedule.add(this, 0, shape.tokens);
  }

  void run(int, Index row, const Worker&) override {
    const Index token = tokens_.index(row, vocabulary_);
    if (groups_) {
      const Panels panels = {table_.data, table_.byte_stride(0), Type::u8, {}, {},
                             {},          groups_.get()};
      return kernels.groups->read_row(panels, token, out_[row]);
    }
    const bool paired = panel_ > 1 && is_paired(kernels, table_.type);
    const std::byte* values = table_.data + token / panel_ * table_.byte_stride(0) +
                              token % panel_ * (paired ? 2 : 1) * size_of(table_.type);
    kernels.read_channel(values, table_.type, out_.columns, panel_, paired, out_[row]);
  }

 private:
  Vector<std::int32_t> tokens_;
  Tensor table_;
  Matrix<float> out_;
  Index vocabulary_, panel_;
  std::shared_ptr<const GroupLayout> groups_;
};

}  // namespace

Index checked_rotation(Index block, Index inputs) {
  require(block == 0 || (block > 0 && block <= 64 && std::has_single_bit(std::uint64_t(block)) &&
                         inputs % block == 0),
          "The rotation block must be a power of two up to 64 that divides the inputs.");
  return block;
}

Panels Layer::checked_panels() const {
  require(outputs > 0 && inputs > 0 && outputs < kMostChannels && inputs < kMostChannels,
          "A layer cannot have ", outputs, " outputs and ", inputs, " inputs.");
  require(panels.has_value() != bool(matmul), "A layer has either panels or a library's product.");
  const Index channels = panel_count() * kPanel;
  checked_rotation(rotation, inputs);
  Panels checked = {};
  if (groups) {
    require(panels && groups->inputs == inputs, "A grouped layer needs panels of its own width.");
    panels->expect("The panels", {panel_count(), groups->panel_bytes}, {Type::u8});
    require((std::uintptr_t(panels->data) | std::uintptr_t(panels->byte_stride(0))) % kFloat == 0,
            "Grouped panels must be aligned for floats.");
    checked = {panels->data, panels->byte_stride(0), Type::u8, {}, {}, {}, groups.get()};
  } else if (panels) {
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
  require(zero_point >= -128 && zero_point <= 127 && input_scale.value_or(1) > 0,
          "An input scale must be positive, and its zero point fit int8.");
  checked.scales = Vector<float>("The weight scales", *scales, channels).data;
  checked.sums = Vector<std::int32_t>("The weight sums", *sums, channels).data;
  return checked;
}

InputScheme Layer::input_scheme(Type weights) const {
  if (groups) {
    if (!order) return grouped_input_scheme(*groups, rotation, nullptr);
    const Vector<std::int32_t> indices("A weight's order", *order, inputs);
    for (Index k = 0; k < inputs; ++k) indices.index(k, inputs);
    return grouped_input_scheme(*groups, rotation, indices.data);
  }
  if (weights != Type::i8) return {RowFormat::floats, 0, false, false, 0, 0};
  const RowFormat format = matmul ? RowFormat::biased_bytes : RowFormat::int8;
  return {format, rotation, !input_scale, symmetric, input_scale.value_or(0), zero_point};
}

std::shared_ptr<Op> bind_pack(const Kernels& isa, const Tensor& rows, Layer into, bool plain) {
  return std::make_shared<Pack>(isa, rows, std::move(into), plain);
}

std::shared_ptr<Op> bind_pack_groups(const Kernels& isa, const NamedTensors& tensors, Layer into) {
  return std::make_shared<PackGroups>(isa, tensors, std::move(into));
}

std::shared_ptr<Op> bind_embed(const Kernels& isa, const Tensor& tokens, const Tensor& table,
                               const Tensor& out) {
  table.expect("table", {kAnySize, kAnySize}, {Type::f32, Type::f16, Type::bf16});
  return std::make_shared<Embed>(isa, tokens, table, table.shape[0], table.shape[1], 1, out);
}

std::shared_ptr<Op> bind_embed_packed(const Kernels& isa, const Tensor& tokens, const Layer& table,
                                      const Tensor& out) {
  require(
      table.checked_panels().type != Type::i8 && table.panels && !table.order && !table.rotation,
      "These panels cannot serve as a table. Pass a tensor.");
  return std::make_shared<Embed>(isa, tokens, *table.panels, table.outputs, table.inputs, kPanel,
                                 out, table.groups);
}

}  // namespace hexinfer
