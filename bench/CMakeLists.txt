# Data, timing and ceilings, which both programs use.
add_library(softdot_timing OBJECT cpu_ceilings.c data.c timing.c)
target_include_directories(softdot_timing PUBLIC ${PROJECT_SOURCE_DIR} ${PROJECT_SOURCE_DIR}/api/include)
target_link_libraries(softdot_timing PUBLIC m)
# A slow ceiling would flatter softdot, whatever the build type.
set_source_files_properties(cpu_ceilings.c PROPERTIES COMPILE_OPTIONS "-O3;-fopenmp-simd")
if(softdot_has_OPENMP)
    target_link_libraries(softdot_timing PUBLIC OpenMP::OpenMP_C)
endif()

add_executable(softdot-bench loss.c main.c mx.c report.c softmax.c storage.c suites.c)
target_link_libraries(softdot-bench PRIVATE softdot_timing softdot::softdot)

if(softdot_has_CUDA)
    target_sources(softdot_timing PRIVATE gpu.cu)
    target_compile_definitions(softdot_timing PUBLIC BENCH_HAVE_CUDA)
    target_link_libraries(softdot_timing PUBLIC CUDA::cudart_static stdc++)
    set_target_properties(softdot_timing PROPERTIES CUDA_ARCHITECTURES "80;90-real")

    add_executable(softdot-fit fit/main.c fit/rivals.c fit/solve.c)
    target_link_libraries(softdot-fit PRIVATE softdot_timing softdot::softdot_static)
    target_link_options(softdot-fit PRIVATE LINKER:--wrap=sd_cuda_plan_dot)
    set_target_properties(softdot-bench softdot-fit PROPERTIES LINKER_LANGUAGE C)
endif()

if(SOFTDOT_BUILD_TESTS)
    add_test(NAME bench.command_line
             COMMAND ${CMAKE_COMMAND} -DBENCH=$<TARGET_FILE:softdot-bench>
                     -P ${PROJECT_SOURCE_DIR}/tests/bench/command_line.cmake)
endif()
