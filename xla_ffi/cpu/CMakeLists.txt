# Defines jaxnorm_cpu: the CPU kernels and their handlers.

find_package(Threads REQUIRED)

add_library(jaxnorm_cpu STATIC handlers.cc instruction_sets.cc plan.cc run.cc rows/run.cc
            workers.cc)
target_link_libraries(jaxnorm_cpu PUBLIC jaxnorm_common Threads::Threads)
# The pragmas alone: no OpenMP runtime is linked.
target_compile_options(jaxnorm_cpu PRIVATE -fopenmp-simd -fno-math-errno -fno-trapping-math)
# The rows' loops are short, so GCC must lift their tests out and unroll them. That makes them a
# third faster, and still builds sooner than -O3.
set(lifts $<AND:$<CXX_COMPILER_ID:GNU>,$<NOT:$<STREQUAL:$<TARGET_PROPERTY:NAME>,jaxnorm_Baseline>>>)
set(row_options $<$<CONFIG:Release>:-O2>)
foreach(option -funswitch-loops -funroll-loops --param=max-unroll-times=2)
  list(APPEND row_options $<$<AND:$<CONFIG:Release>,${lifts}>:${option}>)
endforeach()
set_source_files_properties(rows/task.cc PROPERTIES COMPILE_OPTIONS "${row_options}")

function(add_instruction_set name)
  add_library(jaxnorm_${name} OBJECT passes.cc rows/task.cc)
  target_link_libraries(jaxnorm_${name} PRIVATE jaxnorm_common)
  target_compile_definitions(jaxnorm_${name} PRIVATE JAXNORM_PASS_TABLE=k${name}Passes
                                                     JAXNORM_ROW_KERNEL=k${name}Rows)
  target_compile_options(jaxnorm_${name} PRIVATE -ffp-contract=fast ${ARGN})
  target_sources(jaxnorm_cpu PRIVATE $<TARGET_OBJECTS:jaxnorm_${name}>)
endfunction()

add_instruction_set(Baseline)
if(CMAKE_SYSTEM_PROCESSOR MATCHES "x86_64|AMD64")
  # Few processors need this one, so it is not worth the build time of -O3.
  target_compile_options(jaxnorm_Baseline PRIVATE $<$<CONFIG:Release>:-O2>)
  add_instruction_set(Avx2 -mavx2 -mfma -mf16c)
  add_instruction_set(Avx512 -mavx512f -mavx512bw -mavx512dq -mavx512vl -mfma -mf16c)
  # These passes lengthen GCC's build, and the kernels are no faster for them.
  if(CMAKE_CXX_COMPILER_ID STREQUAL GNU)
    foreach(name Baseline Avx2 Avx512)
      target_compile_options(jaxnorm_${name} PRIVATE -fno-tree-vrp -fno-tree-slp-vectorize
                                                     -fno-gcse -fno-schedule-insns2)
    endforeach()
  endif()
endif()
