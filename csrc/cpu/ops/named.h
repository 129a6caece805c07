// Ops that take only tensors and numbers. Each file in ops/named registers one under its name in
// the table of ops, and Python binds it by that name.
#pragma once

#include "ops/ops.h"

namespace hexinfer {

struct Arguments {
  NamedTensors tensors;
  std::map<std::string, float> numbers;

  const Tensor& tensor(const char* name) const { return named(tensors, name); }
  std::optional<float> number(const char* name) const {
    return numbers.contains(name) ? std::optional(numbers.at(name)) : std::nullopt;
  }
  Index count(const char* name) const {
    const float value = number(name).value_or(0);
    require(value >= 1 && value <= 0x1p24f, name, " must be a positive count.");
    return Index(value);
  }
  // An optional input that may be `out`.
  std::optional<Matrix<float>> operand(const char* name, const Matrix<float>& out) const {
    if (!tensors.contains(name)) return std::nullopt;
    return checked_operand(name, tensor(name), out);
  }
};

using Binder = std::shared_ptr<Op> (*)(const Kernels&, const Arguments&);

// Filled as the module loads, and never changed after.
inline std::map<std::string, Binder>& named_ops() {
  static std::map<std::string, Binder> table;
  return table;
}

template <typename T>
bool register_op(const char* name) {
  const Binder bind = [](const Kernels& isa, const Arguments& arguments) -> std::shared_ptr<Op> {
    return std::make_shared<T>(isa, arguments);
  };
  return named_ops().emplace(name, bind).second;
}

}  // namespace hexinfer
