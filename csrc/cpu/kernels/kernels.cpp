// Compiled once for each ISA, with its flags and its header. Only the table is visible outside.
#include "kernels/attention.h"
#include "kernels/int8_sums.h"
#include "kernels/linear.h"
#include "kernels/pack.h"
#include "kernels/rows.h"
#include "kernels/sample.h"
#ifdef HEXINFER_MATRIX_UNIT
#include "kernels/matrix_linear.h"
#endif

namespace hexinfer {

extern const GroupKernels HEXINFER_GROUPS_TABLE;
extern const EncoderKernels HEXINFER_ENCODER_TABLE;
extern const RecurrentKernels HEXINFER_RECURRENT_TABLE;
extern const LoraKernels HEXINFER_LORA_TABLE;

namespace {

constexpr Kernels kKernels = {
    .name = HEXINFER_ISA_NAME,
    .tile_rows = kTileRows,
    .int8_input_bytes = sizeof(Int8Input),
    .pack = pack,
    .read_channel = read_channel,
    .prepare = prepare,
    .matmuls = {linear, linear_sums},
#ifdef HEXINFER_MATRIX_UNIT
    .matrix_unit = &kMatrixUnit,
#else
    .matrix_unit = nullptr,
#endif
    .groups = &HEXINFER_GROUPS_TABLE,
    .encoder = &HEXINFER_ENCODER_TABLE,
    .recurrent = &HEXINFER_RECURRENT_TABLE,
    .lora = &HEXINFER_LORA_TABLE,
    .extremes = extremes,
    .choose_scale = choose_scale,
    .finish_sums = finish_sums,
    .rms_norm = rms_norm_and_add,
    .scale = scale,
    .softmax = softmax,
    .sigmoid = sigmoid,
    .clamped_gate = clamped_gate,
    .store = store_token,
    .attend_work = attend_work<WidenedSegment>,
    .partial_size = partial_size,
    .attend = attend,
    .merge = merge,
    .write_latent = write_latent,
    .head_matmul = head_matmul,
    .score_positions = score_positions,
    .sample_work = sample_work,
    .sample = sample,
};

#ifdef HEXINFER_MATRIX_UNIT
constexpr Kernels kBfloat16Variant = [] {
  Kernels variant = kKernels;
  variant.name = HEXINFER_ISA_NAME "_bf16";
  variant.attend_work = attend_work<MatrixSegment>;
  variant.attend = matrix_attend;
  variant.bfloat16_unit = &kBfloat16Unit;
  return variant;
}();
#endif

}  // namespace

extern const Kernels HEXINFER_ISA_TABLE;
constinit const Kernels HEXINFER_ISA_TABLE = [] {
  Kernels table = kKernels;
#ifdef HEXINFER_MATRIX_UNIT
  table.bfloat16_variant = &kBfloat16Variant;
#endif
  return table;
}();

}  // namespace hexinfer
