/* The wgmma kernels for 4-bit weights. Each group of types takes a minute to compile. */
#include "cuda/scaled_dot/wgmma/wgmma.cuh"

const void *sd_wgmma_fp4_kernel(softdot_dtype weights, const sd_cuda_plan *plan, bool grouped) {
    return weights == SOFTDOT_NVFP4 ? sd::wgmma_kernel<SOFTDOT_NVFP4>(*plan, grouped)
                                    : sd::wgmma_kernel<SOFTDOT_E2M1>(*plan, grouped);
}
