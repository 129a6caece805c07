// What a RISC-V processor's vector unit can do, found without needing one.
#pragma once

#include <cstdint>
#include <string>

namespace hexinfer {

// As the kernel and the processor report them. `vtype` and `vlenb` are 0 without `has_v`.
struct RiscvReadings {
  bool has_v;
  std::uint64_t vtype;  // after asking for kProbedVtype
  std::uint64_t vlenb;
  std::string cpuinfo;
};

// Bytes, with the tail and the mask agnostic: two bits that the 0.7 draft did not have.
constexpr std::uint64_t kProbedVtype = 0xc0;

struct VectorUnit {
  std::uint64_t bits = 0;  // 0 without RVV 1.0
  bool draft = false, zvfh = false, zvfbfmin = false;
};

RiscvReadings read_riscv();
VectorUnit vector_unit(const RiscvReadings&);

}  // namespace hexinfer
