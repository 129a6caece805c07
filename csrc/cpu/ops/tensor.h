// A tensor as it crosses from Python, and the typed views that checking it gives.
#pragma once

#include <initializer_list>
#include <memory>
#include <optional>
#include <vector>

#include "runtime/op.h"
#include "runtime/refusal.h"

namespace hexinfer {

constexpr Index kAnySize = -1;

Index size_of(Type type);

struct Tensor {
  std::byte* data = nullptr;
  Type type = Type::f32;
  std::vector<Index> shape, strides;
  std::shared_ptr<void> owner;

  // Also requires a dense last dimension.
  void expect(const char* name, std::initializer_list<Index> sizes,
              std::initializer_list<Type> types) const;
  Index byte_stride(std::size_t dimension) const { return strides[dimension] * size_of(type); }
};

template <typename T>
constexpr Type kTypeOf = std::is_same_v<T, float> ? Type::f32 : Type::i32;

template <typename T>
struct Vector {
  const char* name;
  T* data = nullptr;
  Index size = 0;
  std::shared_ptr<void> owner;

  Vector(const char* label, const Tensor& tensor, Index wanted = kAnySize)
      : name(label), owner(tensor.owner) {
    tensor.expect(name, {wanted}, {kTypeOf<T>});
    data = reinterpret_cast<T*>(tensor.data);
    size = tensor.shape[0];
  }

  T& operator[](Index i) const { return data[i]; }
  void must_hold(Index rows) const {
    require(rows <= size, "The step has ", rows, " rows, and ", name, " has ", size, ".");
  }
  // The entry, which must lie from `low` up to `end`.
  Index index(Index i, Index end, Index low = 0) const {
    const Index value = data[i];
    require(value >= low && value < end, name, "[", i, "] is ", value, ", outside ", low, " to ",
            end - 1, ".");
    return value;
  }
};

template <typename T>
struct Matrix {
  const char* name;
  T* data = nullptr;
  Index rows = 0, columns = 0, stride = 0;
  std::shared_ptr<void> owner;

  Matrix(const char* label, const Tensor& tensor, Index wanted_columns = kAnySize,
         Index wanted_rows = kAnySize)
      : name(label), owner(tensor.owner) {
    tensor.expect(name, {wanted_rows, wanted_columns}, {kTypeOf<T>});
    data = reinterpret_cast<T*>(tensor.data);
    rows = tensor.shape[0], columns = tensor.shape[1], stride = tensor.strides[0];
    require(rows < 2 || stride >= columns, "The rows of ", name, " overlap; copy it first.");
  }

  T* operator[](Index row) const { return data + row * stride; }
  void must_hold(Index count) const {
    require(count <= rows, "The step has ", count, " rows, and ", name, " has ", rows, ".");
  }
};

// Different columns of one buffer count as apart.
void require_apart(const Matrix<float>& a, const Matrix<float>& b);

// It may be `out` itself, and must not overlap it otherwise.
Matrix<float> checked_operand(const char* name, const Tensor& operand, const Matrix<float>& out);

// An int32 matrix, for code that only needs to know where its elements lie.
Matrix<float> as_words(const char* name, Tensor sums);

// 0 stands for none.
float checked_softcap(std::optional<float> cap);

struct NormTensor {
  Tensor weight;
  float eps;
};

struct CheckedNorm : Norm {
  std::shared_ptr<void> owner;

  CheckedNorm(const char* name, const std::optional<NormTensor>& norm, Index width)
      : Norm{nullptr, 0} {
    if (!norm) return;
    weight = Vector<float>(name, norm->weight, width).data;
    eps = norm->eps;
    owner = norm->weight.owner;
  }
};

}  // namespace hexinfer
