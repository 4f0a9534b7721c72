/* Picks a wgmma kernel, and has those for the MX types that few checkpoints use. */
#include "cuda/scaled_dot/wgmma/wgmma.cuh"

const void *sd_wgmma_kernel(softdot_dtype weights, const sd_cuda_plan *plan, bool grouped) {
    switch (weights) {
    case SOFTDOT_E2M1:
    case SOFTDOT_NVFP4: return sd_wgmma_fp4_kernel(weights, plan, grouped);
    case SOFTDOT_E4M3:
    case SOFTDOT_FP8: return sd_wgmma_e4m3_kernel(weights, plan, grouped);
    case SOFTDOT_E5M2: return sd::wgmma_kernel<SOFTDOT_E5M2>(*plan, grouped);
    case SOFTDOT_E3M2: return sd::wgmma_kernel<SOFTDOT_E3M2>(*plan, grouped);
    case SOFTDOT_E2M3: return sd::wgmma_kernel<SOFTDOT_E2M3>(*plan, grouped);
    default: return sd::wgmma_kernel<SOFTDOT_INT8>(*plan, grouped);
    }
}
