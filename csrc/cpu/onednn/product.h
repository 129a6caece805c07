// oneDNN's matrix product in place of our micro-kernels. It builds against any oneDNN 3.
#pragma once

#include <list>
#include <memory>
#include <mutex>
#include <oneapi/dnnl/dnnl.hpp>
#include <string>
#include <vector>

#include "ops/library_product.h"

namespace hexinfer {

// What one engine's products share. Each product keeps it alive.
class OneDnnSession {
 public:
  static constexpr std::size_t kMostPrimitives = 128;

  explicit OneDnnSession(int threads);

  // `weights` is a dense [outputs, inputs] of int8 or float32. It is copied, in oneDNN's format.
  dnnl::memory pack(const void* weights, std::int64_t outputs, std::int64_t inputs, bool int8);
  void multiply(const dnnl::memory& weights, const void* values, std::int64_t rows, void* sums);

  std::size_t cached_primitives();
  bool saturates() const { return saturates_; }

 private:
  struct Primitive {
    std::int64_t rows;
    dnnl::memory::desc weights;
    dnnl::matmul matmul;
  };

  dnnl::matmul::primitive_desc describe(const dnnl::memory::desc& weights, std::int64_t rows) const;
  const dnnl::matmul& primitive(const dnnl::memory::desc& weights, std::int64_t rows);
  void execute(const dnnl::memory& weights, const void* values, std::int64_t rows, void* sums);
  void execute_in_halves(const dnnl::memory& weights, const std::uint8_t* values, std::int64_t rows,
                         std::int32_t* sums);
  bool probe_saturation();

  const int threads_;
  dnnl::engine engine_{dnnl::engine::kind::cpu, 0};
  dnnl::stream stream_{engine_};
  std::mutex mutex_;
  std::list<Primitive> primitives_;  // the most recently used first
  std::vector<std::uint8_t> halves_;
  std::vector<std::int32_t> half_sums_;
  bool saturates_ = false;
};

struct OneDnnProduct : LibraryProduct {
  OneDnnProduct(std::shared_ptr<OneDnnSession> owner, const void* values, std::int64_t rows,
                std::int64_t columns, bool is_int8);

  std::shared_ptr<OneDnnSession> session;
  dnnl::memory weights;
  mutable std::string error;
};

}  // namespace hexinfer
