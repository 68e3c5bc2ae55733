# Gives `target` an include path on which only the named folders of src/ exist, so that an
# include against the direction of the dependencies does not compile.
function(wholeop_see_layers target)
  set(view ${PROJECT_BINARY_DIR}/layers/${target})
  file(MAKE_DIRECTORY ${view})
  foreach(layer IN LISTS ARGN)
    if(NOT EXISTS ${view}/${layer})
      file(CREATE_LINK ${PROJECT_SOURCE_DIR}/src/${layer} ${view}/${layer} SYMBOLIC)
    endif()
  endforeach()
  target_include_directories(${target} PRIVATE ${view})
endfunction()

# An object library, since ops register themselves and a linker would drop them from an archive.
function(wholeop_layer name)
  cmake_parse_arguments(PARSE_ARGV 1 layer "" "" "USES;LINKS")
  file(GLOB_RECURSE sources CONFIGURE_DEPENDS ${PROJECT_SOURCE_DIR}/src/${name}/*.cpp)
  add_library(wholeop_${name} OBJECT ${sources})
  wholeop_see_layers(wholeop_${name} ${name} ${layer_USES})
  target_link_libraries(wholeop_${name} PRIVATE ${layer_LINKS})
endfunction()
