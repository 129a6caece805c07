// Usage: riscv_matmul hexinfer|onednn|ggml ROWS INPUTS OUTPUTS
// One int8 layer on one thread, from float inputs to float outputs, so that every side pays for its
// quantising and scaling. Weights are packed beforehand. Calls of getppid mark the measured run.
#include <ggml-cpu.h>
#include <unistd.h>

#include <algorithm>
#include <cmath>
#include <cstdio>
#include <random>

#include "onednn/matmul.h"
#include "ops/ops.h"
#include "runtime/dispatch.h"
#include "runtime/executor.h"

using namespace hexinfer;

namespace {

struct Problem {
  Index rows, inputs, outputs;
  std::vector<float> x = noise(rows * inputs), weights = noise(outputs * inputs);
  std::vector<float> out = std::vector<float>(std::size_t(rows * outputs));

  static std::vector<float> noise(Index count) {
    std::minstd_rand random(static_cast<unsigned>(count));
    std::vector<float> values(static_cast<std::size_t>(count));
    for (float& value : values) value = float(int(random() % 2001) - 1000);
    return values;
  }

  // The first run pays for lazy binding and for set-up, which a long one would not notice.
  void measure(const std::function<void()>& run) const {
    if (rows * inputs * outputs < 100'000'000) run();
    getppid();
    run();
    getppid();
  }

  // Against float64, on a sample of the outputs.
  double relative_error() const {
    double errors = 0, squares = 0;
    for (Index i = 0; i < rows * outputs; i += 1 + rows * outputs / 499) {
      double sum = 0;
      for (Index k = 0; k < inputs; ++k)
        sum += double(x[i / outputs * inputs + k]) * weights[i % outputs * inputs + k];
      errors += (out[i] - sum) * (out[i] - sum);
      squares += sum * sum;
    }
    return std::sqrt(errors / squares);
  }
};

template <typename T>
Tensor view(std::vector<T>& values, Type type, Index columns = 0) {
  auto* data = reinterpret_cast<std::byte*>(values.data());
  const Index size = Index(values.size());
  if (!columns) return {data, type, {size}, {1}, nullptr};
  return {data, type, {size / columns, columns}, {columns, 1}, nullptr};
}

// As --quantization w8a8 runs it, with the Hadamard rotation that ggml does not pay for.
void run_hexinfer(Problem& p, bool onednn) {
  const Kernels& kernels = *usable_kernels().front();
  require(usable_kernels().size() > 1, "There are no RVV kernels for this processor.");
  Executor executor(kernels, 1);
  std::vector<std::int8_t> panels(p.weights.size());
  std::vector<float> scales(p.outputs);
  std::vector<std::int32_t> sums(p.outputs);
  Layer layer = {};
  layer.outputs = p.outputs, layer.inputs = p.inputs, layer.rotation = 64, layer.symmetric = true;
  layer.panels = view(panels, Type::i8, p.inputs * kPanel);
  layer.scales = view(scales, Type::f32), layer.sums = view(sums, Type::i32);
  const auto pack = bind_pack(kernels, view(p.weights, Type::f32, p.inputs), layer, onednn);
  executor.run({&pack, 1}, {}, nullptr);
  if (onednn) {
    layer.panels.reset();
    layer.matmul = std::make_shared<OneDnnMatmul>(std::make_shared<OneDnnSession>(1), panels.data(),
                                                  p.outputs, p.inputs, true);
  }
  const LinearTensors tensors = {
      view(p.x, Type::f32, p.inputs), view(p.out, Type::f32, p.outputs), {}, {}, {}};
  const auto linear = bind_linear(kernels, {layer}, std::nullopt, tensors);
  p.measure([&] { executor.run({&linear, 1}, {p.rows, 1, 0}, nullptr); });
}

void run_ggml(Problem& p) {
  ggml_cpu_init();
  require(ggml_cpu_has_riscv_v(), "This ggml was built without RVV.");
  const std::size_t bytes = 4 * (p.weights.size() + p.x.size() + p.out.size()) + (16 << 20);
  ggml_context* context = ggml_init({bytes, nullptr, false});
  ggml_tensor* weights = ggml_new_tensor_2d(context, GGML_TYPE_Q8_0, p.inputs, p.outputs);
  ggml_quantize_chunk(GGML_TYPE_Q8_0, p.weights.data(), weights->data, 0, p.outputs, p.inputs,
                      nullptr);
  ggml_tensor* x = ggml_new_tensor_2d(context, GGML_TYPE_F32, p.inputs, p.rows);
  std::ranges::copy(p.x, static_cast<float*>(x->data));
  ggml_tensor* out = ggml_mul_mat(context, weights, x);
  ggml_cgraph* graph = ggml_new_graph(context);
  ggml_build_forward_expand(graph, out);
  ggml_cplan plan = ggml_graph_plan(graph, 1, nullptr);
  std::vector<std::uint8_t> work(plan.work_size);
  plan.work_data = work.data();
  p.measure([&] { ggml_graph_compute(graph, &plan); });
  std::copy_n(static_cast<const float*>(out->data), p.out.size(), p.out.begin());
  ggml_free(context);
}

}  // namespace

int main(int count, char** arguments) {
  require(count == 5, "Usage: riscv_matmul hexinfer|onednn|ggml ROWS INPUTS OUTPUTS");
  const std::string side = arguments[1];
  Problem problem = {std::stol(arguments[2]), std::stol(arguments[3]), std::stol(arguments[4])};
  side == "ggml" ? run_ggml(problem) : run_hexinfer(problem, side == "onednn");
  require(problem.relative_error() < 0.02, side, " computed a wrong matmul.");
}
