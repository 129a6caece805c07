// Usage: emulated_matmul hexinfer|onednn|ggml|ggml-plain w8a8|q8_0|q4_0|q4_k|q6_k ROWS INPUTS
// OUTPUTS One layer on one thread, from float inputs to float outputs, so that every side pays for
// its quantising and scaling. Weights are packed beforehand. Calls of getppid mark the measured
// run.
#include <ggml-alloc.h>
#include <ggml-cpu.h>
#include <unistd.h>

#include <algorithm>
#include <cmath>
#include <cstdio>
#include <random>

#include "ops/ops.h"
#include "runtime/dispatch.h"
#include "runtime/executor.h"
#ifdef __riscv
#include "onednn/matmul.h"
#endif

using namespace hexinfer;

namespace {

// Each side's name for the same weights.
struct Format {
  ggml_type ggml;
  std::optional<GroupFormat> groups;
};

const std::map<std::string, Format> kFormats = {
    {"w8a8", {GGML_TYPE_Q8_0, {}}},
    {"q8_0", {GGML_TYPE_Q8_0, {{8, 128, {}, false, 32, 32, "float16", {}, {}}}}},
    {"q4_0", {GGML_TYPE_Q4_0, {{4, 8, {}, false, 32, 32, "float16", {}, {}}}}},
    {"q4_k", {GGML_TYPE_Q4_K, {{4, 0, {}, false, 32, 256, "float16", "int8", "minimums"}}}},
    {"q6_k", {GGML_TYPE_Q6_K, {{6, 32, {}, false, 16, 256, "float16", "int8", {}}}}},
};

template <typename T>
std::vector<T> draw(Index count, unsigned least, unsigned end) {
  static std::minstd_rand random;
  std::vector<T> values(static_cast<std::size_t>(count));
  for (T& value : values) value = T(least + random() % (end - least));
  return values;
}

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

void run_layer(Problem& p, const Kernels& kernels, Executor& executor, const Layer& layer) {
  const LinearTensors tensors = {
      view(p.x, Type::f32, p.inputs), view(p.out, Type::f32, p.outputs), {}, {}, {}};
  const auto linear = bind_linear(kernels, {layer}, std::nullopt, tensors);
  p.measure([&] { executor.run({&linear, 1}, {p.rows, 1, 0}, nullptr); });
}

// As --quantization w8a8 runs it, with the Hadamard rotation that ggml does not pay for.
void run_int8(Problem& p, const Kernels& kernels, bool onednn) {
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
#ifdef __riscv
  if (onednn) {
    layer.panels.reset();
    layer.matmul = std::make_shared<OneDnnMatmul>(std::make_shared<OneDnnSession>(1), panels.data(),
                                                  p.outputs, p.inputs, true);
  }
#endif
  run_layer(p, kernels, executor, layer);
}

// On random codes and scales, which replace the problem's weights.
void run_grouped(Problem& p, const Kernels& kernels, const GroupFormat& format) {
  const Index count = p.outputs * p.inputs;
  auto codes = draw<std::uint8_t>(count, 0, 1 << format.bits);
  auto scales = draw<ggml_fp16_t>(count / format.block, 0x3000, 0x3400),
       minimums = draw<ggml_fp16_t>(count / format.block, 0x3c00, 0x4000);
  auto subscales = draw<std::uint8_t>(count / format.group, 0, 64),
       subminimums = draw<std::uint8_t>(count / format.group, 0, 64);
  for (Index i = 0; i < count; ++i) {
    const Index block = i / format.block, group = i / format.group;
    p.weights[i] = ggml_fp16_to_fp32(scales[block]) * (codes[i] - format.zero);
    if (format.subscales) p.weights[i] *= subscales[group];
    if (format.offsets) p.weights[i] -= ggml_fp16_to_fp32(minimums[block]) * subminimums[group];
  }

  Executor executor(kernels, 1);
  Layer layer = {};
  layer.outputs = p.outputs, layer.inputs = p.inputs;
  layer.groups = std::make_shared<GroupLayout>(checked_layout(format, p.inputs));
  std::vector<std::uint8_t> panels(layer.panel_count() * layer.groups->panel_bytes);
  layer.panels = view(panels, Type::u8, layer.groups->panel_bytes);
  const NamedTensors tensors = {
      {"codes", view(codes, Type::u8, p.inputs)},
      {"scales", view(scales, Type::f16, p.inputs / format.block)},
      {"minimums", view(minimums, Type::f16, p.inputs / format.block)},
      {"subscales", view(subscales, Type::u8, p.inputs / format.group)},
      {"subminimums", view(subminimums, Type::u8, p.inputs / format.group)}};
  const auto pack = bind_pack_groups(kernels, tensors, layer);
  executor.run({&pack, 1}, {}, nullptr);
  run_layer(p, kernels, executor, layer);
}

// With `repack` they are as llama.cpp has them: repacked, if ggml does that for their type here.
ggml_tensor* ggml_weights(const Problem& p, ggml_type type, bool repack) {
  const auto in_buffer = [&](ggml_backend_buffer_type_t buffer) {
    ggml_context* context = ggml_init({ggml_tensor_overhead(), nullptr, true});
    ggml_tensor* weights = ggml_new_tensor_2d(context, type, p.inputs, p.outputs);
    ggml_backend_alloc_ctx_tensors_from_buft(context, buffer);
    return weights;
  };
  const auto extra_buffers =
      reinterpret_cast<ggml_backend_dev_get_extra_bufts_t>(ggml_backend_reg_get_proc_address(
          ggml_backend_cpu_reg(), "ggml_backend_dev_get_extra_bufts"));
  for (auto* buffer = extra_buffers(nullptr); repack && *buffer; ++buffer)
    if (ggml_tensor* weights = in_buffer(*buffer); weights->extra) return weights;
  return in_buffer(ggml_backend_cpu_buffer_type());
}

// On random blocks, which replace the problem's weights. Bytes below 64 make finite scales.
void run_ggml(Problem& p, ggml_type type, bool repack) {
  ggml_cpu_init();
  require(ggml_cpu_has_riscv_v() || ggml_cpu_has_neon(), "This ggml has no vector kernels.");
  const std::size_t bytes = 4 * (p.x.size() + p.out.size()) + (16 << 20);
  ggml_context* context = ggml_init({bytes, nullptr, false});
  ggml_tensor* weights = ggml_weights(p, type, repack);
  const auto blocks = draw<std::uint8_t>(Index(ggml_nbytes(weights)), 0, 64);
  ggml_backend_tensor_set(weights, blocks.data(), 0, blocks.size());
  ggml_get_type_traits(type)->to_float(blocks.data(), p.weights.data(), p.outputs * p.inputs);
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
  require(count == 6, "Usage: emulated_matmul SIDE FORMAT ROWS INPUTS OUTPUTS");
  require(usable_kernels().size() > 1, "There are no vector kernels for this processor.");
  const Kernels& kernels = *usable_kernels().front();
  const std::string side = arguments[1];
  const Format& format = kFormats.at(arguments[2]);
  Problem problem = {std::stol(arguments[3]), std::stol(arguments[4]), std::stol(arguments[5])};
  if (side.starts_with("ggml"))
    run_ggml(problem, format.ggml, side == "ggml");
  else if (format.groups)
    run_grouped(problem, kernels, *format.groups);
  else
    run_int8(problem, kernels, side == "onednn");
  require(problem.relative_error() < 0.02, side, " computed a wrong matmul.");
}
