cmake_minimum_required(VERSION 3.18...3.31)
project(foveal LANGUAGES CXX)

# The kernels use vector extensions and inline assembly, which Microsoft's compiler lacks.
if(CMAKE_CXX_COMPILER_ID STREQUAL MSVC)
  message(FATAL_ERROR "Foveal needs clang on Windows: add \"C++ Clang tools\" to Visual Studio.")
endif()

set(FOVEAL_SANITIZE "" CACHE STRING "The sanitizer to build with: address or thread")
option(FOVEAL_WERROR "Treat warnings as errors, and so an instruction set that is left out" OFF)
option(FOVEAL_PYTHON "Build the Python module" ON)
option(FOVEAL_TESTS "Build the programs in tests/native" OFF)

set(CMAKE_CXX_STANDARD 17)
set(CMAKE_CXX_STANDARD_REQUIRED ON)
set(CMAKE_CXX_VISIBILITY_PRESET hidden)
set(CMAKE_POSITION_INDEPENDENT_CODE ON)

include(CheckCXXCompilerFlag)
include(CheckCXXSymbolExists)

if(FOVEAL_SANITIZE)
  add_compile_options(-fsanitize=${FOVEAL_SANITIZE} -fno-omit-frame-pointer -g1 -O1)
  add_link_options(-fsanitize=${FOVEAL_SANITIZE})
endif()

# Rewrites a list of GCC's flags for clang-cl, which would ignore some and misread others.
function(foveal_spell_flags list)
  if(MSVC)
    list(TRANSFORM ${list} PREPEND /clang:)
    set(${list} ${${list}} PARENT_SCOPE)
  endif()
endfunction()

# The error bounds assume IEEE arithmetic, with no multiply fused unless the source says so.
set(FOVEAL_FLAGS -Wall -Wextra -Wno-psabi -fno-fast-math -ffp-contract=off -fno-math-errno)
if(FOVEAL_WERROR)
  list(APPEND FOVEAL_FLAGS -Werror)
endif()
if(MSVC)  # Compile as clang does elsewhere.
  list(APPEND FOVEAL_FLAGS -O3 -fstrict-aliasing -fno-delayed-template-parsing)
endif()
foveal_spell_flags(FOVEAL_FLAGS)
if(WIN32)
  # Without the last, std::mutex crashes if another module has loaded an older C++ library.
  add_compile_definitions(_USE_MATH_DEFINES _CRT_SECURE_NO_WARNINGS
                          _DISABLE_CONSTEXPR_MUTEX_CONSTRUCTOR)
endif()

# Everything but the bindings.
file(GLOB FOVEAL_SOURCES CONFIGURE_DEPENDS native/*.cpp)
add_library(core STATIC ${FOVEAL_SOURCES} native/rounding/rounding.cpp)
target_include_directories(core PUBLIC native)
target_compile_options(core PUBLIC ${FOVEAL_FLAGS})
if(NOT WIN32)
  target_link_libraries(core PUBLIC -pthread)
endif()

# Compiles files of native/kernels for one instruction set; further arguments are its flags.
# A target that adds a matrix unit to another is named BASE+NAME.
function(foveal_add_target names sources)
  string(REPLACE + ";" names ${names})
  list(GET names 0 base)
  list(GET names -1 name)
  string(TOUPPER ${name} upper)
  string(TOUPPER ${base} upper_base)
  set(options ${ARGN})
  foveal_spell_flags(options)
  if(options)
    list(JOIN options " " flags)
    check_cxx_compiler_flag("${flags}" FOVEAL_COMPILES_${upper})
    if(NOT FOVEAL_COMPILES_${upper} AND FOVEAL_WERROR)
      message(FATAL_ERROR "The ${name} kernels need a compiler that takes ${flags}")
    elseif(NOT FOVEAL_COMPILES_${upper})
      message(WARNING "Leaving out the ${name} kernels: the compiler does not take ${flags}")
      return()
    endif()
  endif()
  list(TRANSFORM sources PREPEND native/kernels/)
  if(native/kernels/encoders.cpp IN_LIST sources)
    list(APPEND sources native/rounding/rows.cpp)
  endif()
  add_library(kernels_${name} OBJECT ${sources})
  target_include_directories(kernels_${name} PRIVATE native)
  target_compile_options(kernels_${name} PRIVATE ${FOVEAL_FLAGS} ${options})
  target_compile_definitions(kernels_${name} PRIVATE FOVEAL_TARGET=${name} FOVEAL_BASE=${base}
                             FOVEAL_SIMD_${upper} FOVEAL_SIMD_${upper_base})
  # Unrolling takes most of the time to compile, and these copies need not be fast.
  # Without it, GCC cannot see that loops fill their arrays.
  set(quick -DFOVEAL_QUICK_BUILD $<$<CXX_COMPILER_ID:GNU>:-Wno-maybe-uninitialized>)
  if(FOVEAL_SANITIZE)
    target_compile_options(kernels_${name} PRIVATE ${quick})
  elseif(FOVEAL_TESTS AND name STREQUAL portable)
    target_compile_options(kernels_${name} PRIVATE ${quick} -O2)
  endif()
  target_sources(core PRIVATE $<TARGET_OBJECTS:kernels_${name}>)
  target_compile_definitions(core PRIVATE FOVEAL_HAS_${upper})
endfunction()

# The compiler is asked, since CMAKE_SYSTEM_PROCESSOR names the host under CMAKE_OSX_ARCHITECTURES.
check_cxx_symbol_exists(__x86_64__ "" FOVEAL_X86)
check_cxx_symbol_exists(__aarch64__ "" FOVEAL_ARM)

set(products products.cpp block_products.cpp)
foveal_add_target(portable "encoders.cpp;${products};repack.cpp")
# Optimised in full, the portable copy of this file would be the slowest of all to compile.
set(portable "$<STREQUAL:$<TARGET_PROPERTY:NAME>,kernels_portable>")
set(lightly -O1)
foveal_spell_flags(lightly)
set_property(SOURCE native/rounding/rows.cpp PROPERTY COMPILE_OPTIONS "$<${portable}:${lightly}>")
if(FOVEAL_SANITIZE STREQUAL thread)
  # All kernels touch the same memory, so the others would only slow the build.
elseif(FOVEAL_X86)
  set(avx2 -mavx2 -mfma -mf16c)
  set(avx512 ${avx2} -mavx512bw -mavx512dq -mavx512vl)
  foveal_add_target(avx2 "encoders.cpp;${products}" ${avx2})
  foveal_add_target(avx512vnni "${products}" ${avx512} -mavx512vnni)
  set(amx ${avx512} -mavx512vnni -mamx-tile -mamx-int8)
  if(NOT FOVEAL_SANITIZE)  # The two above have both widths and both kinds of sums.
    foveal_add_target(avxvnni "${products}" ${avx2} -mavxvnni)
    foveal_add_target(avx512 "${products}" ${avx512})
    foveal_add_target(avx512vnni+amx products.cpp ${amx})
  endif()
  if(FOVEAL_TESTS)
    foveal_add_target(avx512vnni+amx_emulated products.cpp ${amx} -DFOVEAL_SIMD_AMX)
  endif()
elseif(FOVEAL_ARM)
  set(neon -march=armv8.2-a+dotprod)
  if(CMAKE_CXX_COMPILER_ID STREQUAL GNU)
    list(APPEND neon -fno-schedule-insns)  # That pass hoists loads until the sums spill.
  endif()
  foveal_add_target(neon "encoders.cpp;${products}" ${neon})
  list(TRANSFORM neon REPLACE dotprod dotprod+i8mm OUTPUT_VARIABLE i8mm)
  foveal_add_target(neon+i8mm products.cpp ${i8mm})
else()
  message(WARNING "Building only the portable kernels: the target is not x86-64 or arm64 alone")
endif()

if(FOVEAL_PYTHON)
  find_package(Python 3.11 REQUIRED COMPONENTS Interpreter Development.Module)
  find_package(nanobind CONFIG REQUIRED)
  file(GLOB bindings CONFIGURE_DEPENDS native/bindings/*.cpp)
  nanobind_add_module(_native NOMINSIZE NB_SUPPRESS_WARNINGS ${bindings})
  target_link_libraries(_native PRIVATE core)
  install(TARGETS _native LIBRARY DESTINATION foveal)
endif()

if(FOVEAL_TESTS)
  add_subdirectory(tests/native)
endif()
