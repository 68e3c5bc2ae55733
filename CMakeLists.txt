cmake_minimum_required(VERSION 3.25)
project(wholeop LANGUAGES CXX)

set(CMAKE_CXX_STANDARD 20)
set(CMAKE_CXX_STANDARD_REQUIRED ON)
set(CMAKE_CXX_EXTENSIONS OFF)
set(CMAKE_CXX_SCAN_FOR_MODULES OFF)
set(CMAKE_CXX_FLAGS_RELEASE "-O2 -DNDEBUG")
set(CMAKE_CXX_VISIBILITY_PRESET hidden)
set(CMAKE_VISIBILITY_INLINES_HIDDEN ON)
set(CMAKE_POSITION_INDEPENDENT_CODE ON)
set(CMAKE_EXPORT_COMPILE_COMMANDS ON)
# torch is imported first and has loaded its libraries by then, wherever it is installed.
set(CMAKE_SKIP_RPATH ON)

option(WHOLEOP_WERROR "Treat compiler warnings as errors" OFF)
add_compile_options(-Wall -Wextra -Wno-missing-field-initializers $<$<BOOL:${WHOLEOP_WERROR}>:-Werror>)

option(WHOLEOP_SANITIZE "Build with AddressSanitizer and UndefinedBehaviorSanitizer" OFF)
if(WHOLEOP_SANITIZE)
  set(CMAKE_CXX_FLAGS_RELEASE "-O0 -g1 -DNDEBUG -D_GLIBCXX_ASSERTIONS")
  # The vptr check needs type information that torch's libraries do not export.
  set(sanitizers -fsanitize=address,undefined -fno-sanitize=vptr -fno-sanitize-recover=all)
  add_compile_options(${sanitizers})
  add_link_options(${sanitizers})
endif()

set(WHOLEOP_COMMON_HEADERS
  <algorithm> <cmath> <functional> <map> <memory> <optional> <set> <string> <variant> <vector>)

find_package(Python 3.11 REQUIRED COMPONENTS Interpreter Development.Module)
include(cmake/dependencies.cmake)
include(cmake/layers.cmake)

wholeop_layer(ir)
wholeop_layer(ops USES ir)
wholeop_layer(targets SOURCES targets/target.cpp USES ir)
wholeop_layer(compiler USES ir ops targets)
wholeop_layer(runtime USES ir ops targets compiler)
wholeop_layer(trace USES ir ops targets compiler runtime)
wholeop_layer(device USES ir ops eager targets compiler runtime trace LINKS torch_libraries)

# A target needs a CMakeLists.txt only if it is more than one layer.
file(GLOB target_folders CONFIGURE_DEPENDS RELATIVE ${PROJECT_SOURCE_DIR}/src src/targets/*)
list(FILTER target_folders EXCLUDE REGEX "\\.")
foreach(folder IN LISTS target_folders)
  if(EXISTS ${PROJECT_SOURCE_DIR}/src/${folder}/CMakeLists.txt)
    add_subdirectory(src/${folder})
  else()
    wholeop_layer(${folder} USES ir ops targets compiler)
  endif()
endforeach()

execute_process(COMMAND ${Python_EXECUTABLE} ${PROJECT_SOURCE_DIR}/cmake/eager_habits.py
  OUTPUT_VARIABLE eager_habits COMMAND_ERROR_IS_FATAL ANY)
file(CONFIGURE OUTPUT layers/wholeop_ops/eager_habits.h CONTENT "${eager_habits}")

# Parsing these takes much of the build. A compiler cache does better without them.
if(NOT CMAKE_CXX_COMPILER_LAUNCHER)
  foreach(layer ops compiler runtime trace targets_cuda kernels)
    target_precompile_headers(wholeop_${layer} PRIVATE ${WHOLEOP_COMMON_HEADERS})
  endforeach()
endif()

file(GLOB binding_sources CONFIGURE_DEPENDS src/bindings/*.cpp)
list(FILTER binding_sources EXCLUDE REGEX "/recycling\\.cpp$")
Python_add_library(_native MODULE WITH_SOABI ${binding_sources})
wholeop_join_folders(_native)
# The sanitizer must see each block die.
if(NOT WHOLEOP_SANITIZE)
  target_sources(_native PRIVATE src/bindings/recycling.cpp)
  target_link_options(_native PRIVATE
    LINKER:--version-script=${PROJECT_SOURCE_DIR}/src/bindings/recycling.map)
endif()
target_include_directories(_native PRIVATE src)
get_property(layers GLOBAL PROPERTY WHOLEOP_LAYERS)
target_link_libraries(_native PRIVATE ${layers} torch_libraries xla_ffi_headers)

configure_file(cmake/_build_info.py.in _build_info.py)
install(TARGETS _native DESTINATION wholeop)
install(FILES ${PROJECT_BINARY_DIR}/_build_info.py DESTINATION wholeop)
