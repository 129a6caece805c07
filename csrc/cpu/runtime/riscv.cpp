// Older board kernels have no hwprobe, so this asks only what every kernel answers.
#include "runtime/riscv.h"

#include <sys/auxv.h>

#include <fstream>
#include <sstream>

namespace hexinfer {
namespace {

// A thread may move to any hart, so each of them must list the extension.
bool on_every_hart(const std::string& cpuinfo, const std::string& extension) {
  std::istringstream lines(cpuinfo);
  bool listed = false;
  for (std::string line; std::getline(lines, line);) {
    if (!line.starts_with("isa")) continue;
    listed = (line + '_').find('_' + extension + '_') != std::string::npos;
    if (!listed) break;
  }
  return listed;
}

}  // namespace

RiscvReadings read_riscv() {
  std::ostringstream cpuinfo;
  cpuinfo << std::ifstream("/proc/cpuinfo").rdbuf();
  // Unlike cpuinfo, this bit also says that the kernel lets this process use the unit.
  RiscvReadings readings = {bool(getauxval(AT_HWCAP) >> ('V' - 'A') & 1), 0, 0, cpuinfo.str()};
  if (!readings.has_v) return readings;
  // vsetvl, which the draft encodes alike, as a number because this file is built without V.
  asm volatile(
      ".insn r 0x57, 7, 0x40, %0, zero, %1\n"
      "csrr %0, 0xc21"
      : "=&r"(readings.vtype)
      : "r"(kProbedVtype));
  // The draft has no vlenb.
  if (readings.vtype == kProbedVtype) asm volatile("csrr %0, 0xc22" : "=r"(readings.vlenb));
  return readings;
}

VectorUnit vector_unit(const RiscvReadings& readings) {
  if (!readings.has_v) return {};
  if (readings.vtype != kProbedVtype) return {.draft = true};
  return {.bits = 8 * readings.vlenb,
          .zvfh = on_every_hart(readings.cpuinfo, "zvfh"),
          .zvfbfmin = on_every_hart(readings.cpuinfo, "zvfbfmin")};
}

}  // namespace hexinfer
