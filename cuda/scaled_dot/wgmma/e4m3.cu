/* The wgmma kernels for E4M3 weights, with either kind of scales. */
#include "cuda/scaled_dot/wgmma/wgmma.cuh"

const void *sd_wgmma_e4m3_kernel(softdot_dtype weights, const sd_cuda_plan *plan, bool grouped) {
    return weights == SOFTDOT_FP8 ? sd::wgmma_kernel<SOFTDOT_FP8>(*plan, grouped)
                                  : sd::wgmma_kernel<SOFTDOT_E4M3>(*plan, grouped);
}
