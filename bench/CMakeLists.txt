add_executable(softdot-bench
    cpu_ceilings.c data.c main.c mx.c report.c softmax.c storage.c suites.c timing.c)
target_include_directories(softdot-bench PRIVATE ${PROJECT_SOURCE_DIR})
target_link_libraries(softdot-bench PRIVATE softdot::softdot m)
# A slow ceiling would flatter softdot, whatever the build type.
set_source_files_properties(cpu_ceilings.c PROPERTIES COMPILE_OPTIONS "-O3;-fopenmp-simd")
if(softdot_has_OPENMP)
    target_link_libraries(softdot-bench PRIVATE OpenMP::OpenMP_C)
endif()
if(softdot_has_CUDA)
    target_sources(softdot-bench PRIVATE gpu.cu)
    target_compile_definitions(softdot-bench PRIVATE BENCH_HAVE_CUDA)
    target_link_libraries(softdot-bench PRIVATE CUDA::cudart_static stdc++)
    set_target_properties(softdot-bench PROPERTIES CUDA_ARCHITECTURES "80;90-real" LINKER_LANGUAGE C)
endif()

if(SOFTDOT_BUILD_TESTS)
    add_test(NAME bench.command_line
             COMMAND ${CMAKE_COMMAND} -DBENCH=$<TARGET_FILE:softdot-bench>
                     -P ${PROJECT_SOURCE_DIR}/tests/bench/command_line.cmake)
endif()
