softdot_add_objects(softdot_cpu
    backend.c glue.c kernels.c operand.c processor.c quota.c team.c threads.c topology.c
    quantize/loops.c
    scaled_dot/gating.c scaled_dot/groups.c scaled_dot/mend.c scaled_dot/packed.c
    scaled_dot/stream.c scaled_dot/tables.c scaled_dot/tile.c
    select/plan.c
    softmax/f64.c softmax/finish.c softmax/loss.c softmax/moments.c softmax/plain.c
    softmax/plan.c softmax/split.c softmax/tile.c
    softmax/columns/plan.c softmax/columns/steps.c softmax/rows/plan.c softmax/rows/steps.c)
if(softdot_has_OPENMP)
    target_link_libraries(softdot_cpu PRIVATE OpenMP::OpenMP_C)
endif()
if(softdot_has_HWLOC)
    target_compile_definitions(softdot_cpu PRIVATE SD_HAVE_HWLOC)
    target_include_directories(softdot_cpu SYSTEM PRIVATE ${SOFTDOT_HWLOC_INCLUDE_DIR})
endif()

# The same kernel sources make every level. Only these objects get instruction-set flags.
function(softdot_add_level level)
    softdot_add_objects(softdot_cpu_${level}
        store_simd.c quantize/convert_simd.c quantize/fp8_simd.c
        scaled_dot/activate_simd.c scaled_dot/multiply_simd.c scaled_dot/pack_simd.c
        scaled_dot/stream_simd.c
        select/sample_simd.c select/top_k_simd.c
        softmax/f64_simd.c softmax/logits_simd.c softmax/moments_simd.c softmax/partials_simd.c
        softmax/reproducible_simd.c
        softmax/columns/panel_simd.c softmax/columns/sum_simd.c
        softmax/rows/gather_simd.c softmax/rows/gradient_simd.c softmax/rows/long_simd.c
        softmax/rows/short_simd.c)
    string(TOUPPER ${level} name)
    target_compile_definitions(softdot_cpu_${level} PRIVATE SD_LEVEL_${name})
    target_compile_options(softdot_cpu_${level} PRIVATE ${ARGN}
        "$<$<C_COMPILER_ID:GNU,Clang,AppleClang>:-fopenmp-simd;-fno-math-errno;-fno-trapping-math>"
        $<$<C_COMPILER_ID:Clang,AppleClang>:-Wno-pass-failed>)
    # GCC would turn short copying loops into string instructions, which are slow to start.
    target_compile_options(softdot_cpu_${level} PRIVATE
        $<$<C_COMPILER_ID:GNU>:-fno-tree-loop-distribute-patterns>)
endfunction()

# A level that only adds a microkernel to those of `base`, if the compiler knows its instructions.
include(CheckCCompilerFlag)
function(softdot_add_microkernel name base source flags)
    check_c_compiler_flag("${flags}" softdot_compiles_${name})
    if(softdot_compiles_${name})
        softdot_add_objects(softdot_cpu_${name} ${source})
        separate_arguments(flags)
        target_compile_definitions(softdot_cpu_${name} PRIVATE
            $<TARGET_PROPERTY:softdot_cpu_${base},COMPILE_DEFINITIONS>)
        target_compile_options(softdot_cpu_${name} PRIVATE
            $<TARGET_PROPERTY:softdot_cpu_${base},COMPILE_OPTIONS> ${flags})
        string(TOUPPER ${name} name)
        target_compile_definitions(softdot_cpu PRIVATE SD_HAVE_${name})
    endif()
endfunction()

softdot_add_level(portable)
if(CMAKE_SYSTEM_PROCESSOR MATCHES "x86_64|AMD64" AND CMAKE_C_COMPILER_ID MATCHES "GNU|Clang")
    softdot_add_level(avx2 -mavx2 -mfma -mf16c
                      "$<$<C_COMPILER_ID:GNU>:-mno-avx256-split-unaligned-load;-mno-avx256-split-unaligned-store>")
    target_sources(softdot_cpu_avx2 PRIVATE scaled_dot/integers_simd.c)
    softdot_add_level(avx512 -mfma -mf16c -mavx512f -mavx512bw -mavx512dq -mavx512vl
                      -mprefer-vector-width=512)
    target_sources(softdot_cpu_avx512 PRIVATE scaled_dot/pack_bf16.c)
    target_compile_definitions(softdot_cpu PRIVATE SD_HAVE_X86_LEVELS)
    softdot_add_microkernel(avx512_vnni avx512 scaled_dot/integers_simd.c -mavx512vnni)
    softdot_add_microkernel(avx512_bf16 avx512 scaled_dot/multiply_avx512_bf16.c -mavx512bf16)
    softdot_add_microkernel(amx avx512 scaled_dot/multiply_amx.c "-mamx-tile -mamx-bf16")
elseif(CMAKE_SYSTEM_PROCESSOR MATCHES "aarch64|arm64")
    softdot_add_level(neon)
    target_compile_definitions(softdot_cpu PRIVATE SD_HAVE_NEON_LEVEL)
    softdot_add_microkernel(neon_dot neon scaled_dot/integers_simd.c -march=armv8.2-a+dotprod)
endif()
