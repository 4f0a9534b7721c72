add_executable(softdot-tests
    harness/array.c harness/calls.c harness/coverage.c harness/main.c harness/oracle.c
    api/allocations.c api/contexts.c api/errors.c api/model_calls.c api/model_errors.c
    api/properties.c api/threads.c
    cpu/fma.c cpu/narrow.c cpu/topology.c
    cuda/pinned_plans.c cuda/planner.c cuda/scheduler.c ../bench/fit/solve.c
    experts/groups.c experts/layer.c
    loss/case.c loss/expected.c loss/linear.c loss/logits.c
    select/model.c select/sample.c select/top_k.c
    mx/conversion.c mx/fp8.c mx/gradients.c mx/operand.c mx/product.c mx/quantize.c mx/scaled_dot.c
    mx/storage.c
    softmax/check.c softmax/expected.c softmax/large.c softmax/logits.c softmax/masks.c softmax/random.c
    softmax/reproducible.c softmax/shapes.c softmax/slices.c softmax/thresholds.c softmax/values.c)
target_include_directories(softdot-tests PRIVATE ${PROJECT_SOURCE_DIR})
target_link_libraries(softdot-tests PRIVATE softdot::softdot_static m pthread)
target_link_options(softdot-tests PRIVATE
    LINKER:--wrap=malloc,--wrap=aligned_alloc,--wrap=free,--wrap=sd_dispatch)
set_source_files_properties(cuda/pinned_plans.c PROPERTIES
    COMPILE_DEFINITIONS PINNED_PLANS="${CMAKE_CURRENT_SOURCE_DIR}/cuda/plans.txt")
if(softdot_has_HWLOC)
    target_compile_definitions(softdot-tests PRIVATE SD_HAVE_HWLOC)
endif()
if(softdot_has_OPENMP)
    target_link_libraries(softdot-tests PRIVATE OpenMP::OpenMP_C)
endif()
if(softdot_has_CUDA)
    target_sources(softdot-tests PRIVATE
        cuda/allocations.c cuda/dot_kernels.c cuda/dot_routes.c cuda/exact_sums.c cuda/option_kernels.c
        cuda/routes.c cuda/softmax_kernels.c cuda/streams.c cuda/surroundings.c cuda/workload.c)
    # With these the tests can force a plan, make an allocation fail, and describe another GPU.
    target_link_options(softdot-tests PRIVATE
        LINKER:--wrap=sd_cuda_plan_dot,--wrap=cudaMallocFromPoolAsync,--wrap=cudaFreeAsync
        LINKER:--wrap=cudaMemPoolCreate,--wrap=cudaMemPoolDestroy
        LINKER:--wrap=sd_blas_refusal,--wrap=sd_blas_multiply
        LINKER:--wrap=sd_open_survey,--wrap=sd_survey_context,--wrap=cudaFuncGetAttributes)
    target_compile_definitions(softdot-tests PRIVATE SD_HAVE_CUDA)
    target_include_directories(softdot-tests SYSTEM PRIVATE ${CUDAToolkit_INCLUDE_DIRS})
endif()

# Runs each of GROUPS on TARGET as the test NAME.GROUP. GROUP.CASE runs only that case.
function(softdot_add_groups name)
    cmake_parse_arguments(arg "" "TARGET" "GROUPS;LABELS;ENVIRONMENT" ${ARGN})
    foreach(group ${arg_GROUPS})
        string(REPLACE . ";" arguments ${group})
        add_test(NAME ${name}.${group} COMMAND softdot-tests ${arg_TARGET} ${arguments})
        set_tests_properties(${name}.${group} PROPERTIES
            SKIP_RETURN_CODE 77 TIMEOUT 600 LABELS "${arg_LABELS}" ENVIRONMENT "${arg_ENVIRONMENT}")
        if("large" IN_LIST arg_LABELS)
            set_tests_properties(${name}.${group} PROPERTIES RESOURCE_LOCK memory)
        endif()
    endforeach()
endfunction()

set(options softmax_logits softmax_masks softmax_slices softmax_reproducible storage storage_products)
set(operations softmax_values softmax_shapes softmax_thresholds quantize scaled_dot dot_gradients
    fp8 loss linear_loss sample top_k groups experts properties ${options})

set(levels portable avx2 avx512)
set(dot_levels avx512_vnni avx512_bf16 amx) # these change only products
if(TARGET softdot_cpu_neon)
    set(levels portable neon)
    set(dot_levels neon_dot)
endif()
foreach(level ${levels})
    softdot_add_groups(${level} TARGET ${level} GROUPS ${operations} narrow threads LABELS cpu)
    softdot_add_groups(${level} TARGET ${level} GROUPS softmax_long_sums LABELS cpu large)
endforeach()
foreach(level ${dot_levels})
    softdot_add_groups(${level} TARGET ${level} LABELS cpu
                       GROUPS scaled_dot storage_products dot_gradients groups experts linear_loss threads)
endforeach()
if(softdot_has_HWLOC) # Small shapes then take the paths of tensors that outgrow the caches.
    softdot_add_groups(small_cache TARGET cpu
        GROUPS softmax_values softmax_shapes ${options} loss quantize threads
        LABELS cpu ENVIRONMENT "HWLOC_SYNTHETIC=l3:1(size=65536) l2:2(size=16384) core:1 pu:1")
endif()
softdot_add_groups(cpu TARGET cpu LABELS cpu
                   GROUPS allocations errors model_errors contexts fma topology planner
                          pinned_plans scheduler)
if(NOT CMAKE_CROSSCOMPILING) # qemu-user 7 aborts when a forked child starts threads
    softdot_add_groups(cpu TARGET cpu GROUPS fork LABELS cpu)
endif()
softdot_add_groups(cpu TARGET cpu GROUPS softmax_large LABELS cpu large)

# Sanitizers need far more address space than these leave, and qemu-user cannot fork with threads.
if(softdot_has_OPENMP AND NOT SOFTDOT_SANITIZE AND NOT CMAKE_CROSSCOMPILING)
    add_executable(softdot-surroundings cpu/surroundings.c)
    target_include_directories(softdot-surroundings PRIVATE ${PROJECT_SOURCE_DIR}/api/include)
    target_link_libraries(softdot-surroundings PRIVATE OpenMP::OpenMP_C ${CMAKE_DL_LIBS})
    add_dependencies(softdot-surroundings softdot)
    foreach(case loaded_after_fork little_address_space)
        add_test(NAME cpu.${case} COMMAND softdot-surroundings $<TARGET_FILE:softdot> ${case})
    endforeach()
    add_test(NAME cpu.large_stacks
             COMMAND softdot-surroundings $<TARGET_FILE:softdot> little_address_space)
    set_tests_properties(cpu.large_stacks PROPERTIES ENVIRONMENT OMP_STACKSIZE=40m)
    add_test(NAME cpu.binding
             COMMAND ${CMAKE_COMMAND} -DPROGRAM=$<TARGET_FILE:softdot-surroundings>
                     -DLIBRARY=$<TARGET_FILE:softdot> -P ${CMAKE_CURRENT_SOURCE_DIR}/cpu/binding.cmake)
    set_tests_properties(cpu.binding PROPERTIES SKIP_REGULAR_EXPRESSION "skipped: ")
endif()

if(softdot_has_CUDA)
    list(APPEND operations softmax_kernels option_kernels dot_kernels
         dot_routes.mma dot_routes.stream dot_routes.stream_swapped dot_routes.cublas)
    softdot_add_groups(cuda TARGET cuda GROUPS ${operations} errors model_errors contexts streams
                       gpu_allocations gpu_surroundings exact_sums
                       dot_routes.wgmma dot_routes.wgmma_swapped dot_routes.wgmma_small
                       dot_routes.wgmma_bf16 LABELS gpu)
    softdot_add_groups(cuda TARGET cuda GROUPS softmax_large softmax_long_sums LABELS gpu large)
    softdot_add_groups(sm80 TARGET cuda GROUPS ${operations} streams exact_sums LABELS gpu
                       ENVIRONMENT SOFTDOT_MAX_ARCH=sm80)
    softdot_add_groups(no_cublas TARGET cuda GROUPS scaled_dot storage_products dot_gradients dot_kernels
                       LABELS gpu ENVIRONMENT SOFTDOT_CUBLAS=0)
    softdot_add_groups(ptx TARGET cuda GROUPS ${operations} LABELS gpu
                       ENVIRONMENT CUDA_FORCE_PTX_JIT=1)
    # Under that variable cublasLtCreate fails, and this group insists on cuBLASLt if it is allowed.
    set_property(TEST ptx.dot_kernels APPEND PROPERTY ENVIRONMENT SOFTDOT_CUBLAS=0)
    softdot_add_groups(jit TARGET cuda GROUPS ptx_only LABELS gpu ENVIRONMENT CUDA_FORCE_JIT=1)
    list(TRANSFORM operations PREPEND ptx. OUTPUT_VARIABLE compiling)
    set_tests_properties(${compiling} PROPERTIES COST 100) # they take longest, so they start first

    find_program(SOFTDOT_SANITIZER compute-sanitizer HINTS ${CUDAToolkit_BIN_DIR})
    function(softdot_add_sanitized group case)
        foreach(tool memcheck racecheck synccheck)
            add_test(NAME ${tool}.${group}
                     COMMAND ${SOFTDOT_SANITIZER} --tool ${tool} --error-exitcode 1
                             $<TARGET_FILE:softdot-tests> cuda ${group} ${case})
            set_tests_properties(${tool}.${group} PROPERTIES
                LABELS gpu TIMEOUT 600 SKIP_REGULAR_EXPRESSION "skipped: ")
        endforeach()
    endfunction()
    if(SOFTDOT_SANITIZER)
        softdot_add_sanitized(softmax_kernels each_kernel_once)
        softdot_add_sanitized(option_kernels each_kernel_once)
        softdot_add_sanitized(storage conversions_in_every_layout)
        softdot_add_sanitized(dot_kernels each_kernel_once)
        softdot_add_sanitized(sample pinned_results)
        softdot_add_sanitized(top_k vocabularies)
        softdot_add_sanitized(experts any_layer)
        softdot_add_sanitized(groups aligned_bf16)
        softdot_add_sanitized(linear_loss bf16_without_options)
    endif()
endif()

if(SOFTDOT_SANITIZE)
    # Coverage steers the fuzzer through checks and planners. It would only slow the kernels.
    foreach(objects softdot_api softdot_backends softdot_cpu)
        target_compile_options(${objects} PRIVATE -fsanitize=fuzzer-no-link)
    endforeach()
    add_executable(softdot-fuzz api/fuzz.c api/model_calls.c)
    target_compile_options(softdot-fuzz PRIVATE -fsanitize=fuzzer)
    target_link_libraries(softdot-fuzz PRIVATE softdot::softdot_static -fsanitize=fuzzer)
    add_test(NAME fuzz.arguments COMMAND softdot-fuzz -seed=1 -runs=300000 -max_len=128 -timeout=5)
else() # compiled all the same, for warnings and static analysis
    add_library(softdot-fuzz OBJECT api/fuzz.c)
    target_link_libraries(softdot-fuzz PRIVATE softdot::softdot)
endif()
target_include_directories(softdot-fuzz PRIVATE ${PROJECT_SOURCE_DIR})

# One client of the first release, as an old binary and as old source.
foreach(kind binary source)
    add_executable(softdot-old-${kind} release/client.c release/layout.c release/stored.c)
    target_include_directories(softdot-old-${kind} PRIVATE ${PROJECT_SOURCE_DIR})
    target_link_libraries(softdot-old-${kind} PRIVATE softdot::softdot m)
    add_test(NAME release.${kind} COMMAND softdot-old-${kind})
endforeach()
target_include_directories(softdot-old-binary BEFORE PRIVATE release/frozen)

include(docs/fragments.cmake)
foreach(page api checkpoints loss recipes)
    softdot_extract_fragments(${PROJECT_SOURCE_DIR}/docs/${page}.md ${CMAKE_CURRENT_BINARY_DIR}/${page}.inc)
endforeach()
add_executable(softdot-pages docs/pages.c)
target_include_directories(softdot-pages PRIVATE ${CMAKE_CURRENT_BINARY_DIR})
target_compile_options(softdot-pages PRIVATE -Wno-shadow)
target_link_libraries(softdot-pages PRIVATE softdot::softdot m)
add_test(NAME docs.pages COMMAND softdot-pages)

add_executable(softdot-header-c99 api/header.c)
set_target_properties(softdot-header-c99 PROPERTIES C_STANDARD 99 C_EXTENSIONS OFF)
target_link_libraries(softdot-header-c99 PRIVATE softdot::softdot)
add_test(NAME header.c99 COMMAND softdot-header-c99)

include(CheckLanguage)
check_language(CXX)
if(CMAKE_CXX_COMPILER AND NOT CMAKE_CROSSCOMPILING)
    enable_language(CXX)
    configure_file(api/header.c header.cpp COPYONLY)
    add_executable(softdot-header-cxx ${CMAKE_CURRENT_BINARY_DIR}/header.cpp)
    set_target_properties(softdot-header-cxx PROPERTIES CXX_STANDARD 11 CXX_EXTENSIONS OFF)
    target_compile_options(softdot-header-cxx PRIVATE -Wall -Wextra -Wpedantic)
    target_link_libraries(softdot-header-cxx PRIVATE softdot::softdot)
    add_test(NAME header.cxx COMMAND softdot-header-cxx)
endif()

# Clients outside the tree. FetchContent builds the library again, which takes as long as this build.
find_package(Git QUIET)
find_package(PkgConfig QUIET)
function(softdot_add_client route)
    add_test(NAME package.${route}
             COMMAND ${CMAKE_COMMAND} -DROUTE=${route} -DSOURCE=${PROJECT_SOURCE_DIR}
                     -DBUILD=${PROJECT_BINARY_DIR} -DLIBDIR=${CMAKE_INSTALL_LIBDIR}
                     -DCC=${CMAKE_C_COMPILER} -DNM=${CMAKE_NM} -DCUDA=${softdot_has_CUDA}
                     -P ${CMAKE_CURRENT_SOURCE_DIR}/package/check.cmake)
    set_tests_properties(package.${route} PROPERTIES LABELS "package;${ARGN}" RESOURCE_LOCK install)
endfunction()

if(softdot_has_CUDA)
    add_test(NAME package.toolkit
             COMMAND ${CMAKE_COMMAND} -DSOURCE=${PROJECT_SOURCE_DIR} -DNVCC=${CMAKE_CUDA_COMPILER}
                     -DVERSION=${CUDAToolkit_VERSION} -P ${CMAKE_CURRENT_SOURCE_DIR}/package/toolkit.cmake)
    set_tests_properties(package.toolkit PROPERTIES LABELS package)
endif()
if(SOFTDOT_INSTALL AND NOT CMAKE_CROSSCOMPILING)
    softdot_add_client(exports)
    softdot_add_client(find_package)
    if(PKG_CONFIG_FOUND)
        softdot_add_client(pkg_config)
    endif()
    if(GIT_FOUND)
        softdot_add_client(fetch_content large)
    endif()
endif()
