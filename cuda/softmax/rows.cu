/* The row kernel for aligned rows, with one short, straight version for each scope. */
#include "cuda/softmax/rows.cuh"

const void *sd_rows_kernel(const sd_softmax_problem *p, const sd_cuda_plan *plan) {
    return sd::with_operation(*p, [=](auto op) {
        using Op = decltype(op);
        return plan->scope == SD_SCOPE_WARP
                   ? sd::rows_kernel<Op, false, SD_SCOPE_WARP>(plan->registers)
               : plan->scope == SD_SCOPE_BLOCK
                   ? sd::rows_kernel<Op, false, SD_SCOPE_BLOCK>(plan->registers)
                   : sd::rows_kernel<Op, false, SD_SCOPE_CLUSTER>(plan->registers);
    });
}
