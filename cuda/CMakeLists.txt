# The planner is plain C, so that every build can test it.
softdot_add_objects(softdot_cuda_plan plan.c softmax/geometry.c softmax/plan.c)
if(NOT softdot_has_CUDA)
    return()
endif()

softdot_add_objects(softdot_cuda
    backend.c driver.c launch.c
    quantize/convert.cu
    scaled_dot/sm80_mma.cu
    softmax/columns.cu softmax/f64.cu softmax/flat.cu softmax/merge.cu softmax/ragged.cu
    softmax/rows.cu softmax/strided.cu)
target_include_directories(softdot_cuda SYSTEM PRIVATE ${CUDAToolkit_INCLUDE_DIRS})

# Machine code for Ampere, Ada and Hopper, and PTX for whatever comes later. The flags are written
# out because CMake 3.25 does not know the "a" in 90a.
set_target_properties(softdot_cuda PROPERTIES CUDA_ARCHITECTURES OFF)
set(flags "-gencode=arch=compute_80,code=[sm_80,compute_80]" -gencode=arch=compute_90a,code=sm_90a
          --threads=2 -Xfatbin=-compress-all -Xcompiler=-Wall,-Wextra,-fno-exceptions)
target_compile_options(softdot_cuda PRIVATE "$<$<COMPILE_LANGUAGE:CUDA>:${flags}>")
