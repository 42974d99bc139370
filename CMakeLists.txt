cmake_minimum_required(VERSION 3.18...3.31)
project(foveal LANGUAGES CXX)

option(FOVEAL_SANITIZE "Build with AddressSanitizer" OFF)
option(FOVEAL_WERROR "Treat warnings as errors" OFF)

set(CMAKE_CXX_STANDARD 17)
set(CMAKE_CXX_STANDARD_REQUIRED ON)
set(CMAKE_CXX_VISIBILITY_PRESET hidden)
set(CMAKE_POSITION_INDEPENDENT_CODE ON)

find_package(Python 3.10 REQUIRED COMPONENTS Interpreter Development.Module)
find_package(nanobind CONFIG REQUIRED)

if(FOVEAL_SANITIZE)
  add_compile_options(-fsanitize=address -fno-omit-frame-pointer -g1 -O1)
  add_link_options(-fsanitize=address)
endif()

# The error bounds assume IEEE arithmetic, with no multiply fused unless the source says so.
set(FOVEAL_FLAGS -Wall -Wextra -Wno-psabi -fno-fast-math -ffp-contract=off -fno-math-errno)
if(FOVEAL_WERROR)
  list(APPEND FOVEAL_FLAGS -Werror)
endif()

file(GLOB FOVEAL_SOURCES CONFIGURE_DEPENDS native/*.cpp)
nanobind_add_module(_native NOMINSIZE NB_SUPPRESS_WARNINGS ${FOVEAL_SOURCES})
target_include_directories(_native PRIVATE native)
target_compile_options(_native PRIVATE ${FOVEAL_FLAGS})

# Compiles files of native/kernels for one instruction set; further arguments are its flags.
function(foveal_add_target name sources)
  string(TOUPPER ${name} upper)
  list(TRANSFORM sources PREPEND native/kernels/)
  add_library(kernels_${name} OBJECT ${sources})
  target_include_directories(kernels_${name} PRIVATE native)
  target_compile_options(kernels_${name} PRIVATE ${FOVEAL_FLAGS} ${ARGN})
  target_compile_definitions(kernels_${name} PRIVATE FOVEAL_TARGET=${name} FOVEAL_SIMD_${upper})
  target_link_libraries(_native PRIVATE kernels_${name})
  target_compile_definitions(_native PRIVATE FOVEAL_HAS_${upper})
endfunction()

foveal_add_target(portable "encoders.cpp;products.cpp")
if(CMAKE_SYSTEM_PROCESSOR MATCHES "x86_64|AMD64|amd64")
  foveal_add_target(avx2 "encoders.cpp;products.cpp" -mavx2 -mfma -mf16c)
  foveal_add_target(avx512 products.cpp -mavx512bw -mavx512dq -mavx512vl -mfma -mf16c)
endif()

install(TARGETS _native LIBRARY DESTINATION foveal)
