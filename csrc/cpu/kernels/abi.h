// What the baseline code and each ISA's kernels agree on. Plain data only: an inline function here
// would be compiled once for each ISA, and the linker could keep a copy that this CPU cannot run.
#pragma once

#include <cstddef>
#include <cstdint>

namespace hexinfer {

using Index = std::int64_t;

enum class Type { f32, f16, bf16, e4m3, e5m2, i8, u8, i32 };

constexpr Index kLanes = 16;     // of FP32Vec16; a layer's inputs are padded to a multiple of this
constexpr Index kPanel = 32;     // output channels that are packed together
constexpr Index kSegment = 128;  // positions that share one softmax pass
constexpr Index kLargestPackedHead = 256;

struct GroupLayout;
struct GroupKernels;
struct EncoderKernels;
struct RecurrentKernels;
struct LoraKernels;

// A panel holds its channels' weights as [inputs / group][kPanel][group], in the order they are
// read. The group is the ISA's own for int8, 2 for bfloat16 that a matrix unit takes, and 1 for
// other floats. groups/abi.h has the rest.
struct Panels {
  std::byte* values;
  Index stride;  // bytes from one panel to the next
  Type type;
  float* scales;  // int8 only; like the next two, padded to whole panels
  std::int32_t* sums;
  const float* bias;  // or null
  const GroupLayout* groups = nullptr;
};

struct PackArgs {
  const std::byte* rows;  // [outputs, inputs]
  Index row_stride;
  Type row_type;
  Index outputs, inputs;
  Index rotation;  // the Hadamard block, for float rows that become int8
  bool plain;      // keep a panel as [kPanel][inputs], for a library to pack
  Panels panels;
  bool paired = false;  // bfloat16 in groups of 2
};

enum class RowFormat {
  floats,
  bfloats,       // rounded, with zeros to the end of the last cache line
  int8,          // as the ISA's micro-kernel wants it
  biased_bytes,  // plus 128, as libraries want it
  int8_chunks,   // these two are in groups/abi.h
  float_chunks,
};

struct InputScheme {
  RowFormat format;
  Index rotation;
  bool dynamic, symmetric;
  float scale;
  std::int32_t zero_point;
  // For chunks.
  const std::int32_t* order = nullptr;
  Index group = 0;
  float sum_factor = 0;
};

struct Norm {
  const float* weight;  // or null
  float eps;
};

// A stored value stands for scale * (value - offset).
struct RowScale {
  float scale;
  std::int32_t offset;
  std::int32_t terms = 0;  // for isa/avx2_pairs.h
};

// One layer's weights and its prepared input.
struct Factor {
  Panels panels;
  const std::byte* rows;
  Index row_stride;
  const RowScale* row_scales;
  const std::byte* products;  // the sums [rows, padded outputs], if a library has made them
  Index product_stride;
  // For grouped weights. Their product [this call's rows][kPanel] is made first, in `totals`.
  Index chunk_stride = 0;
  const float* totals = nullptr;
  const std::int32_t* terms = nullptr;  // of this call's panel, if it is multiplied in pairs
};

enum class Activation { silu, gelu_tanh };

// GELU in its tanh form is x * sigmoid(x * (kGeluLinear + kGeluCubic * x * x)), since
// (1 + tanh(z)) / 2 is the sigmoid of 2z.
constexpr float kGeluLinear = 1.59576912f, kGeluCubic = 0.0713548163f;

struct LinearArgs {
  Factor main, up;
  bool gated;
  Activation activation;
  Index padded_inputs, outputs;
  float* out;
  const float* residual;  // or null
  Index out_stride, residual_stride;
};

// ClampedGate of src/domain/model/experts.py.
struct ClampedGate {
  float limit, alpha;
};

struct Plane {
  std::byte* data;
  Index block, token, head;  // strides, in bytes
};

struct CacheSide {
  Plane values, scales;  // scales for int8, and TurboQuant's gain or range
  float scale;           // for fp8 only
  int bits;              // of a TurboQuant code, or 0 for elements of the layer's type
  Plane top_bits;        // of 3-bit codes
  float levels[kLanes];  // what each code stands for
};

struct Attention {
  Index heads, kv_heads, size;
  Index window;
  float scale;
  float softcap;  // or 0
  Type type;
  CacheSide key, value;
  Index blocks, block_size;
  const float* rotation;  // of keys that are codes, as panels of [size][kPanel]
  // With latent attention, `key` has this much of each head and `value` the rest. Otherwise 0.
  Index latent_size;
  const float* sinks;  // [heads], or null
};

struct StoreArgs {
  float* qkv;
  const float* angles;
  Index slot;
  Norm query_norm, key_norm;
};

// Consecutive tokens of one sequence, with the query heads of one KV head.
struct AttendTile {
  const float* queries;
  float* out;
  Index query_stride, out_stride;
  const std::int32_t* table;
  const std::int32_t* horizons;  // the last position that each token sees, or null for its own
  Index kv_head, first_position, tokens;
  Index horizon;  // the furthest of them
  Index first_segment, end_segment;
  float* partials;  // if set, one token's results go here, a record for each segment and head
  bool selected;    // `table` has a slot for each position, as an indexer chose them
};

// out[rows][outputs] = x[rows][inputs] x weights[inputs][outputs], or their transpose.
struct HeadMatmul {
  const std::byte* weights;
  Index weight_stride;  // in bytes
  Type type;
  bool transposed;
  Index rows, inputs, outputs;
  const float* x;
  float* out;
  Index x_stride, out_stride;
};

struct SampleArgs {
  const float* logits;
  Index width, vocabulary;
  float temperature, top_p, min_p, uniform;
  Index top_k, listed, target;
  const std::int32_t* mask;  // or null
  Index edits;
  const std::int32_t* edit_tokens;
  const float *edit_penalties, *edit_biases;
  std::int32_t *token, *rank, *top_tokens;
  float *logprob, *top_logprobs;
};

// Each takes one panel through some rows.
struct Matmuls {
  void (*linear)(const LinearArgs&, Index panel, Index first_row, Index end_row);
  // For `main` alone. With int8, `out` gets the bits of the int32 sums, less the input's offset.
  // With paired bfloat16 it gets the sums as [this call's rows][kPanel].
  void (*sums)(const LinearArgs&, Index panel, Index first_row, Index end_row);
};

// A faster way through our own int8 panels, for enough rows. It reads each row's last cache line
// to the end.
struct MatrixUnit {
  Index least_rows;
  Index tile_rows;
  Index block_bytes;  // of prepared rows, for one call
  Matmuls matmuls;
};

// `work` is private scratch space of the size noted.
struct Kernels {
  const char* name;
  Index tile_rows;
  Index int8_input_bytes;

  // work: 2 x padded inputs
  void (*pack)(const PackArgs&, Index panel, float* work);
  void (*read_channel)(const std::byte* values, Type, Index count, Index step, bool paired,
                       float* out);
  // work: padded inputs
  void (*prepare)(const float* x, Index inputs, const Norm&, const InputScheme&, float* work,
                  std::byte* out, RowScale*);
  Matmuls matmuls;
  const MatrixUnit* matrix_unit;  // or null
  const GroupKernels* groups;
  const EncoderKernels* encoder;
  const RecurrentKernels* recurrent;
  const LoraKernels* lora;

  // work: padded inputs
  void (*extremes)(const float* x, Index inputs, Index rotation, float* work, float* out);
  RowScale (*choose_scale)(const float* row, Index count, const InputScheme&);
  void (*finish_sums)(const std::int32_t* sums, float scale, const Panels&, Index outputs,
                      const float* residual, float* out);

  // `residual` may be null, and so may `softcap` be 0. work: count
  void (*rms_norm)(const float* x, Index count, const Norm&, const float* residual, float* work,
                   float* out);
  void (*scale)(const float* x, Index count, float factor, float softcap, const float* residual,
                float* out);
  void (*softmax)(const float* x, Index count, float* out);
  void (*sigmoid)(const float* x, Index count, float* out);
  void (*clamped_gate)(const float* gate, const float* up, Index count, ClampedGate, float* out);

  void (*store)(const Attention&, const StoreArgs&);
  Index (*attend_work)(const Attention&, Index tokens);
  Index (*partial_size)(const Attention&);
  // False if the table names a block that the cache does not have.
  bool (*attend)(const Attention&, const AttendTile&, float* work);
  void (*merge)(const Attention&, const AttendTile&, float* work);

  void (*write_latent)(const Attention&, Index slot, const float* row);
  // work: the padded weights, and kLanes rows of their longer side
  void (*head_matmul)(const HeadMatmul&, float* work);
  // As `attend`, with a score for each position in `out`. work: (kPanel + kLanes) x padded size
  bool (*score_positions)(const Attention&, const AttendTile&, const float* weights,
                          Index weight_stride, float* work);

  Index (*sample_work)(Index width);
  void (*sample)(const SampleArgs&, float* work);

  // For bfloat16 weights, in any number of rows. It rounds their inputs to bfloat16 and sums in an
  // order of its own, so a table that has one does not give the other tables' bits.
  const MatrixUnit* bfloat16_unit = nullptr;
  const Kernels* bfloat16_variant = nullptr;  // this table with such a unit, if the ISA has one
};

}  // namespace hexinfer
