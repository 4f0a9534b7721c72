/* The row kernel for any contiguous rows. */
#include "cuda/softmax/rows.cuh"

const void *sd_ragged_kernel(const sd_softmax_problem *p, const sd_cuda_plan *plan) {
    return sd::with_operation(*p, [=](auto op) {
        return sd::rows_kernel<decltype(op), true, SD_SCOPE_SPLIT>(plan->registers);
    });
}
