# The planner is plain C, so that every build can test it.
softdot_add_objects(softdot_cuda_plan
    plan.c scaled_dot/costs.c scaled_dot/geometry.c scaled_dot/plan.c scaled_dot/stream/geometry.c
    scaled_dot/wgmma/geometry.c scaled_dot/wgmma_bf16/geometry.c
    softmax/geometry.c softmax/plan.c softmax/columns/plan.c)
if(NOT softdot_has_CUDA)
    return()
endif()

softdot_add_objects(softdot_cuda
    backend.c driver.c glue.cu launch.c probe.cu scratch.c survey.c
    quantize/convert.cu quantize/fp8.cu quantize/packed.cu
    scaled_dot/launch.c scaled_dot/panel.c scaled_dot/tokens.cu scaled_dot/mma/mma.cu scaled_dot/stream/stream.cu
    scaled_dot/wgmma/e4m3.cu scaled_dot/wgmma/fp4.cu scaled_dot/wgmma/others.cu
    scaled_dot/wgmma/launch.c scaled_dot/wgmma/wgmma_small.cu
    scaled_dot/maps.c scaled_dot/wgmma_bf16/launch.c scaled_dot/wgmma_bf16/wgmma_bf16.cu
    scaled_dot/cublas/across.cu scaled_dot/cublas/alpha.cu scaled_dot/cublas/calls.c
    scaled_dot/cublas/copy_out.cu scaled_dot/cublas/fold.cu scaled_dot/cublas/launch.c
    select/sample.cu select/top_k.cu
    softmax/any_strides.cu softmax/f64.cu softmax/launch.c softmax/loss.cu softmax/merge.cu
    softmax/rows/bare.cu
    softmax/rows/flat.cu softmax/rows/options.cu softmax/rows/ragged.cu softmax/rows/reproducible.cu
    softmax/rows/rows.cu softmax/rows/short.cu softmax/rows/sweep.cu
    softmax/columns/columns1.cu softmax/columns/columns4.cu softmax/columns/staged.cu
    softmax/columns/strips.cu)
# These must give the CPU's bits.
set_source_files_properties(glue.cu select/sample.cu select/top_k.cu
                            softmax/any_strides.cu softmax/loss.cu softmax/rows/bare.cu
                            softmax/rows/reproducible.cu
                            PROPERTIES COMPILE_OPTIONS --fmad=false)
target_include_directories(softdot_cuda SYSTEM PRIVATE ${CUDAToolkit_INCLUDE_DIRS})

# Machine code for Ampere, Ada and Hopper, and PTX for whatever comes later. The flags are written
# out because CMake 3.25 does not know the "a" in 90a.
set_target_properties(softdot_cuda PROPERTIES CUDA_ARCHITECTURES OFF)
set(flags "-gencode=arch=compute_80,code=[sm_80,compute_80]" -gencode=arch=compute_90a,code=sm_90a)

# CMAKE_CUDA_ARCHITECTURES adds machine code for later GPUs.
set(wanted ${CMAKE_CUDA_ARCHITECTURES})
if(wanted MATCHES "^(native|all|all-major)$")
    string(TOUPPER ${wanted} name)
    string(REPLACE "-" "_" name ${name})
    set(wanted ${CMAKE_CUDA_ARCHITECTURES_${name}})
endif()
list(FILTER wanted EXCLUDE REGEX "-virtual$")
list(TRANSFORM wanted REPLACE "-real$" "")
list(FILTER wanted INCLUDE REGEX "^[1-9][0-9][0-9]")
list(REMOVE_DUPLICATES wanted)
set(built "sm_80, sm_90a")
foreach(arch ${wanted})
    list(APPEND flags -gencode=arch=compute_${arch},code=sm_${arch})
    string(APPEND built ", sm_${arch}")
endforeach()
message(STATUS "softdot: machine code for ${built}, and PTX for other GPUs")

list(APPEND flags --threads=2 -Xfatbin=-compress-all -Xcompiler=-Wall,-Wextra,-fno-exceptions)
target_compile_options(softdot_cuda PRIVATE "$<$<COMPILE_LANGUAGE:CUDA>:${flags}>")
