#include "onednn/product.h"

#include <algorithm>

#ifdef _OPENMP
#include <omp.h>
#endif

namespace hexinfer {
namespace {

using dnnl::memory;
using DataType = memory::data_type;

// oneDNN picks a format for weights from the shape, and this height stands for all of them.
constexpr std::int64_t kTypicalRows = 64;

// oneDNN takes its thread count from the calling thread's OpenMP setting, which is torch's too.
class ThreadCount {
 public:
#ifdef _OPENMP
  explicit ThreadCount(int threads) : before_(omp_get_max_threads()) {
    omp_set_num_threads(threads);
  }
  ~ThreadCount() { omp_set_num_threads(before_); }

 private:
  int before_;
#else
  explicit ThreadCount(int) {}
#endif
};

bool is_int8(const memory::desc& weights) { return weights.get_data_type() == DataType::s8; }

memory::desc values_of(const memory::desc& weights, std::int64_t rows) {
  return {{rows, weights.get_dims()[0]},
          is_int8(weights) ? DataType::u8 : DataType::f32,
          memory::format_tag::ab};
}

memory::desc sums_of(const memory::desc& weights, std::int64_t rows) {
  return {{rows, weights.get_dims()[1]},
          is_int8(weights) ? DataType::s32 : DataType::f32,
          memory::format_tag::ab};
}

const char* multiply_with_onednn(const LibraryProduct* base, const void* values, std::int64_t rows,
                                 void* sums) {
  const auto* product = static_cast<const OneDnnProduct*>(base);
  try {
    product->session->multiply(product->weights, values, rows, sums);
    return nullptr;
  } catch (const std::exception& failure) {
    product->error = failure.what();
    return product->error.c_str();
  }
}

}  // namespace

OneDnnSession::OneDnnSession(int threads) : threads_(threads) { saturates_ = probe_saturation(); }

memory OneDnnSession::pack(const void* weights, std::int64_t outputs, std::int64_t inputs,
                           bool int8) {
  const std::lock_guard lock(mutex_);
  const ThreadCount threads(threads_);
  const DataType type = int8 ? DataType::s8 : DataType::f32;
  memory plain({{inputs, outputs}, type, memory::format_tag::ba}, engine_,
               const_cast<void*>(weights));
  memory packed(
      describe({{inputs, outputs}, type, memory::format_tag::any}, kTypicalRows).weights_desc(),
      engine_);
  dnnl::reorder(plain, packed).execute(stream_, plain, packed);
  stream_.wait();
  return packed;
}

void OneDnnSession::multiply(const memory& weights, const void* values, std::int64_t rows,
                             void* sums) {
  const std::lock_guard lock(mutex_);
  const ThreadCount threads(threads_);
  if (saturates_ && is_int8(weights.get_desc()))
    execute_in_halves(weights, static_cast<const std::uint8_t*>(values), rows,
                      static_cast<std::int32_t*>(sums));
  else
    execute(weights, values, rows, sums);
}

std::size_t OneDnnSession::cached_primitives() {
  const std::lock_guard lock(mutex_);
  return primitives_.size();
}

dnnl::matmul::primitive_desc OneDnnSession::describe(const memory::desc& weights,
                                                     std::int64_t rows) const {
  dnnl::primitive_attr attributes;
  attributes.set_fpmath_mode(dnnl::fpmath_mode::strict);
  return {engine_, values_of(weights, rows), weights, sums_of(weights, rows), attributes};
}

const dnnl::matmul& OneDnnSession::primitive(const memory::desc& weights, std::int64_t rows) {
  const auto found = std::find_if(
      primitives_.begin(), primitives_.end(),
      [&](const Primitive& each) { return each.rows == rows && each.weights == weights; });
  if (found != primitives_.end()) {
    primitives_.splice(primitives_.begin(), primitives_, found);
  } else {
    primitives_.push_front({rows, weights, dnnl::matmul(describe(weights, rows))});
    if (primitives_.size() > kMostPrimitives) primitives_.pop_back();
  }
  return primitives_.front().matmul;
}

void OneDnnSession::execute(const memory& weights, const void* values, std::int64_t rows,
                            void* sums) {
  const memory::desc format = weights.get_desc();
  primitive(format, rows)
      .execute(stream_,
               {{DNNL_ARG_SRC, memory(values_of(format, rows), engine_, const_cast<void*>(values))},
                {DNNL_ARG_WEIGHTS, weights},
                {DNNL_ARG_DST, memory(sums_of(format, rows), engine_, sums)}});
  stream_.wait();
}

// Without VNNI, oneDNN adds two products in 16 bits, which saturates. With inputs of at most 128 it
// cannot, so each row is run as two halves. Halving the inputs, and not the weights, keeps the
// weights at a byte each.
void OneDnnSession::execute_in_halves(const memory& weights, const std::uint8_t* values,
                                      std::int64_t rows, std::int32_t* sums) {
  const memory::dims shape = weights.get_desc().get_dims();
  const auto value_count = std::size_t(rows * shape[0]), sum_count = std::size_t(rows * shape[1]);
  halves_.resize(2 * value_count);
  half_sums_.resize(2 * sum_count);
  std::uint8_t* halves = halves_.data();
  for (std::size_t i = 0; i < value_count; ++i) {
    halves[i] = values[i] / 2;
    halves[value_count + i] = std::uint8_t(values[i] - values[i] / 2);
  }
  execute(weights, halves, 2 * rows, half_sums_.data());
  for (std::size_t i = 0; i < sum_count; ++i) sums[i] = half_sums_[i] + half_sums_[sum_count + i];
}

// Asking beats reasoning from the ISA: it holds for any version, processor and ONEDNN_MAX_CPU_ISA.
bool OneDnnSession::probe_saturation() {
  constexpr std::int64_t size = kTypicalRows;
  const std::vector<std::int8_t> weights(size * size, 127);
  const std::vector<std::uint8_t> values(size * size, 255);
  const memory packed = pack(weights.data(), size, size, true);
  for (const std::int64_t rows : {std::int64_t{1}, size}) {
    std::vector<std::int32_t> sums(std::size_t(rows * size));
    multiply(packed, values.data(), rows, sums.data());
    if (sums.front() != size * 127 * 255) return true;
  }
  return false;
}

OneDnnProduct::OneDnnProduct(std::shared_ptr<OneDnnSession> owner, const void* values,
                             std::int64_t rows, std::int64_t columns, bool is_int8)
    : LibraryProduct{columns, rows, is_int8, multiply_with_onednn},
      session(std::move(owner)),
      weights(session->pack(values, rows, columns, is_int8)) {}

}  // namespace hexinfer
