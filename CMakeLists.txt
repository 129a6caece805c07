cmake_minimum_required(VERSION 3.21)
project(hexinfer LANGUAGES NONE)

# Each switch may also come from the environment, which is the easy way through pip.
function(switch name default description)
  if(DEFINED ENV{${name}})
    set(${name} "$ENV{${name}}" CACHE STRING "${description}" FORCE)
  else()
    set(${name} "${default}" CACHE STRING "${description}")
  endif()
endfunction()

switch(HEXINFER_NATIVE AUTO "Build the C++ kernels: ON, OFF, or AUTO for wherever they can be")
switch(HEXINFER_ONEDNN AUTO "Build the oneDNN linear backend: ON, OFF or AUTO")
switch(HEXINFER_OPENMP ON "Share torch's OpenMP threads where that is safe")
switch(HEXINFER_WERROR OFF "Treat warnings as errors")
switch(HEXINFER_SANITIZE OFF "Build with AddressSanitizer and UndefinedBehaviorSanitizer")
switch(HEXINFER_RVV_VLEN "" "On RISC-V, build for this vector length alone, or 0 for none")

set(lengths 0 128 256 512 1024 2048 4096 8192 16384 32768 65536)
if(NOT HEXINFER_RVV_VLEN STREQUAL "" AND NOT HEXINFER_RVV_VLEN IN_LIST lengths)
  message(FATAL_ERROR
    "HEXINFER_RVV_VLEN is '${HEXINFER_RVV_VLEN}'. It must be 0 for scalar code, or a vector length "
    "in bits: a power of two from 128 to 65536. Leave it unset to build for 128 to 1024.")
endif()

if(NOT HEXINFER_NATIVE)
  return()
endif()

include(CheckLanguage)
check_language(CXX)
if(CMAKE_CXX_COMPILER)
  enable_language(CXX)
  find_package(Python 3.11 COMPONENTS Interpreter Development.Module)
  include(CheckCXXSourceCompiles)
  set(CMAKE_CXX_STANDARD 20)
  check_cxx_source_compiles(
    "#include <span>\nconstinit int x = __GNUC__; int main() { return []<typename T>(T) { return 0; }(x); }"
    compiler_is_recent)
endif()

if(NOT compiler_is_recent)
  set(missing "a C++20 compiler, GCC 11 or clang 14 or later (on Debian: apt install g++)")
elseif(NOT Python_Development.Module_FOUND)
  set(missing "the header Python.h (on Debian: apt install python3-dev)")
endif()
if(missing AND HEXINFER_NATIVE STREQUAL "AUTO")
  message(WARNING "The native kernels need ${missing}. Installing the slow reference ops alone.")
  return()
elseif(missing)
  message(FATAL_ERROR "The native kernels need ${missing}.")
endif()

find_package(pybind11 CONFIG REQUIRED)
add_subdirectory(csrc/cpu)
