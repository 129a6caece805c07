// oneDNN as a Python module of its own, so that the kernels load where oneDNN does not.
#include <pybind11/pybind11.h>

#include "onednn/matmul.h"

namespace py = pybind11;
using namespace hexinfer;

namespace {

py::tuple pack(const std::shared_ptr<OneDnnSession>& session, const py::buffer& weights) {
  const py::buffer_info view = weights.request();
  const bool int8 = view.item_type_is_equivalent_to<std::int8_t>();
  if (view.ndim != 2 || view.size == 0 || !(int8 || view.item_type_is_equivalent_to<float>()) ||
      view.strides[1] != view.itemsize || view.strides[0] != view.shape[1] * view.itemsize)
    throw py::value_error("oneDNN takes a dense [outputs, inputs] of int8 or float32.");
  auto matmul =
      std::make_unique<OneDnnMatmul>(session, view.ptr, view.shape[0], view.shape[1], int8);
  const py::capsule capsule(
      static_cast<LibraryMatmul*>(matmul.get()), kMatmulCapsule, [](void* pointer) {
        delete static_cast<OneDnnMatmul*>(static_cast<LibraryMatmul*>(pointer));
      });
  return py::make_tuple(capsule, matmul.release()->bytes());
}

}  // namespace

PYBIND11_MODULE(_onednn, module) {
  module.attr("MOST_PRIMITIVES") = OneDnnSession::kMostPrimitives;
  py::class_<OneDnnSession, std::shared_ptr<OneDnnSession>>(module, "Session")
      .def(py::init<int>())
      .def("pack", &pack)
      .def_property_readonly("cached_primitives", &OneDnnSession::cached_primitives)
      .def_property_readonly("inexact", &OneDnnSession::inexact);
}
