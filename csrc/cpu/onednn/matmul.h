// oneDNN's matrix product in place of our micro-kernels. It builds against any oneDNN 3.
//
// Without VNNI its int8 product is inexact in two ways: it adds pairs of products in 16 bits, which
// saturates, and it passes the sums through float32. So there each input is run as two halves of at
// most 128, over slices of 1,024 inputs, whose sums float32 holds. The weights stay a byte each.
#pragma once

#include <list>
#include <memory>
#include <mutex>
#include <oneapi/dnnl/dnnl.hpp>
#include <string>
#include <vector>

#include "ops/library_matmul.h"

namespace hexinfer {

// Weights in oneDNN's own format, cut along the inputs where exactness needs it.
using WeightSlices = std::vector<dnnl::memory>;

// What one engine's products share. Each product keeps it alive.
class OneDnnSession {
 public:
  static constexpr std::size_t kMostPrimitives = 128;

  explicit OneDnnSession(int threads);

  // `weights` is a dense [outputs, inputs] of int8 or float32. It is copied.
  WeightSlices pack(const void* weights, std::int64_t outputs, std::int64_t inputs, bool int8);
  void multiply(const WeightSlices& weights, const void* values, std::int64_t rows,
                std::int64_t inputs, void* sums);

  std::size_t cached_primitives();
  bool inexact() const { return inexact_; }

 private:
  struct Primitive {
    std::int64_t rows;
    dnnl::memory::desc weights;
    dnnl::matmul matmul;
  };

  dnnl::matmul::primitive_desc describe(const dnnl::memory::desc& weights, std::int64_t rows) const;
  const dnnl::matmul& primitive(const dnnl::memory::desc& weights, std::int64_t rows);
  void execute(const dnnl::memory& weights, const void* values, std::int64_t rows, void* sums);
  void add_in_halves(const dnnl::memory& slice, const std::uint8_t* values, std::int64_t stride,
                     std::int64_t rows, std::int32_t* sums);
  bool probe_inexactness();

  const int threads_;
  dnnl::engine engine_{dnnl::engine::kind::cpu, 0};
  dnnl::stream stream_{engine_};
  std::mutex mutex_;
  std::list<Primitive> primitives_;  // the most recently used first
  std::vector<std::uint8_t> halves_;
  std::vector<std::int32_t> half_sums_;
  bool inexact_ = false;
};

struct OneDnnMatmul : LibraryMatmul {
  OneDnnMatmul(std::shared_ptr<OneDnnSession> owner, const void* values, std::int64_t rows,
               std::int64_t columns, bool is_int8);

  std::size_t bytes() const;

  std::shared_ptr<OneDnnSession> session;
  WeightSlices weights;
  mutable std::string error;
};

}  // namespace hexinfer
