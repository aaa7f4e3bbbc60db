cmake_minimum_required(VERSION 3.24...3.31)
project(jaxnorm LANGUAGES CXX)

option(JAXNORM_CUDA "Build the CUDA kernels (Linux only)" ON)
set(JAXNORM_CUDA_ARCHS "" CACHE STRING "GPU architectures, such as 90 or 80;90; empty for all")

find_package(Python 3.11 REQUIRED COMPONENTS Interpreter Development.Module
             ${SKBUILD_SABI_COMPONENT})
find_package(nanobind CONFIG REQUIRED)

include(cmake/Common.cmake)

add_subdirectory(xla_ffi/cpu)
nanobind_add_module(_cpu STABLE_ABI xla_ffi/cpu/module.cc)
# nanobind's own files spend most of their time on the same headers.
get_target_property(nanobind_library _cpu LINK_LIBRARIES)
list(FILTER nanobind_library INCLUDE REGEX "^nanobind")
set_target_properties(${nanobind_library} PROPERTIES UNITY_BUILD ON UNITY_BUILD_BATCH_SIZE 0)
target_link_libraries(_cpu PRIVATE jaxnorm_cpu)
install(TARGETS _cpu LIBRARY DESTINATION jaxnorm)

if(JAXNORM_CUDA AND CMAKE_SYSTEM_NAME STREQUAL "Linux")
  include(cmake/Cuda.cmake)
endif()
