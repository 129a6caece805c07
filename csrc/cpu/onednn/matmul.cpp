#include "onednn/matmul.h"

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
constexpr std::int64_t kExactInputs = (1 << 24) / (128 * 128);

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

const char* multiply_with_onednn(const LibraryMatmul* base, const void* values, std::int64_t rows,
                                 void* sums) {
  const auto* matmul = static_cast<const OneDnnMatmul*>(base);
  try {
    matmul->session->multiply(matmul->weights, values, rows, matmul->inputs, sums);
    return nullptr;
  } catch (const std::exception& failure) {
    matmul->error = failure.what();
    return matmul->error.c_str();
  }
}

}  // namespace

OneDnnSession::OneDnnSession(int threads) : threads_(threads) { inexact_ = probe_inexactness(); }

WeightSlices OneDnnSession::pack(const void* weights, std::int64_t outputs, std::int64_t inputs,
                                 bool int8) {
  const std::lock_guard lock(mutex_);
  const ThreadCount threads(threads_);
  const DataType type = int8 ? DataType::s8 : DataType::f32;
  const std::int64_t step = int8 && inexact_ ? kExactInputs : inputs;
  WeightSlices slices;
  for (std::int64_t first = 0; first < inputs; first += step) {
    const memory::dims shape = {std::min(step, inputs - first), outputs};
    memory plain({shape, type, memory::dims{1, inputs}}, engine_,
                 static_cast<std::int8_t*>(const_cast<void*>(weights)) + first);
    memory& packed = slices.emplace_back(
        describe({shape, type, memory::format_tag::any}, kTypicalRows).weights_desc(), engine_);
    dnnl::reorder(plain, packed).execute(stream_, plain, packed);
    stream_.wait();
  }
  return slices;
}

void OneDnnSession::multiply(const WeightSlices& weights, const void* values, std::int64_t rows,
                             std::int64_t inputs, void* sums) {
  const std::lock_guard lock(mutex_);
  const ThreadCount threads(threads_);
  const memory::desc format = weights.front().get_desc();
  if (!inexact_ || !is_int8(format)) return execute(weights.front(), values, rows, sums);
  auto* totals = static_cast<std::int32_t*>(sums);
  std::fill_n(totals, rows * format.get_dims()[1], 0);
  for (std::size_t i = 0; i < weights.size(); ++i)
    add_in_halves(weights[i], static_cast<const std::uint8_t*>(values) + i * kExactInputs, inputs,
                  rows, totals);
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

void OneDnnSession::add_in_halves(const memory& slice, const std::uint8_t* values,
                                  std::int64_t stride, std::int64_t rows, std::int32_t* sums) {
  const memory::dims shape = slice.get_desc().get_dims();
  const std::int64_t inputs = shape[0], count = rows * shape[1];
  halves_.resize(std::size_t(2 * rows * inputs));
  half_sums_.resize(std::size_t(2 * count));
  for (std::int64_t row = 0; row < rows; ++row, values += stride) {
    std::uint8_t *low = halves_.data() + row * inputs, *high = low + rows * inputs;
    for (std::int64_t k = 0; k < inputs; ++k) {
      low[k] = values[k] / 2;
      high[k] = std::uint8_t(values[k] - values[k] / 2);
    }
  }
  execute(slice, halves_.data(), 2 * rows, half_sums_.data());
  const std::int32_t* parts = half_sums_.data();
  for (std::int64_t i = 0; i < count; ++i) sums[i] += parts[i] + parts[count + i];
}

// Asking beats reasoning from the ISA: it holds for any version, processor and ONEDNN_MAX_CPU_ISA.
bool OneDnnSession::probe_inexactness() {
  constexpr std::int64_t inputs = kExactInputs, outputs = 32;
  std::vector<std::int8_t> weights(outputs * inputs, 127);
  weights.front() = 126;  // makes the first sum odd, and so no float32
  const std::vector<std::uint8_t> values(kTypicalRows * inputs, 255);
  const WeightSlices packed = pack(weights.data(), outputs, inputs, true);
  for (const std::int64_t rows : {std::int64_t{1}, kTypicalRows}) {
    std::vector<std::int32_t> sums(std::size_t(rows * outputs));
    multiply(packed, values.data(), rows, inputs, sums.data());
    if (sums.front() != (inputs * 127 - 1) * 255) return true;
  }
  return false;
}

OneDnnMatmul::OneDnnMatmul(std::shared_ptr<OneDnnSession> owner, const void* values,
                           std::int64_t rows, std::int64_t columns, bool is_int8)
    : LibraryMatmul{columns, rows, is_int8, multiply_with_onednn},
      session(std::move(owner)),
      weights(session->pack(values, rows, columns, is_int8)) {}

std::size_t OneDnnMatmul::bytes() const {
  std::size_t total = 0;
  for (const memory& slice : weights) total += slice.get_desc().get_size();
  return total;
}

}  // namespace hexinfer
