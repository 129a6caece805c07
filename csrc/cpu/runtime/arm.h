// Which int8 products a 64-bit Arm processor has, on every one of its cores.
#pragma once

#ifdef __APPLE__
#include <sys/sysctl.h>
#elif defined(__linux__)
#include <sys/auxv.h>
#endif

namespace hexinfer {

struct ArmFeatures {
  bool dotprod = false, i8mm = false;
};

inline ArmFeatures arm_features() {
#ifdef __APPLE__
  const auto has = [](const char* name) {
    int value = 0;
    size_t size = sizeof value;
    return sysctlbyname(name, &value, &size, nullptr, 0) == 0 && value != 0;
  };
  return {has("hw.optional.arm.FEAT_DotProd"), has("hw.optional.arm.FEAT_I8MM")};
#elif defined(__linux__)
  // HWCAP_ASIMDDP and HWCAP2_I8MM, which older C libraries do not name.
  return {bool(getauxval(AT_HWCAP) >> 20 & 1), bool(getauxval(AT_HWCAP2) >> 13 & 1)};
#else
  return {};
#endif
}

}  // namespace hexinfer
