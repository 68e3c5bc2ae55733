# Gives `target` an include path on which only the named folders of src/ exist, so that an
# include against the direction of the dependencies does not compile. "targets" stands for their
# interface, and for no target's folder.
function(wholeop_see_layers target)
  set(view ${PROJECT_BINARY_DIR}/layers/${target})
  list(TRANSFORM ARGN REPLACE "^targets$" targets/target.h)
  foreach(layer IN LISTS ARGN)
    cmake_path(GET layer PARENT_PATH parent)
    file(MAKE_DIRECTORY ${view}/${parent})
    if(NOT EXISTS ${view}/${layer})
      file(CREATE_LINK ${PROJECT_SOURCE_DIR}/src/${layer} ${view}/${layer} SYMBOLIC)
    endif()
  endforeach()
  target_include_directories(${target} PRIVATE ${view})
endfunction()

# Compiles and lints each folder of `target` as one file. Reading PyTorch's or pybind11's headers is
# most of the work for a source that includes them. A compiler cache does better with small files.
function(wholeop_join_folders target)
  if(CMAKE_CXX_COMPILER_LAUNCHER)
    return()
  endif()
  set_target_properties(${target} PROPERTIES UNITY_BUILD ON UNITY_BUILD_MODE GROUP)
  get_target_property(sources ${target} SOURCES)
  foreach(source IN LISTS sources)
    cmake_path(GET source PARENT_PATH folder)
    cmake_path(GET folder FILENAME name)
    # Clang's analyzer follows an included source only from a file with this in its name.
    set_source_files_properties(${source} PROPERTIES UNITY_GROUP UnifiedSource_${name})
  endforeach()
endfunction()

# A part of the extension module: a folder of src/, or only the SOURCES in it. It is an object
# library, since ops and targets register themselves and a linker would drop them from an archive.
function(wholeop_layer folder)
  cmake_parse_arguments(PARSE_ARGV 1 layer "" "" "SOURCES;USES;LINKS")
  if(NOT layer_SOURCES)
    set(layer_SOURCES ${folder}/*.cpp)
  endif()
  list(TRANSFORM layer_SOURCES PREPEND ${PROJECT_SOURCE_DIR}/src/)
  file(GLOB_RECURSE sources CONFIGURE_DEPENDS ${layer_SOURCES})
  string(MAKE_C_IDENTIFIER wholeop_${folder} target)
  add_library(${target} OBJECT ${sources})
  wholeop_see_layers(${target} ${folder} ${layer_USES})
  target_link_libraries(${target} PRIVATE ${layer_LINKS})
  set_property(GLOBAL APPEND PROPERTY WHOLEOP_LAYERS ${target})
  if(torch_libraries IN_LIST layer_LINKS)
    wholeop_join_folders(${target})
  endif()
endfunction()
