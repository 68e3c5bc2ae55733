add_subdirectory(kernels)
wholeop_layer(targets/cpu/interpreter USES ir ops eager targets compiler targets/cpu/kernels
  LINKS torch_libraries)
# Their loops are vectorized only at this level.
set_property(SOURCE interpreter/bags.cpp interpreter/small_reductions.cpp
  interpreter/row_sums.cpp interpreter/sampling.cpp interpreter/stablehlo/words.cpp
  PROPERTY COMPILE_OPTIONS $<$<NOT:$<BOOL:${WHOLEOP_SANITIZE}>>:-O3> -ffp-contract=off)
wholeop_layer(targets/cpu SOURCES targets/cpu/cpu.cpp targets/cpu/passes/*.cpp
  USES ir ops targets compiler)
