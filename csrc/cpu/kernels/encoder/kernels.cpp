// Compiled once for each ISA, like ../kernels.cpp, whose table points to this one.
#include "kernels/encoder/attention.h"
#include "kernels/encoder/rows.h"

namespace hexinfer {

extern const EncoderKernels HEXINFER_ENCODER_TABLE;
constinit const EncoderKernels HEXINFER_ENCODER_TABLE = {
    .layer_norm = layer_norm,
    .activate = activate,
    .varlen_work = varlen_work,
    .attend_varlen = attend_varlen,
};

}  // namespace hexinfer
