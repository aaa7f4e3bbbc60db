# The sources that both jaxnorm._cuda and the test emulator compile.
set(JAXNORM_CUDA_KERNELS forward.cu backward.cu rows/kernels.cu)
set(JAXNORM_CUDA_HOST_SOURCES driver.cc handlers.cc launch.cc passes.cc plan.cc probe.cc
                              rows/launch.cc rows/plan.cc)
list(TRANSFORM JAXNORM_CUDA_KERNELS PREPEND "${CMAKE_CURRENT_LIST_DIR}/")
list(TRANSFORM JAXNORM_CUDA_HOST_SOURCES PREPEND "${CMAKE_CURRENT_LIST_DIR}/")
