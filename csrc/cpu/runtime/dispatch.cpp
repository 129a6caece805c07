#include "runtime/dispatch.h"

#ifdef HEXINFER_HAS_avx2
#include <cpuid.h>
#endif
#ifdef HEXINFER_HAS_amx
#include <sys/syscall.h>
#include <unistd.h>
#endif
#ifdef HEXINFER_HAS_neon
#include "runtime/arm.h"
#endif
#ifdef HEXINFER_RVV_TABLES
#include "runtime/riscv.h"
#endif

namespace hexinfer {

extern const Kernels portable_kernels, avx2_kernels, avx_vnni_kernels, avx512_kernels,
    avx512_vnni_kernels, amx_kernels, amx_model_kernels, neon_kernels, neon_dotprod_kernels,
    neon_i8mm_kernels;

#ifdef HEXINFER_HAS_avx2
namespace {

// Not every compiler's __builtin_cpu_supports knows F16C and AVX-VNNI.
struct CpuidLeaf {
  unsigned eax = 0, ebx = 0, ecx = 0, edx = 0;
  CpuidLeaf(unsigned leaf, unsigned subleaf) {
    __get_cpuid_count(leaf, subleaf, &eax, &ebx, &ecx, &edx);
  }
};

#ifdef HEXINFER_HAS_amx
// Linux kills a process that uses the tiles without asking. It refuses if it is older than 5.16,
// or if a thread's signal stack is too small to save them on. The answer holds for every thread.
bool may_use_amx() {
  constexpr unsigned kTilesInt8AndBfloat16 = 3 << 24 | 1 << 22, kAvx512Bfloat16 = 1 << 5;
  constexpr long kRequestPermission = 0x1023, kTileData = 18;
  static const bool granted =
      (CpuidLeaf(7, 0).edx & kTilesInt8AndBfloat16) == kTilesInt8AndBfloat16 &&
      CpuidLeaf(7, 1).eax & kAvx512Bfloat16 &&
      syscall(SYS_arch_prctl, kRequestPermission, kTileData) == 0;
  return granted;
}
#endif

void add_x86(std::vector<const Kernels*>& usable) {
  const bool f16c = CpuidLeaf(1, 0).ecx >> 29 & 1;
  if (!__builtin_cpu_supports("avx2") || !__builtin_cpu_supports("fma") || !f16c) return;
  const bool avx512 = __builtin_cpu_supports("avx512bw") && __builtin_cpu_supports("avx512dq") &&
                      __builtin_cpu_supports("avx512vl");
  const bool avx512_vnni = avx512 && __builtin_cpu_supports("avx512vnni");
#ifdef HEXINFER_HAS_amx
  if (avx512_vnni && may_use_amx()) usable.push_back(&amx_kernels);
#endif
  if (avx512_vnni) usable.push_back(&avx512_vnni_kernels);
#ifdef HEXINFER_HAS_avx_vnni
  if (CpuidLeaf(7, 1).eax >> 4 & 1) usable.push_back(&avx_vnni_kernels);
#endif
  if (avx512) usable.push_back(&avx512_kernels);
  usable.push_back(&avx2_kernels);
}

}  // namespace
#endif

#ifdef HEXINFER_RVV_TABLES
// CMake lists the tables that it built, each as HEXINFER_TABLE(name).
#define HEXINFER_TABLE(name) extern const Kernels name;
HEXINFER_RVV_TABLES
#undef HEXINFER_TABLE

namespace {

// Kernels built for one length crash on any other, longer ones too.
void add_riscv(std::vector<const Kernels*>& usable) {
#define HEXINFER_TABLE(name) &name,
  const std::vector<const Kernels*> built = {HEXINFER_RVV_TABLES};
  const auto add = [&](const std::string& name) {
    for (const Kernels* kernels : built)
      if (name == kernels->name) usable.push_back(kernels);
  };
  const VectorUnit unit = vector_unit(read_riscv());
  const std::string base = "rvv" + std::to_string(unit.bits);
  if (unit.zvfh && unit.zvfbfmin) add(base + "_zvfh_zvfbfmin");
  if (unit.zvfh) add(base + "_zvfh");
  add(base);
}

}  // namespace
#endif

std::vector<const Kernels*> usable_kernels() {
  std::vector<const Kernels*> usable;
#ifdef HEXINFER_HAS_avx2
  add_x86(usable);
#endif
#ifdef HEXINFER_HAS_neon
  const ArmFeatures arm = arm_features();
  if (arm.dotprod && arm.i8mm) usable.push_back(&neon_i8mm_kernels);
  if (arm.dotprod) usable.push_back(&neon_dotprod_kernels);
  usable.push_back(&neon_kernels);
#endif
#ifdef HEXINFER_RVV_TABLES
  add_riscv(usable);
#endif
#ifdef HEXINFER_HAS_amx_model
  usable.push_back(&amx_model_kernels);
#endif
  usable.push_back(&portable_kernels);
  return usable;
}

}  // namespace hexinfer
