#include "commands.h"

namespace hexinfer::xpu {
namespace {

int counted(const char* name, Index count, Index least = 0, Index most = kMaxCount) {
  require(least <= count && count <= most, name, " must be from ", least, " to ", most, ", not ",
          count, ".");
  return int(count);
}

int rows_of_step(Index rows, int capacity) {
  require(0 <= rows && rows <= capacity, "The step has ", rows, " rows, and a bound tensor has ",
          capacity, ".");
  return int(rows);
}

Elements elements_of(const Tensor& tensor, Heads heads) {
  static const std::map<Type, Format> formats = {{Type::f16, Format::f16},
                                                 {Type::bf16, Format::bf16},
                                                 {Type::e4m3, Format::e4m3},
                                                 {Type::e5m2, Format::e5m2}};
  const auto whole = [](Index elements) { return elements % kWide == 0; };
  const bool wide = whole(heads.size) &&
                    whole(reinterpret_cast<std::intptr_t>(tensor.data) / size_of(tensor.type)) &&
                    std::all_of(tensor.strides.begin(), tensor.strides.end() - 1, whole);
  return {tensor.data, formats.at(tensor.type), wide};
}

Activations activations_of(const char* name, const Tensor& tensor, Heads heads, Index count) {
  const Index width = count * heads.size;
  tensor.expect(name, {kAnySize, width}, {Type::f16, Type::bf16});
  require(tensor.shape[0] < 2 || tensor.strides[0] >= width, "The rows of ", name,
          " overlap; copy it first.");
  counted("Tokens times heads", tensor.shape[0] * count, 0, kMaxRows);
  return {elements_of(tensor, heads), tensor.strides[0]};
}

Plane plane_of(const char* name, const Tensor& tensor, const Layer& layer, float scale) {
  const auto &shape = layer.keys.shape, &strides = tensor.strides;
  tensor.expect(name, {shape.at(0), shape.at(1), layer.heads.kv_count, layer.heads.size},
                {Type::f16, Type::bf16, Type::e4m3, Type::e5m2});
  counted("The span of a cache block", shape[1] * strides[1] + shape[2] * strides[2]);
  return {elements_of(tensor, layer.heads), strides[0], int(strides[1]), int(strides[2]), scale};
}

Cache cache_of(const Layer& layer) {
  require(layer.keys.shape.size() == 4, "The key plane must have 4 dimensions.");
  return {plane_of("The key plane", layer.keys, layer, layer.key_scale),
          plane_of("The value plane", layer.values, layer, layer.value_scale),
          counted("The number of blocks", layer.keys.shape[0], 1),
          counted("The block size", layer.keys.shape[1], 1)};
}

Vector<int> entries(const Layer& layer, const char* name) { return {name, layer.batch.at(name)}; }

HeadNorm norm_of(const char* name, const std::optional<NormTensor>& norm, Heads heads) {
  const CheckedNorm checked(name, norm, heads.size);
  return {checked.weight, checked.eps};
}

}  // namespace

Heads checked_heads(Index count, Index kv_count, Index size) {
  const Heads heads = {counted("The number of heads", count, 1, 1 << 16),
                       counted("The number of KV heads", kv_count, 1, count),
                       counted("The head size", size, 2, kMaxHeadSize)};
  require(count % kv_count == 0 && size % 2 == 0,
          "KV heads must divide the heads, and the head size be even.");
  return heads;
}

StoreCommand::StoreCommand(const Layer& layer, const Tensor& qkv, const Tensor& rope,
                           const std::optional<NormTensor>& query_norm,
                           const std::optional<NormTensor>& key_norm) {
  const Heads heads = layer.heads;
  const Vector<int> positions = entries(layer, "positions"), slots = entries(layer, "slots");
  rope.expect("rope", {kAnySize, heads.size}, {Type::f32});
  job_ = {
      .qkv = activations_of("qkv", qkv, heads, heads.count + 2 * heads.kv_count),
      .heads = heads,
      .cache = cache_of(layer),
      .positions = positions.data,
      .slots = slots.data,
      .rope = reinterpret_cast<const float*>(rope.data),
      .rope_stride = rope.strides[0],
      .rope_rows = counted("The rows of rope", rope.shape[0]),
      .query_norm = norm_of("query_norm", query_norm, heads),
      .key_norm = norm_of("key_norm", key_norm, heads),
      .tokens = int(std::min({qkv.shape[0], positions.size, slots.size})),
  };
}

void StoreCommand::run(void* queue, Index tokens) const {
  StoreJob job = job_;
  job.tokens = rows_of_step(tokens, job_.tokens);
  launch(queue, job);
}

AttendCommand::AttendCommand(const Layer& layer, const Tensor& queries, const Tensor& out,
                             const Tensor& scratch, float scale, std::optional<Index> window,
                             int processors) {
  const Heads heads = layer.heads;
  const Cache cache = cache_of(layer);
  const Vector<int> starts = entries(layer, "query_starts"),
                    counts = entries(layer, "query_counts");
  const Vector<int> lengths = entries(layer, "lengths");
  const Matrix<int> tables("block_tables", layer.batch.at("block_tables"));
  const Vector<float> floats("scratch", scratch);
  job_ = {
      .queries = activations_of("queries", queries, heads, heads.count),
      .out = activations_of("out", out, heads, heads.count),
      .heads = heads,
      .cache = cache,
      .starts = starts.data,
      .counts = counts.data,
      .lengths = lengths.data,
      .tables = tables.data,
      .table_stride = tables.stride,
      .longest = counted("The tokens of a block table", tables.columns * cache.block_size),
      .window = counted("The window", std::min<Index>(window.value_or(kMaxCount), kMaxCount), 1),
      .scale = scale,
      .scratch = floats.data,
      .processors = counted("The number of processors", processors, 1),
      .tokens = int(std::min(queries.shape[0], out.shape[0])),
      .sequences =
          counted("The number of sequences",
                  std::min({starts.size, counts.size, lengths.size, tables.rows}), 0, kMaxRows),
  };
  const Index needed = scratch_floats(heads, job_.sequences, processors);
  require(floats.size >= needed, "scratch must hold ", needed, " floats, not ", floats.size, ".");
}

void AttendCommand::run(void* queue, Index tokens, Index sequences) const {
  AttendJob job = job_;
  job.tokens = rows_of_step(tokens, job_.tokens);
  job.sequences = rows_of_step(sequences, job_.sequences);
  launch(queue, job);
}

}  // namespace hexinfer::xpu
