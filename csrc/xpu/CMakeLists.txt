# icpx compiles the kernels into a library of their own. The ordinary compiler builds the binding.
set(destination hexinfer/adapters/xpu)
set(shared "${PROJECT_SOURCE_DIR}/csrc/cpu")

find_program(icpx icpx NO_CACHE)
if(icpx)
  execute_process(
    COMMAND "${icpx}" -fsycl -fsycl-device-only -dM -E -x c++ -include sycl/version.hpp /dev/null
    OUTPUT_VARIABLE macros ERROR_QUIET)
  string(REGEX MATCH "__LIBSYCL_MAJOR_VERSION ([0-9]+)" found "${macros}")
  set(libsycl "${CMAKE_MATCH_1}")
  string(REGEX MATCH "__INTEL_LLVM_COMPILER ([0-9]+)" found "${macros}")
  set(compiler "${CMAKE_MATCH_1}")
endif()
if(NOT CMAKE_SYSTEM_NAME STREQUAL "Linux" OR NOT libsycl OR NOT compiler GREATER_EQUAL 20250000)
  set(missing "The SYCL kernels need Linux, and icpx 2025.0 or later on PATH")
  if(NOT HEXINFER_XPU STREQUAL "AUTO")
    message(FATAL_ERROR "${missing}. scripts/fetch-sycl fetches one.")
  endif()
  message(STATUS "${missing}, so flash_attn on Intel GPUs is left out.")
  return()
endif()

set(warnings -Wall -Wextra)
if(HEXINFER_WERROR)
  list(APPEND warnings -Werror)
endif()

set(library "${CMAKE_CURRENT_BINARY_DIR}/libhexinfer_sycl.so")
file(GLOB sources CONFIGURE_DEPENDS kernels/* jobs.h sycl.flags)
add_custom_command(
  OUTPUT "${library}"
  COMMAND "${icpx}" @sycl.flags ${warnings} -static-intel -I. "-I${shared}" kernels/launch.cpp
    -Wl,-soname,libhexinfer_sycl.so -o "${library}"
  WORKING_DIRECTORY "${CMAKE_CURRENT_SOURCE_DIR}"
  DEPENDS ${sources} "${shared}/runtime/refusal.h"
  VERBATIM)
add_custom_target(sycl_kernels DEPENDS "${library}")

pybind11_add_module(_sycl NO_EXTRAS module.cpp commands.cpp "${shared}/ops/tensor.cpp")
add_dependencies(_sycl sycl_kernels)
target_include_directories(_sycl PRIVATE "${shared}")
target_compile_options(_sycl PRIVATE ${warnings})
target_link_libraries(_sycl PRIVATE "${library}")
set_target_properties(_sycl PROPERTIES INSTALL_RPATH "$ORIGIN")

# Loading a module beside another SYCL runtime crashes, so the adapter reads this first.
set(record "${CMAKE_CURRENT_BINARY_DIR}/_sycl_build.json")
file(WRITE "${record}" "{\"version\": 1, \"libsycl\": ${libsycl}, \"compiler\": ${compiler}}\n")
install(TARGETS _sycl LIBRARY DESTINATION ${destination})
install(FILES "${library}" "${record}" DESTINATION ${destination})
