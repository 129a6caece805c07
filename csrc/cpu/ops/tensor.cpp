#include "ops/tensor.h"

#include <cmath>
#include <string>

namespace hexinfer {
namespace {

const char* name_of(Type type) {
  constexpr const char* names[] = {"float32",     "float16", "bfloat16", "float8_e4m3fn",
                                   "float8_e5m2", "int8",    "uint8",    "int32"};
  return names[int(type)];
}

template <typename Sizes>
std::string spelled(const Sizes& sizes) {
  std::string text;
  for (const Index size : sizes) {
    if (!text.empty()) text += ", ";
    text += size == kAnySize ? "any" : std::to_string(size);
  }
  return text;
}

}  // namespace

Index size_of(Type type) {
  if (type == Type::f32 || type == Type::i32) return 4;
  return type == Type::f16 || type == Type::bf16 ? 2 : 1;
}

void Tensor::expect(const char* name, std::initializer_list<Index> sizes,
                    std::initializer_list<Type> types) const {
  const auto fits = [](Index wanted, Index size) { return wanted == kAnySize || wanted == size; };
  if (!std::equal(sizes.begin(), sizes.end(), shape.begin(), shape.end(), fits))
    refuse(name, " must have shape [", spelled(sizes), "], not [", spelled(shape), "].");
  require(std::find(types.begin(), types.end(), type) != types.end(), name, " cannot be ",
          name_of(type), " here; use ", name_of(*types.begin()), ".");
  require(shape.back() < 2 || strides.back() == 1, name,
          " must be dense along its last dimension; copy it first.");
}

void require_apart(const Matrix<float>& a, const Matrix<float>& b) {
  const bool a_first = std::less<>{}(a.data, b.data);
  const Matrix<float>&low = a_first ? a : b, &high = a_first ? b : a;
  const auto address = [](const float* p) { return reinterpret_cast<std::uintptr_t>(p); };
  const Index distance = Index(address(high.data) - address(low.data)) / kFloat;
  if (low.rows == 0 || high.rows == 0 || distance >= (low.rows - 1) * low.stride + low.columns)
    return;
  const bool side_by_side = low.stride == high.stride && low.stride > 0 &&
                            distance % low.stride >= low.columns &&
                            distance % low.stride + high.columns <= low.stride;
  require(side_by_side, a.name, " and ", b.name, " must not overlap.");
}

Matrix<float> checked_operand(const char* name, const Tensor& operand, const Matrix<float>& out) {
  Matrix<float> checked(name, operand, out.columns);
  if (checked.data != out.data || checked.stride != out.stride) require_apart(checked, out);
  return checked;
}

float checked_softcap(std::optional<float> cap) {
  require(!cap || (*cap > 0 && std::isfinite(*cap)), "A softcap must be positive and finite.");
  return cap.value_or(0);
}

Matrix<float> as_words(const char* name, Tensor sums) {
  sums.expect(name, {kAnySize, kAnySize}, {Type::i32});
  sums.type = Type::f32;
  return {name, sums};
}

}  // namespace hexinfer
