# Defines jaxnorm_common: the handlers' shared checks, with the include paths that all code needs.
# Python_EXECUTABLE must have jaxlib.

set(CMAKE_CXX_STANDARD 17)
set(CMAKE_CXX_STANDARD_REQUIRED ON)
set(CMAKE_POSITION_INDEPENDENT_CODE ON)
set(CMAKE_CXX_VISIBILITY_PRESET hidden)
set(CMAKE_VISIBILITY_INLINES_HIDDEN ON)
cmake_path(GET CMAKE_CURRENT_LIST_DIR PARENT_PATH JAXNORM_ROOT)

option(JAXNORM_SANITIZE "Build with AddressSanitizer and UndefinedBehaviorSanitizer" OFF)
if(JAXNORM_SANITIZE)
  # Checks that are called, not inlined, in lightly optimized code, build in under half the time.
  set(CMAKE_BUILD_TYPE Sanitized)  # or the flags that some files have in a release would win
  add_compile_options(-Og -g1 -fno-omit-frame-pointer -fsanitize=address,undefined
                      -fno-sanitize-recover=all --param=asan-instrumentation-with-call-threshold=0)
  add_link_options(-fsanitize=address,undefined)
endif()

execute_process(
  COMMAND "${Python_EXECUTABLE}" -c "import jaxlib; print(jaxlib.__path__[0])"
  OUTPUT_VARIABLE jaxlib_dir OUTPUT_STRIP_TRAILING_WHITESPACE COMMAND_ERROR_IS_FATAL ANY)

add_library(jaxnorm_common STATIC "${JAXNORM_ROOT}/xla_ffi/decode.cc")
target_include_directories(jaxnorm_common PUBLIC "${JAXNORM_ROOT}")
# Not for the CUDA kernels, which a compiler cache can then share between Python environments.
target_include_directories(jaxnorm_common SYSTEM PUBLIC
                           "$<$<COMPILE_LANGUAGE:CXX>:${jaxlib_dir}/include>")
target_compile_options(jaxnorm_common PUBLIC "$<$<COMPILE_LANGUAGE:CXX>:-Wall;-Wextra>")
