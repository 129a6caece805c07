// Compiled once for each ISA, like ../kernels.cpp, whose table points to this one.
#include "kernels/recurrent/rows.h"
#include "kernels/recurrent/scan.h"

namespace hexinfer {

extern const RecurrentKernels HEXINFER_RECURRENT_TABLE;
constinit const RecurrentKernels HEXINFER_RECURRENT_TABLE = {
    .scan_work = scan_work,
    .scan = scan,
    .convolve = convolve,
    .gate = gate,
};

}  // namespace hexinfer
