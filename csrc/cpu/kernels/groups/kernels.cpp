// Compiled once for each ISA, like ../kernels.cpp, whose table points to this one.
#include "kernels/groups/inputs.h"
#include "kernels/groups/multiply.h"
#include "kernels/groups/pack.h"
#include "kernels/groups/search.h"

namespace hexinfer {

extern const GroupKernels HEXINFER_GROUPS_TABLE;
constinit const GroupKernels HEXINFER_GROUPS_TABLE = {
    .pack = pack_groups,
    .read_row = read_row,
    .prepare = prepare_groups,
    .multiply = multiply_groups,
    .search = search_row,
    .round_to_fp8 = round_row_to_fp8,
};

}  // namespace hexinfer
