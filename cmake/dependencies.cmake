# Finds the headers and libraries inside the installed torch and jaxlib wheels.
# find_package(Torch) is avoided because it probes for a CUDA toolkit.

function(wholeop_ask_python variable code)
  execute_process(
    COMMAND ${Python_EXECUTABLE} -c "${code}"
    OUTPUT_VARIABLE answer OUTPUT_STRIP_TRAILING_WHITESPACE
    COMMAND_ERROR_IS_FATAL ANY)
  set(${variable} ${answer} PARENT_SCOPE)
endfunction()

set(locate "from importlib.util import find_spec; print(find_spec('NAME').submodule_search_locations[0])")
string(REPLACE NAME torch locate_torch "${locate}")
string(REPLACE NAME jaxlib locate_jaxlib "${locate}")
wholeop_ask_python(TORCH_ROOT "${locate_torch}")
wholeop_ask_python(JAXLIB_ROOT "${locate_jaxlib}")
set(version "from importlib.metadata import version; print(version('NAME').partition('+')[0])")
string(REPLACE NAME torch torch_version "${version}")
string(REPLACE NAME jaxlib jaxlib_version "${version}")
wholeop_ask_python(TORCH_VERSION "${torch_version}")
wholeop_ask_python(JAXLIB_VERSION "${jaxlib_version}")

add_library(torch_libraries INTERFACE)
target_include_directories(torch_libraries SYSTEM INTERFACE ${TORCH_ROOT}/include)
target_compile_definitions(torch_libraries INTERFACE AT_PER_OPERATOR_HEADERS)
target_link_libraries(torch_libraries INTERFACE
  ${TORCH_ROOT}/lib/libc10.so ${TORCH_ROOT}/lib/libtorch_cpu.so)

add_library(xla_ffi_headers INTERFACE)
target_include_directories(xla_ffi_headers SYSTEM INTERFACE ${JAXLIB_ROOT}/include)
