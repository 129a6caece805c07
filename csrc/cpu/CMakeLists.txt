set(destination hexinfer/adapters/shared/native)

add_library(cpu_options INTERFACE)
target_include_directories(cpu_options INTERFACE "${CMAKE_CURRENT_SOURCE_DIR}")
target_compile_features(cpu_options INTERFACE cxx_std_20)
# No fused multiply-add that the source does not spell out: every ISA must round alike.
target_compile_options(cpu_options INTERFACE -ffp-contract=off -fno-math-errno -Wall -Wextra)
if(HEXINFER_WERROR)
  target_compile_options(cpu_options INTERFACE -Werror)
endif()
if(HEXINFER_SANITIZE)
  set(sanitizers -fsanitize=address,undefined -fno-sanitize-recover=all)
  target_compile_options(cpu_options INTERFACE ${sanitizers} -O1 -g1 -fno-omit-frame-pointer)
  target_link_options(cpu_options INTERFACE ${sanitizers})
endif()

# torch's Linux wheels bring GCC's OpenMP runtime, and its other builds each bring their own. A
# second runtime in one process fights it or aborts, so elsewhere the kernels keep their own pool.
if(HEXINFER_OPENMP AND CMAKE_SYSTEM_NAME STREQUAL "Linux" AND CMAKE_CXX_COMPILER_ID STREQUAL "GNU")
  find_package(OpenMP COMPONENTS CXX)
endif()

# All but the Python binding, so that C++ tests and benchmarks can link it too.
add_library(cpu_core STATIC
  ops/attention.cpp ops/experts.cpp ops/groups.cpp ops/int8_sums.cpp ops/linear.cpp ops/matmul.cpp
  ops/router.cpp ops/sample.cpp ops/tensor.cpp ops/weights.cpp
  runtime/dispatch.cpp runtime/executor.cpp runtime/team.cpp)
set_target_properties(cpu_core PROPERTIES POSITION_INDEPENDENT_CODE ON CXX_VISIBILITY_PRESET hidden)
find_package(Threads REQUIRED)
target_link_libraries(cpu_core PUBLIC cpu_options Threads::Threads $<TARGET_NAME_IF_EXISTS:OpenMP::OpenMP_CXX>)

# Nothing refers to these, so a static library would drop them.
file(GLOB named_ops CONFIGURE_DEPENDS ops/named/*.cpp)
pybind11_add_module(_kernels NO_EXTRAS module.cpp ${named_ops})
target_link_libraries(_kernels PRIVATE cpu_core)
install(TARGETS _kernels LIBRARY DESTINATION ${destination})

# The same kernels again, over one ISA's vector types. The remaining arguments are its flags.
# With GROUPS_OF it borrows another ISA's grouped kernels, which are slow to compile.
function(add_isa name header family)
  cmake_parse_arguments(PARSE_ARGV 3 isa "" GROUPS_OF "")
  add_library(isa_${name} OBJECT kernels/kernels.cpp kernels/encoder/kernels.cpp
    kernels/recurrent/kernels.cpp kernels/lora/kernels.cpp)
  if(NOT isa_GROUPS_OF)
    set(isa_GROUPS_OF ${name})
    target_sources(isa_${name} PRIVATE kernels/groups/kernels.cpp)
  endif()
  set_target_properties(isa_${name} PROPERTIES POSITION_INDEPENDENT_CODE ON CXX_VISIBILITY_PRESET hidden)
  target_link_libraries(isa_${name} PRIVATE cpu_options)
  target_compile_options(isa_${name} PRIVATE ${isa_UNPARSED_ARGUMENTS})
  target_compile_definitions(isa_${name} PRIVATE
    HEXINFER_ISA_HEADER="isa/${header}" HEXINFER_ISA_NAME="${name}" HEXINFER_ISA_TABLE=${name}_kernels
    HEXINFER_GROUPS_HEADER="isa/${family}_groups.h" HEXINFER_GROUPS_TABLE=${isa_GROUPS_OF}_groups
    HEXINFER_ENCODER_TABLE=${name}_encoder HEXINFER_RECURRENT_TABLE=${name}_recurrent
    HEXINFER_LORA_TABLE=${name}_lora)
  target_sources(cpu_core PRIVATE $<TARGET_OBJECTS:isa_${name}>)
  set_property(SOURCE runtime/dispatch.cpp APPEND PROPERTY COMPILE_DEFINITIONS HEXINFER_HAS_${name})
endfunction()

add_isa(portable portable.h portable)
if(CMAKE_SYSTEM_PROCESSOR MATCHES "^(x86_64|amd64|AMD64)$")
  set(avx2 -mavx2 -mfma -mf16c)
  add_isa(avx2 avx2_pairs.h x86 ${avx2})
  set(avx512 ${avx2} -mavx512f -mavx512bw -mavx512dq -mavx512vl)
  add_isa(avx512 avx512.h x86 ${avx512})
  add_isa(avx512_vnni avx512.h x86 ${avx512} -mavx512vnni)
  include(CheckCXXCompilerFlag)
  check_cxx_compiler_flag(-mavxvnni compiler_has_avx_vnni)
  if(compiler_has_avx_vnni)
    add_isa(avx_vnni avx2.h x86 ${avx2} -mavxvnni)
  endif()
  # Only Linux's way of asking for the tiles is written.
  check_cxx_source_compiles([[int main() { asm("tdpbusd %tmm2, %tmm1, %tmm0"); }]] assembler_has_amx)
  if(assembler_has_amx AND CMAKE_SYSTEM_NAME STREQUAL "Linux")
    add_isa(amx amx.h x86 ${avx512} -mavx512vnni -mprfchw)
  endif()
elseif(CMAKE_SYSTEM_PROCESSOR MATCHES "^(aarch64|arm64)$" AND CMAKE_SIZEOF_VOID_P EQUAL 8)
  # Scheduling before it allocates registers, GCC spills the tiles' sums.
  set(neon $<$<CXX_COMPILER_ID:GNU>:-fno-schedule-insns>)
  add_isa(neon neon.h neon ${neon})
  add_isa(neon_dotprod neon.h neon ${neon} -march=armv8.2-a+dotprod)
  add_isa(neon_i8mm neon.h neon ${neon} -march=armv8.2-a+dotprod+i8mm)
elseif(CMAKE_SYSTEM_PROCESSOR STREQUAL "riscv64")
  include(riscv.cmake)
endif()

if(HEXINFER_AMX_MODEL)
  add_isa(amx_model amx_model.h portable)
  set_property(SOURCE ops/groups.cpp APPEND PROPERTY COMPILE_DEFINITIONS HEXINFER_OTHER_SLICE_ORDER)
  target_include_directories(isa_amx_model PRIVATE "${PROJECT_SOURCE_DIR}/tests/adapters/native")
endif()

if(HEXINFER_ONEDNN)
  # Intel's wheels put oneDNN under the prefix of whichever environment is building us.
  if(NOT CMAKE_CROSSCOMPILING)
    execute_process(
      COMMAND "${Python_EXECUTABLE}" -c
        "import importlib.metadata as m; print(m.distribution('onednn-devel-cpu-gomp').locate_file('../../..').resolve())"
      OUTPUT_VARIABLE wheel_prefix OUTPUT_STRIP_TRAILING_WHITESPACE ERROR_QUIET)
  endif()
  # oneDNN 2 has another interface, and lacks this header.
  find_path(onednn_include oneapi/dnnl/dnnl_common.hpp HINTS "${wheel_prefix}/include" NO_CACHE)
  find_library(onednn_library dnnl HINTS "${wheel_prefix}/lib" NO_CACHE)
  if(onednn_include AND onednn_library)
    pybind11_add_module(_onednn NO_EXTRAS onednn/module.cpp onednn/matmul.cpp)
    target_include_directories(_onednn SYSTEM PRIVATE "${onednn_include}")
    target_link_libraries(_onednn PRIVATE cpu_options "${onednn_library}" $<TARGET_NAME_IF_EXISTS:OpenMP::OpenMP_CXX>)
    install(TARGETS _onednn LIBRARY DESTINATION ${destination})
  elseif(HEXINFER_ONEDNN STREQUAL "AUTO")
    message(STATUS "oneDNN 3 was not found, so --linear-backend onednn is left out.")
  else()
    message(FATAL_ERROR "oneDNN 3 was not found. Install it, or set HEXINFER_ONEDNN=OFF.")
  endif()
endif()
