// RISC-V vectors 1.0, and their int8 micro-kernel:
// sums[Rows][32] = rows[Rows][inputs] x panel[inputs][32].
//
// RVV has no dot product, so lanes are output channels and nothing is ever reduced. A step widens
// two inputs' weights to 16 bits, and each row then spends a scalar load and a vwmacc on each. A
// row's sums fill whole registers: 8 at 128 bits, down to 1 at 1024.
//
// In assembly, because most boards issue in order. From intrinsics, GCC and clang move the loads
// next to their uses, change vtype twice as often, and spill.
#pragma once

#include "isa/rvv_types.h"

namespace hexinfer {
namespace {

using Int8Input = std::int8_t;
constexpr Index kInt8Group = 1;

// clang-format off
// Each row's registers: its sums, its address, and its even and its odd input.
#if __riscv_v_fixed_vlen == 128
#define HEXINFER_ROWS(row, code) \
  row(0, code("v8", "a0", "t0", "s2")) \
  row(1, code("v16", "a1", "t1", "s3")) \
  row(2, code("v24", "a2", "t2", "s4"))
#else
#define HEXINFER_ROWS(row, code) \
  row(0, code("v8", "a0", "t0", "s2")) \
  row(1, code("v12", "a1", "t1", "s3")) \
  row(2, code("v16", "a2", "t2", "s4")) \
  row(3, code("v20", "a3", "t3", "s5")) \
  row(4, code("v24", "a4", "t4", "s6")) \
  row(5, code("v28", "a5", "t5", "s7"))
#endif
#define HEXINFER_IF_ROW(number, text) ".if " #number " < %[rows]\n" text "\n.endif\n"
#define EACH_ROW(code) HEXINFER_ROWS(HEXINFER_IF_ROW, code)

#define START(sum, at, even, odd) "vmv.v.i " sum ", 0; mv " at ", %[x]; add %[x], %[x], %[stride]"
#define LOAD_EVEN(sum, at, even, odd) "lb " even ", \\k(" at ")"
#define ADD_EVEN_LOAD_ODD(sum, at, even, odd) \
  "vwmacc.vx " sum ", " even ", v0; lb " odd ", \\k + 1(" at ")"
#define ADD_ODD(sum, at, even, odd) "vwmacc.vx " sum ", " odd ", v%[odd_weights]"
#define ADVANCE(sum, at, even, odd) "addi " at ", " at ", 16"
#define STORE(sum, at, even, odd) "vse32.v " sum ", (%[sums]); addi %[sums], %[sums], 128"

#define AS_BYTES "vsetvli zero, %[pair], e8, " RVV_TEXT(64) ", ta, ma\n"
#define AS_WEIGHTS "vsetvli zero, %[width], e16, " RVV_TEXT(64) ", ta, ma\n"
#define AS_SUMS "vsetvli zero, %[width], e32, " RVV_TEXT(128) ", ta, ma\n"
#define LOAD_BYTES "vle8.v v%[bytes], (%[panel]); addi %[panel], %[panel], 64\n"

// It fetches ahead by itself, with one instruction for each line: the Prefetcher's loop needs four.
template <int Rows>
void int8_tile(const Int8Input* rows, Index stride, const std::int8_t* panel, Index inputs,
               std::int32_t* sums, Prefetcher) {
  // A step's weights are loaded during the step before. Three rows at 128 bits leave no room for
  // that, and theirs are widened in place.
  constexpr bool early = kVectorBits > 128 || Rows < 3;
  constexpr int bytes = kVectorBits == 128 && early ? 24 : 4;
  const Int8Input* last_chunk = rows + inputs - kLanes;
  asm volatile(
      AS_SUMS EACH_ROW(START)
      // A lone row sums its odd inputs apart, or each vwmacc would wait for the one before.
      ".if %[rows] == 1; vmv.v.i v16, 0; .endif\n"
      ".if %[early];" AS_BYTES LOAD_BYTES ".endif\n"
      "1:\n"
      ".irp k, 0, 2, 4, 6, 8, 10, 12, 14\n"
        EACH_ROW(LOAD_EVEN)
        AS_BYTES
        ".if %[early] == 0;" LOAD_BYTES ".endif\n"
        "vwcvt.x.x.v v0, v%[bytes]\n"
        ".if %[early]\n"
          ".if \\k == 14; beq a0, %[last_chunk], 2f; .endif\n"
          LOAD_BYTES
          "2:\n"
        ".endif\n"
#if __riscv_v_fixed_vlen >= 1024  // both inputs' weights lie in v0
        "vsetvli zero, %[width], e16, m1, ta, ma; vslidedown.vx v1, v0, %[width]\n"
#endif
        AS_WEIGHTS EACH_ROW(ADD_EVEN_LOAD_ODD)
        "prefetch.r 1024(%[panel])\n"
        ".if %[rows] == 1; vwmacc.vx v16, s2, v%[odd_weights]\n"
        ".else\n" EACH_ROW(ADD_ODD) ".endif\n"
      ".endr\n"
      EACH_ROW(ADVANCE)
      "bleu a0, %[last_chunk], 1b\n"
      AS_SUMS
      ".if %[rows] == 1; vadd.vv v8, v8, v16; .endif\n"
      EACH_ROW(STORE)
      : [x] "+&r"(rows), [panel] "+&r"(panel), [sums] "+&r"(sums)
      : [stride] "r"(stride), [last_chunk] "r"(last_chunk), [width] "r"(kPanel),
        [pair] "r"(2 * kPanel), [rows] "n"(Rows), [early] "n"(int{early}), [bytes] "n"(bytes),
        [odd_weights] "n"(most(1, 512 / kVectorBits))
      : "memory", RVV_SETTINGS, "a0", "a1", "a2", "a3", "a4", "a5", "t0", "t1", "t2", "t3", "t4",
        "t5", "s2", "s3", "s4", "s5", "s6", "s7", "v0", "v1", "v2", "v3", "v4", "v5", "v6", "v7",
        "v8", "v9", "v10", "v11", "v12", "v13", "v14", "v15", "v16", "v17", "v18", "v19", "v20",
        "v21", "v22", "v23", "v24", "v25", "v26", "v27", "v28", "v29", "v30", "v31");
}
// clang-format on

}  // namespace
}  // namespace hexinfer
