# The CUDA kernels, launcher, planner and handlers, compiled for the CPU. For tests only.
cmake_minimum_required(VERSION 3.24...3.31)
project(jaxnorm_emulator LANGUAGES CXX)

find_package(Python 3.11 REQUIRED COMPONENTS Interpreter)

set(CMAKE_CXX_FLAGS_RELEASE "-O2")

include(../../cmake/Common.cmake)
include("${JAXNORM_ROOT}/cmake/PypiCuda.cmake")
include("${JAXNORM_ROOT}/xla_ffi/cuda/sources.cmake")

# Only headers are needed: the host API's declarations and the half types.
find_program(nvcc nvcc)
if(nvcc)
  file(REAL_PATH "${nvcc}" nvcc)
  cmake_path(GET nvcc PARENT_PATH nvcc_folder)
endif()
find_path(CUDA_HEADERS cuda_bf16.h PATH_SUFFIXES include REQUIRED
          HINTS "${PYPI_CUDA_ROOT}" ENV CUDA_HOME ENV CUDA_PATH "${nvcc_folder}/.." /usr/local/cuda)

add_library(device OBJECT fiber.cc grid.cc runtime.cc
            ${JAXNORM_CUDA_KERNELS} ${JAXNORM_CUDA_HOST_SOURCES})
# The kernels view shared memory and vectors as several types, as device code may.
set_source_files_properties(${JAXNORM_CUDA_KERNELS} PROPERTIES LANGUAGE CXX
                            COMPILE_OPTIONS "-Wno-unknown-pragmas;-fno-strict-aliasing")
target_include_directories(device PUBLIC include)
target_include_directories(device SYSTEM PUBLIC "${CUDA_HEADERS}" "${CUDA_HEADERS}/cccl")
target_link_libraries(device PUBLIC jaxnorm_common)

if(JAXNORM_SANITIZE)
  add_subdirectory("${JAXNORM_ROOT}/xla_ffi/cpu" cpu)
  add_executable(random_calls random_calls.cc)
  target_link_libraries(random_calls PRIVATE device jaxnorm_cpu)
  return()
endif()

add_library(emulator MODULE exports.cc)
target_link_libraries(emulator PRIVATE device)
# The pretended runtime must not meet a real one that the process has loaded.
target_link_options(emulator PRIVATE "LINKER:-Bsymbolic")
set_target_properties(emulator PROPERTIES SUFFIX .so)
