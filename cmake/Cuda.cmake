# Builds jaxnorm._cuda.

function(cuda_failure why)
  message(FATAL_ERROR "Cannot build jaxnorm's CUDA kernels: ${why}\n"
                      "To install for CPU only, set JAXNORM_CUDA=0 in the environment.")
endfunction()

if(NOT CMAKE_CUDA_COMPILER AND NOT DEFINED ENV{CUDACXX})
  include("${CMAKE_CURRENT_LIST_DIR}/Nvcc.cmake")
endif()
include("${CMAKE_CURRENT_LIST_DIR}/Architectures.cmake")

set(CMAKE_CUDA_STANDARD 17)
set(CMAKE_CUDA_STANDARD_REQUIRED ON)
set(CMAKE_CUDA_RUNTIME_LIBRARY Static)
set(CMAKE_CUDA_VISIBILITY_PRESET hidden)
enable_language(CUDA)
string(APPEND CMAKE_CUDA_FLAGS "${later_archs}")

include(xla_ffi/cuda/sources.cmake)
add_library(jaxnorm_cuda STATIC ${JAXNORM_CUDA_KERNELS} ${JAXNORM_CUDA_HOST_SOURCES})
target_link_libraries(jaxnorm_cuda PUBLIC jaxnorm_common)
target_include_directories(jaxnorm_cuda SYSTEM PUBLIC ${CMAKE_CUDA_TOOLKIT_INCLUDE_DIRECTORIES})
# Without --threads, the largest file would keep one core busy long after the others are done.
# Flushing float32 denormals, as XLA does on CPU, halves the instructions of a sigmoid.
target_compile_options(jaxnorm_cuda PRIVATE
                       "$<$<COMPILE_LANGUAGE:CUDA>:--ftz=true;--threads=2;-Xfatbin=-compress-all>")
# A compiler's error does not say how to do without CUDA, so this launcher adds that.
set_property(TARGET jaxnorm_cuda PROPERTY CUDA_COMPILER_LAUNCHER
             sh "${CMAKE_CURRENT_LIST_DIR}/explain_cuda_failure.sh" ${CMAKE_CUDA_COMPILER_LAUNCHER})

nanobind_add_module(_cuda STABLE_ABI xla_ffi/cuda/module.cc)
target_link_libraries(_cuda PRIVATE jaxnorm_cuda)
# The static runtime must neither replace nor be replaced by the one that JAX loads.
target_link_options(_cuda PRIVATE "LINKER:--exclude-libs,ALL")
list(JOIN archs "," arch_list)
target_compile_definitions(_cuda PRIVATE JAXNORM_MACHINE_CODE_ARCHS=${arch_list}
                                         JAXNORM_PTX_ARCH=${ptx_arch})
install(TARGETS _cuda LIBRARY DESTINATION jaxnorm)
