// The Python module. Tensors cross as pointer, shape and stride, so it does not link libtorch.
#include <pybind11/pybind11.h>
#include <pybind11/stl.h>

#include "ops/experts.h"
#include "ops/named.h"
#include "runtime/dispatch.h"
#include "runtime/executor.h"
#include "runtime/riscv.h"

namespace py = pybind11;
using namespace hexinfer;

namespace {

std::shared_ptr<void> keep(py::object object) {
  return std::make_shared<py::object>(std::move(object));
}

Type type_of(py::handle tensor) {
  static const std::map<std::string, Type> types = {
      {"torch.float32", Type::f32},      {"torch.float16", Type::f16},
      {"torch.bfloat16", Type::bf16},    {"torch.float8_e4m3fn", Type::e4m3},
      {"torch.float8_e5m2", Type::e5m2}, {"torch.int8", Type::i8},
      {"torch.uint8", Type::u8},         {"torch.int32", Type::i32}};
  const std::string name = py::str(tensor.attr("dtype"));
  require(types.contains(name), "The native kernels take no tensor of ", name, ".");
  return types.at(name);
}

Tensor tensor_from(py::handle object) {
  require(py::hasattr(object, "untyped_storage") && object.attr("is_cpu").cast<bool>(),
          "The native kernels take only torch tensors on the CPU.");
  py::object storage = object.attr("untyped_storage")();
  const auto address = object.attr("data_ptr")().cast<std::uintptr_t>();
  Tensor tensor = {reinterpret_cast<std::byte*>(address), type_of(object),
                   object.attr("shape").cast<std::vector<Index>>(),
                   object.attr("stride")().cast<std::vector<Index>>(), nullptr};
  Index last = object.attr("storage_offset")().cast<Index>();
  bool empty = false;
  for (std::size_t i = 0; i < tensor.shape.size(); ++i) {
    last += (tensor.shape[i] - 1) * tensor.strides.at(i);
    empty |= tensor.shape[i] == 0;
  }
  const Index size = size_of(tensor.type);
  require(empty || (last + 1) * size <= storage.attr("nbytes")().cast<Index>(),
          "A tensor reaches past its storage.");
  require(address % std::uintptr_t(size) == 0,
          "A tensor is not aligned for its dtype; copy it first.");
  tensor.owner = keep(std::move(storage));
  return tensor;
}

std::optional<Tensor> optional_tensor(py::handle object) {
  return object.is_none() ? std::nullopt : std::optional(tensor_from(object));
}

NamedTensors named_tensors(const py::dict& tensors) {
  NamedTensors result;
  for (const auto& [name, tensor] : tensors) result.emplace(py::str(name), tensor_from(tensor));
  return result;
}

std::optional<NormTensor> norm_from(py::handle norm) {
  if (norm.is_none()) return std::nullopt;
  return NormTensor{tensor_from(norm.attr("weight")), norm.attr("eps").cast<float>()};
}

std::shared_ptr<const LibraryMatmul> matmul_from(const py::object& capsule) {
  if (capsule.is_none()) return nullptr;
  require(PyCapsule_IsValid(capsule.ptr(), kMatmulCapsule),
          "A layer's product must be a capsule of ", kMatmulCapsule, ".");
  return {keep(capsule),
          static_cast<const LibraryMatmul*>(PyCapsule_GetPointer(capsule.ptr(), kMatmulCapsule))};
}

GroupLayout layout_from(py::handle format, Index inputs) {
  const auto name = [&](const char* field) {
    return format.attr(field).cast<std::optional<std::string>>();
  };
  return checked_layout(
      {format.attr("bits").cast<int>(), format.attr("zero").cast<int>(),
       format.attr("levels").cast<std::vector<int>>(), format.attr("fp8").cast<bool>(),
       format.attr("group").cast<Index>(), format.attr("block").cast<Index>(), name("scales"),
       name("subscales"), name("offsets")},
      inputs);
}

Layer layer_from(py::handle layer) {
  const py::object scheme = layer.attr("scheme"), format = layer.attr("format");
  const Index inputs = layer.attr("inputs").cast<Index>();
  return {
      .outputs = layer.attr("outputs").cast<Index>(),
      .inputs = inputs,
      .panels = optional_tensor(layer.attr("panels")),
      .matmul = matmul_from(layer.attr("matmul")),
      .scales = optional_tensor(layer.attr("scales")),
      .sums = optional_tensor(layer.attr("sums")),
      .bias = optional_tensor(layer.attr("bias")),
      .rotation = layer.attr("rotation").cast<Index>(),
      .input_scale = scheme.attr("scale").cast<std::optional<float>>(),
      .zero_point = scheme.attr("zero_point").cast<int>(),
      .symmetric = scheme.attr("symmetric").cast<bool>(),
      .groups =
          format.is_none() ? nullptr : std::make_shared<GroupLayout>(layout_from(format, inputs)),
      .order = optional_tensor(layer.attr("order")),
  };
}

AttentionLayer attention_from(py::handle spec, py::handle cache) {
  return {
      .heads = spec.attr("heads").cast<Index>(),
      .kv_heads = spec.attr("kv_heads").cast<Index>(),
      .size = spec.attr("head_size").cast<Index>(),
      .window = spec.attr("window").cast<std::optional<Index>>(),
      .scale = spec.attr("scale").cast<float>(),
      .softcap = spec.attr("softcap").cast<std::optional<float>>(),
      .planes = named_tensors(py::dict(cache.attr("planes"))),
      .key_scale = cache.attr("key_scale").cast<float>(),
      .value_scale = cache.attr("value_scale").cast<float>(),
  };
}

RoutingRule routing_from(py::handle spec) {
  const auto count = [&](const char* field) { return spec.attr(field).cast<Index>(); };
  return {
      .count = count("count"),
      .chosen = count("chosen"),
      .sigmoid = spec.attr("sigmoid").cast<bool>(),
      .groups = count("groups"),
      .chosen_groups = count("chosen_groups"),
      .group_leaders = count("group_leaders"),
      .normalized = spec.attr("normalized").cast<bool>(),
      .scale = spec.attr("scale").cast<float>(),
  };
}

std::optional<ClampedGate> clamp_from(const py::object& clamp) {
  if (clamp.is_none()) return std::nullopt;
  return ClampedGate{clamp.attr("limit").cast<float>(), clamp.attr("alpha").cast<float>()};
}

using ExecutorPointer = std::shared_ptr<Executor>;

// One bound op or several. An op keeps state during a run, so it stays with its executor.
struct Program {
  ExecutorPointer executor;
  std::vector<std::shared_ptr<Op>> ops;

  void run(const std::tuple<Index, Index, Index>& shape, bool interruptible) const {
    const std::function<void()> check_signals = [] {
      const py::gil_scoped_acquire gil;
      if (PyErr_CheckSignals() != 0) throw py::error_already_set();
    };
    const auto [tokens, sequences, samples] = shape;
    const py::gil_scoped_release released;
    executor->run(ops, {tokens, sequences, samples}, interruptible ? check_signals : nullptr);
  }
};

const Kernels& kernels_named(const std::string& isa) {
  for (const Kernels* usable : usable_kernels())
    for (const Kernels* kernels : {usable, usable->bfloat16_variant})
      if (kernels && isa == kernels->name) return *kernels;
  refuse("This processor cannot run the ", isa, " kernels.");
}

void define_int8_sums(py::class_<Executor, ExecutorPointer>& executor) {
  executor.def("extremes", [](const ExecutorPointer& self, py::handle layer, py::handle x,
                              py::handle out) {
    return Program{
        self, {bind_extremes(self->kernels, layer_from(layer), tensor_from(x), tensor_from(out))}};
  });
  executor.def("sums", [](const ExecutorPointer& self, py::handle layer, py::handle x,
                          py::handle extremes, py::handle out) {
    const LinearTensors tensors = {tensor_from(x),       tensor_from(out), {}, {}, {},
                                   tensor_from(extremes)};
    return Program{self, {bind_linear(self->kernels, {layer_from(layer)}, std::nullopt, tensors)}};
  });
  executor.def("finish", [](const ExecutorPointer& self, py::handle layer, py::handle sums,
                            py::handle extremes, py::handle out, py::handle residual) {
    return Program{
        self,
        {bind_finish(self->kernels, layer_from(layer), tensor_from(sums), tensor_from(extremes),
                     tensor_from(out), optional_tensor(residual))}};
  });
}

void define_ops(py::class_<Executor, ExecutorPointer>& executor) {
  executor.def("pack", [](const ExecutorPointer& self, py::handle rows, py::handle into,
                          bool plain) {
    return Program{self, {bind_pack(self->kernels, tensor_from(rows), layer_from(into), plain)}};
  });
  executor.def(
      "pack_groups", [](const ExecutorPointer& self, const py::dict& tensors, py::handle into) {
        return Program{self,
                       {bind_pack_groups(self->kernels, named_tensors(tensors), layer_from(into))}};
      });
  executor.def("embed", [](const ExecutorPointer& self, py::handle tokens, py::handle table,
                           py::handle out) {
    return Program{
        self,
        {bind_embed(self->kernels, tensor_from(tokens), tensor_from(table), tensor_from(out))}};
  });
  executor.def("embed_packed", [](const ExecutorPointer& self, py::handle tokens, py::handle table,
                                  py::handle out) {
    return Program{self,
                   {bind_embed_packed(self->kernels, tensor_from(tokens), layer_from(table),
                                      tensor_from(out))}};
  });
  executor.def("linear", [](const ExecutorPointer& self, const py::sequence& parts,
                            std::optional<Activation> gate, py::handle x, py::handle out,
                            py::handle norm, py::handle residual, py::handle rows) {
    std::vector<Layer> layers;
    for (const auto& part : parts) layers.push_back(layer_from(part));
    const LinearTensors tensors = {tensor_from(x), tensor_from(out), norm_from(norm),
                                   optional_tensor(residual), optional_tensor(rows)};
    return Program{self, {bind_linear(self->kernels, std::move(layers), gate, tensors)}};
  });
  executor.def("experts", [](const ExecutorPointer& self, py::handle spec,
                             const std::vector<py::tuple>& experts, py::handle bias,
                             py::handle scales, py::handle x, py::handle logits, py::handle out,
                             py::handle norm) {
    std::vector<ExpertLayers> layers;
    for (const py::tuple& each : experts) {
      ExpertLayers& expert = layers.emplace_back();
      for (py::handle layer : each) expert.wide.push_back(layer_from(layer));
      require(!expert.wide.empty(), "An expert needs its layers.");
      expert.down = expert.wide.back();
      expert.wide.pop_back();
    }
    const ExpertsTensors tensors = {tensor_from(x),        tensor_from(logits),
                                    tensor_from(out),      norm_from(norm),
                                    optional_tensor(bias), optional_tensor(scales)};
    const auto activation =
        spec.attr("gelu").cast<bool>() ? Activation::gelu_tanh : Activation::silu;
    return Program{
        self,
        {bind_experts(self->kernels, routing_from(spec), activation, clamp_from(spec.attr("clamp")),
                      std::move(layers), spec.attr("before").cast<Index>(), tensors)}};
  });
  executor.def("store", [](const ExecutorPointer& self, py::handle spec, py::handle cache,
                           const py::dict& batch, py::handle qkv, py::handle rope,
                           py::handle query_norm, py::handle key_norm) {
    return Program{self,
                   {bind_store(self->kernels, attention_from(spec, cache), named_tensors(batch),
                               tensor_from(qkv), tensor_from(rope), norm_from(query_norm),
                               norm_from(key_norm))}};
  });
  executor.def("attend", [](const ExecutorPointer& self, py::handle spec, py::handle cache,
                            const py::dict& batch, py::handle queries, py::handle out) {
    return Program{self,
                   {bind_attend(self->kernels, attention_from(spec, cache), named_tensors(batch),
                                tensor_from(queries), tensor_from(out))}};
  });
  executor.def("sample", [](const ExecutorPointer& self, py::handle logits,
                            const py::dict& settings, const py::dict& results, Index vocabulary) {
    return Program{self,
                   {bind_sample(self->kernels, tensor_from(logits), named_tensors(settings),
                                named_tensors(results), vocabulary)}};
  });
  executor.def("bind", [](const ExecutorPointer& self, const std::string& name,
                          const py::dict& tensors, const std::map<std::string, float>& numbers) {
    require(named_ops().contains(name), "The native kernels have no op named ", name, ".");
    return Program{self, {named_ops().at(name)(self->kernels, {named_tensors(tensors), numbers})}};
  });
  executor.def("join", [](const ExecutorPointer& self, const std::vector<Program>& programs) {
    Program joined = {self, {}};
    for (const Program& program : programs) {
      require(program.executor == self, "Only one executor's commands can be joined.");
      joined.ops.insert(joined.ops.end(), program.ops.begin(), program.ops.end());
    }
    return joined;
  });
}

}  // namespace

PYBIND11_MODULE(_kernels, module) {
  const py::object base = py::module_::import("hexinfer.domain.errors").attr("HexinferError");
  py::register_local_exception<Refusal>(module, "Refusal", base);
  module.attr("LANES") = kLanes;
  module.attr("PANEL") = kPanel;
  module.def("usable_isas", [] {
    std::vector<std::string> names;
    for (const Kernels* kernels : usable_kernels()) names.emplace_back(kernels->name);
    return names;
  });
  module.def("bfloat16_variants", [] {
    std::map<std::string, std::string> names;
    for (const Kernels* kernels : usable_kernels())
      if (kernels->bfloat16_variant) names[kernels->name] = kernels->bfloat16_variant->name;
    return names;
  });
#ifdef __riscv
  module.def("riscv_vectors", [] {
    const VectorUnit unit = vector_unit(read_riscv());
    return std::pair(unit.bits, unit.draft);
  });
#endif

  py::enum_<Activation>(module, "Activation", py::module_local())
      .value("SILU", Activation::silu)
      .value("GELU_TANH", Activation::gelu_tanh);
  py::class_<Program>(module, "Program").def("run", &Program::run);
  py::class_<Executor, ExecutorPointer> executor(module, "Executor");
  executor.def(py::init([](const std::string& isa, int threads) {
    return std::make_shared<Executor>(kernels_named(isa), threads);
  }));
  define_ops(executor);
  define_int8_sums(executor);
}
