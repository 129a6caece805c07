// The Python module. Tensors cross as address, shape and stride, so it does not link libtorch, and
// a queue as its address. Python keeps the tensors alive, and checks their device.
#include <pybind11/pybind11.h>
#include <pybind11/stl.h>

#include "commands.h"

namespace py = pybind11;
using namespace hexinfer;
using namespace hexinfer::xpu;

namespace {

using Sizes = std::vector<Index>;
using Norms = const std::optional<NormTensor>&;

// `extent` is the number of bytes from `address` to the end of its storage.
Tensor make_tensor(std::uintptr_t address, Index extent, Type type, Sizes shape, Sizes strides) {
  require(shape.size() == strides.size(), "A tensor needs a stride for each dimension.");
  require(address % std::uintptr_t(size_of(type)) == 0,
          "A tensor is not aligned for its dtype; copy it first.");
  Index span = 1;
  for (std::size_t i = 0; i < shape.size(); ++i) {
    require(shape[i] >= 0 && strides[i] >= 0, "A tensor has a negative size or stride.");
    span += (shape[i] - 1) * strides[i];
  }
  require(std::count(shape.begin(), shape.end(), 0) > 0 || span * size_of(type) <= extent,
          "A tensor reaches past its storage.");
  return {reinterpret_cast<std::byte*>(address), type, shape, strides, nullptr};
}

void* queue_at(std::uintptr_t address) {
  require(address != 0, "The SYCL queue is null.");
  return reinterpret_cast<void*>(address);
}

}  // namespace

PYBIND11_MODULE(_sycl, module) {
  const py::object base = py::module_::import("hexinfer.domain.errors").attr("HexinferError");
  py::register_local_exception<Refusal>(module, "Refusal", base);
  // Local, because the CPU's module has types of the same names.
  const py::module_local local;
  using Unlocked = py::call_guard<py::gil_scoped_release>;

  py::enum_<Type>(module, "Type", local)
      .value("float32", Type::f32)
      .value("float16", Type::f16)
      .value("bfloat16", Type::bf16)
      .value("float8_e4m3fn", Type::e4m3)
      .value("float8_e5m2", Type::e5m2)
      .value("int32", Type::i32);
  py::class_<Tensor>(module, "Tensor", local).def(py::init(&make_tensor));
  py::class_<NormTensor>(module, "Norm", local).def(py::init<Tensor, float>());
  py::class_<Heads>(module, "Heads", local)
      .def(py::init(&checked_heads))
      .def("scratch_floats", &scratch_floats);
  py::class_<Layer>(module, "Layer", local)
      .def(py::init<Heads, Tensor, Tensor, float, float, std::map<std::string, Tensor>>());

  py::class_<StoreCommand>(module, "Store", local)
      .def(py::init<const Layer&, const Tensor&, const Tensor&, Norms, Norms>())
      .def(
          "run",
          [](const StoreCommand& self, std::uintptr_t queue, Index tokens) {
            self.run(queue_at(queue), tokens);
          },
          Unlocked());
  py::class_<AttendCommand>(module, "Attend", local)
      .def(py::init<const Layer&, const Tensor&, const Tensor&, const Tensor&, float,
                    std::optional<Index>, int>())
      .def(
          "run",
          [](const AttendCommand& self, std::uintptr_t queue, Index tokens, Index sequences) {
            self.run(queue_at(queue), tokens, sequences);
          },
          Unlocked());
}
