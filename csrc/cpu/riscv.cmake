# The RVV kernels: one build for each vector length, with and without the 16-bit float extensions.
target_sources(cpu_core PRIVATE runtime/riscv.cpp)
if(HEXINFER_RVV_VLEN STREQUAL "0")
  return()
endif()

include(CheckCXXSourceCompiles)
function(check_rvv result extensions statement)
  set(CMAKE_REQUIRED_FLAGS "-march=rv64gcv_zicbop${extensions} -mrvv-vector-bits=zvl")
  check_cxx_source_compiles("#include <riscv_vector.h>\nint main() { ${statement}; }" ${result})
endfunction()

check_rvv(compiler_has_rvv "" "return __RISCV_VXRM_RNU")
if(NOT compiler_has_rvv)
  message(FATAL_ERROR
    "The RISC-V vector kernels need GCC 14 or clang 17, or later. Name one in CXX, or set "
    "HEXINFER_RVV_VLEN=0 to build the slow scalar kernels alone.")
endif()
check_rvv(compiler_has_zvfh _zvfh "return sizeof(vfloat16m1_t*)")
check_rvv(compiler_has_zvfbfmin _zvfh_zvfbfmin "asm(\"vfwcvtbf16.f.f.v v2, v1\")")

set(tables "")
macro(add_rvv bits extensions)
  # Zicbop's prefetches are hints, which a core without it ignores.
  add_isa(rvv${bits}${extensions} rvv.h rvv
    -march=rv64gcv_zicbop_zvl${bits}b${extensions} -mrvv-vector-bits=zvl ${ARGN})
  string(APPEND tables " HEXINFER_TABLE(rvv${bits}${extensions}_kernels)")
endmacro()

set(lengths 128 256 512 1024)
if(HEXINFER_RVV_VLEN)
  set(lengths ${HEXINFER_RVV_VLEN})
endif()
foreach(bits IN LISTS lengths)
  add_rvv(${bits} "")
  if(compiler_has_zvfh)
    add_rvv(${bits} _zvfh)
  endif()
  if(compiler_has_zvfh AND compiler_has_zvfbfmin)
    # Grouped weights have too few bfloat16 values to gain from it.
    add_rvv(${bits} _zvfh_zvfbfmin GROUPS_OF rvv${bits}_zvfh)
  endif()
endforeach()
set_property(SOURCE runtime/dispatch.cpp APPEND PROPERTY COMPILE_DEFINITIONS "HEXINFER_RVV_TABLES=${tables}")
