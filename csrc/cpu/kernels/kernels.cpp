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
extern const Kernels HEXINFER_ISA_TABLE;
constinit const Kernels HEXINFER_ISA_TABLE = {
    .name = HEXINFER_ISA_NAME,
    .tile_rows = kTileRows,
    .int8_input_bytes = sizeof(Int8Input),
    .pack = pack,
    .widen = widen,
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
    .attend_work = attend_work,
    .partial_size = partial_size,
    .attend = attend,
    .merge = merge,
    .write_latent = write_latent,
    .head_matmul = head_matmul,
    .score_positions = score_positions,
    .sample_work = sample_work,
    .sample = sample,
};

}  // namespace hexinfer
