# Every file in entries/ and matrix/ is compiled once per variant. The portable build goes into the extension
# module. Each other variant is a library of its own that nothing links against: the registry opens
# it after checking the CPU, so neither its code nor its initialisers can be reached before then.

file(GLOB_RECURSE kernel_sources CONFIGURE_DEPENDS entries/*.cpp matrix/*.cpp)
list(APPEND kernel_sources definition.cpp)

# Multiplies and adds fuse only where the source says so. Without errno, a square root is one
# instruction.
set(kernel_options -ffp-contract=off -fno-math-errno)

add_library(wholeop_kernel_plans OBJECT plan.cpp)
wholeop_see_layers(wholeop_kernel_plans targets/cpu/kernels ir)

add_library(wholeop_kernels OBJECT
  ${kernel_sources} direct_call.cpp handler.cpp keep_denormals.cpp registry.cpp timing.cpp
  variants.cpp)
wholeop_see_layers(wholeop_kernels targets/cpu/kernels ir)
target_compile_options(wholeop_kernels PRIVATE ${kernel_options})
target_link_libraries(wholeop_kernels PRIVATE xla_ffi_headers ${CMAKE_DL_LIBS})
set_property(GLOBAL APPEND PROPERTY WHOLEOP_LAYERS wholeop_kernels wholeop_kernel_plans)

# The flags after `name` must match what variants.cpp asks of the CPU.
function(wholeop_kernel_variant name)
  set(target wholeop_kernels_${name})
  set(exports ${CMAKE_CURRENT_SOURCE_DIR}/variant.map)
  string(TOUPPER ${name} macro)
  add_library(${target} MODULE ${kernel_sources})
  wholeop_see_layers(${target} targets/cpu/kernels ir)
  target_compile_definitions(${target} PRIVATE WHOLEOP_${macro})
  target_compile_options(${target} PRIVATE ${kernel_options} ${ARGN})
  if(NOT CMAKE_CXX_COMPILER_LAUNCHER)
    target_precompile_headers(${target} PRIVATE ${WHOLEOP_COMMON_HEADERS}
      <targets/cpu/kernels/simd/native.h>)
  endif()
  target_link_libraries(${target} PRIVATE wholeop_ir wholeop_kernel_plans)
  target_link_options(${target} PRIVATE
    LINKER:--version-script=${exports} LINKER:--no-undefined LINKER:--gc-sections)
  # Tools that read compile_commands.json see each source once, in its portable build.
  set_target_properties(${target} PROPERTIES LINK_DEPENDS ${exports} EXPORT_COMPILE_COMMANDS OFF)
  install(TARGETS ${target} DESTINATION wholeop)
endfunction()

if(CMAKE_SYSTEM_PROCESSOR MATCHES "^(x86_64|AMD64)$")
  wholeop_kernel_variant(avx512 -mavx512f -mavx512dq -mavx512bw -mavx512vl -mfma -mprfchw)
  wholeop_kernel_variant(avx2 -mavx2 -mfma)
elseif(CMAKE_SYSTEM_PROCESSOR MATCHES "^(aarch64|arm64)$")
  wholeop_kernel_variant(neon)
endif()
